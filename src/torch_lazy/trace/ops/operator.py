"""What the recorder needs to know of an op, read from its schema."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy._torch import dispatch
from torch_lazy._torch.dispatch import Op
from torch_lazy.trace.ops import op_tables


class Kind(enum.Enum):
    """How an argument is recorded. The first three are operands; the rest go in the key."""

    TENSOR = enum.auto()
    TENSOR_LIST = enum.auto()
    SCALAR = enum.auto()
    KEYED_SCALAR = enum.auto()
    LIST = enum.auto()
    CONSTANT = enum.auto()


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    type: str
    kind: Kind
    default: Any
    keyword_only: bool
    written: bool
    is_out: bool


class Operator:
    """One overload. Inside torch_lazy its arguments are a flat list, in the schema's order."""

    def __init__(self, op: Op) -> None:
        schema = dispatch.schema_of(op)
        self.op = op
        self.name = schema.name.partition("::")[2]
        self.family = _family(self.name) if op.namespace == "aten" else schema.name
        """The name that the in-place, `out=` and functional forms share."""
        self.parameters = tuple(_parameter(self.family, argument) for argument in schema.arguments)
        self.written = tuple(i for i, each in enumerate(self.parameters) if each.written)
        self.returned = tuple(_returned_argument(schema, each) for each in schema.returns)
        """For each return, the position of the argument that it is, or None if it is new."""
        self.returns_tensors = all("Tensor" in str(each.type) for each in schema.returns)
        self.returns_lists = any("List" in str(each.type) for each in schema.returns)
        self.has_shape_function = self.is_wrapped = False
        self._keywords = tuple(each.name for each in self.parameters if each.keyword_only)
        self._positional = len(self.parameters) - len(self._keywords)
        self._call = dispatch.direct_call(op)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator_for, (self.op,)

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        rest = self.parameters[len(args) :]
        return [*args, *(kwargs.get(each.name, each.default) for each in rest)]

    def split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        count = self._positional
        return arguments[:count], dict(zip(self._keywords, arguments[count:], strict=True))

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return {each.name: value for each, value in zip(self.parameters, arguments, strict=True)}

    def call(self, arguments: Sequence[Any]) -> Any:
        if not self._keywords:
            return self._call(*arguments)
        if len(self._keywords) == 1:
            return self._call(*arguments[:-1], **{self._keywords[0]: arguments[-1]})
        args, kwargs = self.split(arguments)
        return self._call(*args, **kwargs)

    def wrap_kernel(self, wrapper: Callable[..., Any]) -> None:
        """From now on, `call` gives `wrapper` this operator, the kernel, and the arguments."""
        kernel = dispatch.direct_call(self.op)
        self._call, self.is_wrapped = functools.partial(wrapper, self, kernel), True

    def operands(self, arguments: Sequence[Any]) -> Iterator[tuple[Parameter, Any]]:
        """Each tensor and run-time scalar among the arguments, with tensor lists spread out."""
        for parameter, argument in zip(self.parameters, arguments, strict=True):
            if parameter.kind is Kind.TENSOR_LIST:
                yield from ((parameter, item) for item in argument)
            elif parameter.kind in (Kind.TENSOR, Kind.SCALAR):
                yield parameter, argument

    def tensor_dtype_for(
        self, parameter: Parameter, value: Any, arguments: Sequence[Any]
    ) -> torch.dtype | None:
        """For a number that `torch.ops` would refuse as a tensor, a dtype that promotes alike."""
        is_number = parameter.kind is Kind.TENSOR and isinstance(value, (int, float, complex))
        if not is_number or dispatch.takes_numbers_as_tensors(self.op):
            return None
        tensors = [
            x for p, x in self.operands(arguments) if isinstance(x, torch.Tensor) and not p.is_out
        ]
        return torch.result_type(tensors[-1] if tensors else value, value)

    @functools.cached_property
    def sees_lazy_bits(self) -> bool:
        """Whether conjugate and negative views reach our kernel without being resolved first."""
        return any(
            self.op.name() in dispatch.names_with_kernel(k) for k in ("Conjugate", "Negative")
        )

    @functools.cached_property
    def is_random(self) -> bool:
        tagged = torch.Tag.nondeterministic_seeded in self.op.tags
        has_generator = any("Generator" in each.type for each in self.parameters)
        return (tagged or has_generator) and self.family not in op_tables.NOT_RANDOM

    def may_overwrite(self, operand: int) -> bool:
        """Whether the result is the same when it is written exactly over that operand."""
        if self.family in op_tables.UPDATES_SELF:
            return operand == 0
        return self.family == "copy" or torch.Tag.pointwise in self.op.tags

    @functools.cached_property
    def has_meta_kernel(self) -> bool:
        known = (self.op.name() in dispatch.names_with_kernel(key) for key in _META_KEYS)
        return self.op.namespace == "torch_lazy" or any(known)

    @functools.cached_property
    def recordable(self) -> bool:
        """Whether the op has a meta kernel, a pure form, and shapes that ignore its data."""
        if not self.has_meta_kernel and self.family not in op_tables.NO_META_KERNEL:
            return False
        if self.is_random or not self.returns_tensors or self.functional is None:
            return False
        # `index` is tagged for its boolean masks alone; shape inference turns those away.
        dynamic = torch.Tag.dynamic_output_shape in self.functional.op.tags
        return self.family not in op_tables.NEVER_RECORDED and (
            not dynamic or self.family == "index"
        )

    @functools.cached_property
    def functional(self) -> "Operator | None":
        """The overload that returns what this one writes: its returns, then its other writes."""
        if not self.written:
            return self
        wanted = [each.type for each in self.parameters if not each.is_out]
        results = len(self.returned) + sum(i not in self.returned for i in self.written)
        for name in (self.family, f"{self.family}_functional"):
            for op in dispatch.overloads_of(name):
                other = operator_for(op)
                types = [each.type for each in other.parameters]
                # A factory's `out=` form takes its options from the tensor.
                fits = types in (wanted, wanted + _FACTORY_OPTIONS)
                if fits and not other.written and not op.is_view and len(other.returned) == results:
                    return other
        return None


