"""Building and running TorchScript graphs, for which there are only private bindings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.jit._fuser import optimized_execution

from torch_lazy._torch.dispatch import Op, aten, schema_of

_C: Any = torch._C

# In the order of C++'s enum, which is how TorchScript passes them.
_MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)


def require() -> None:
    if not hasattr(_C, "_create_function_from_graph"):
        raise RuntimeError(
            f"torch {torch.__version__} has dropped TorchScript, so there is no 'torchscript' "
            f"backend; choose 'inductor' or 'interpreter', or install an older torch"
        )


class GraphBuilder:
    def __init__(self) -> None:
        self.graph = _C.Graph()

    def add_input(self) -> Any:
        value = self.graph.addInput()
        value.setType(_C.TensorType.get())
        return value

    def add_call(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Gives the result, or a tuple of them. TorchScript picks the overload by their types."""
        # TorchScript refuses this one overload, since it could not tell the dtype from a size.
        schema = schema_of(aten.view_copy.dtype if op is aten.view.dtype else op)
        given = [
            *args,
            *(kwargs.get(x.name, x.default_value) for x in schema.arguments[len(args) :]),
        ]
        inputs = [
            self._argument(x, each.type) for x, each in zip(given, schema.arguments, strict=True)
        ]
        node = self._insert(schema.name, inputs, [each.type for each in schema.returns])
        return node.output() if len(schema.returns) == 1 else tuple(node.outputs())

    def add_cast(self, value: Any, dtype: torch.dtype) -> Any:
        return self.add_call(aten.to.dtype, (value, dtype), {})

    def unpack(self, made: Any, count: int) -> Sequence[Any]:
        """The items of a tuple of results, or of a result that is a list."""
        if isinstance(made, tuple):
            return made
        return list(
            self._insert("prim::ListUnpack", [made], [_C.TensorType.get()] * count).outputs()
        )

    def set_outputs(self, outputs: Sequence[Any]) -> None:
        kind = _C.ListType.ofTensors()
        self.graph.registerOutput(self._insert("prim::ListConstruct", outputs, [kind]).output())

    def _insert(self, name: str, inputs: Sequence[Any], kinds: Sequence[Any]) -> Any:
        node = self.graph.insertNode(self.graph.create(name, list(inputs), len(kinds)))
        for output, kind in zip(node.outputs(), kinds, strict=True):
            output.setType(kind)
        return node

    def _argument(self, value: Any, kind: Any) -> Any:
        if isinstance(value, _C.Value):
            return value
        if value is None and isinstance(kind, _C.TensorType):  # An undefined tensor.
            return self._insert("prim::AutogradZero", [], [kind]).output()
        if value is None:
            return self.graph.insertConstant(None)
        if isinstance(kind, _C.OptionalType):
            kind = kind.getElementType()
        if isinstance(kind, _C.ListType):
            items = [self._argument(item, kind.getElementType()) for item in value]
            return self._insert("prim::ListConstruct", items, [kind]).output()
        if isinstance(kind, _C.FloatType):
            value = float(value)
        elif isinstance(value, torch.memory_format):
            value = _MEMORY_FORMATS.index(value)
        elif isinstance(value, bool) and not isinstance(kind, _C.BoolType):
            value = int(value)
        # A number in a tensor slot stays a number, which selects the op's Scalar overload.
        return self.graph.insertConstant(value)


def function_of(builder: GraphBuilder) -> Callable[..., Any]:
    _C._jit_pass_constant_propagation_immutable_types(builder.graph)
    function = _C._create_function_from_graph("lazy_graph", builder.graph)

    def run(*inputs: torch.Tensor) -> Any:
        # The optimising executor re-profiles and rewrites a graph over its first runs, and merges
        # equal ops, which would undo checkpointing and make outputs alias.
        with optimized_execution(False):
            return function(*inputs)

    return run