_META_KEYS = "Meta", *dispatch.COMPOSITE_KEYS
_FACTORY_OPTIONS = [f"Optional[{each}]" for each in ("ScalarType", "Layout", "Device", "bool")]


@functools.cache
def operator_for(op: Op) -> Operator:
    return Operator(op)


def _family(name: str) -> str:
    if name.startswith("__"):
        return name.replace("__i", "__", 1)
    return name.removesuffix("_").removesuffix("_functional")


def _parameter(family: str, argument: Any) -> Parameter:
    type_name = str(argument.real_type)
    if "Tensor" in type_name:
        kind = Kind.TENSOR_LIST if type_name.startswith("List") else Kind.TENSOR
    elif "float" in type_name or "complex" in type_name:
        kind = Kind.KEYED_SCALAR
    elif "List" in type_name:
        kind = Kind.LIST
    elif "number" in type_name:
        keyed = argument.name in op_tables.KEYED_SCALARS.get(family, ())
        kind = Kind.KEYED_SCALAR if keyed else Kind.SCALAR
    else:
        kind = Kind.CONSTANT
    written = argument.alias_info is not None and argument.alias_info.is_write
    is_out = written and argument.kwarg_only
    default = argument.default_value
    return Parameter(argument.name, type_name, kind, default, argument.kwarg_only, written, is_out)


def _returned_argument(schema: Any, result: Any) -> int | None:
    if result.alias_info is None or not result.alias_info.is_write:
        return None
    aliases = [x.alias_info and x.alias_info.before_set for x in schema.arguments]
    return next((i for i, x in enumerate(aliases) if x == result.alias_info.before_set), None)
