"""What can be told from the nodes of one of Dynamo's graphs."""

import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from torch_lazy._torch import dynamo
from torch_lazy.trace import source_lines

# Their functions only call ops. Any other function might have an effect that the tape cannot see.
_PURE_MODULES = re.compile(
    r"builtins|math|_?operator|einops\..*|torch|torch\.(_tensor|functional|nn\.(functional|init))"
    r"|torch\._C\._(fft|linalg|nn|special)"
)
_PURE_HIGHER_ORDER = frozenset({"autograd_function_apply", "invoke_subgraph", "wrap"})
_EFFECTS = re.compile(
    r"_?set(_.*|attr)|.*(hook|seed|_nesting|_cache|_ptr)|backward|print|retain_grad"
)
_ADDRESSES_STORAGE = re.compile(r"as_strided.*|storage_offset")
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def _modules(module: GraphModule) -> list[GraphModule]:
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def _nodes(module: GraphModule) -> Iterator[Node]:
    for each in _modules(module):
        yield from each.graph.nodes


def _name(node: Node) -> str:
    name: str = getattr(node.target, "__name__", str(node.target))
    return name.partition(".")[0]


def lazy_devices(module: GraphModule) -> set[torch.device]:
    values = (value for node in _nodes(module) for value in dynamo.examples_of(node))
    return {x.device for x in values if isinstance(x, torch.Tensor) and x.device.type == "lazy"}


def addresses_storage(module: GraphModule) -> bool:
    """Whether the results may depend on where in its storage an input lies."""
    return any(_ADDRESSES_STORAGE.fullmatch(_name(node)) for node in _nodes(module))


def obstacle(module: GraphModule) -> str | None:
    """Why repeating the graph's ops would not be the same as calling it, if it would not."""
    for each in _modules(module):
        for node in each.graph.nodes:
            if node.op == "get_attr":
                if not isinstance(getattr(each, str(node.target), None), GraphModule):
                    return f"it holds the constant {node.target}"
            elif node.op.startswith("call") and not _only_calls_ops(node):
                return f"it calls {_name(node)}"
    return None


def _only_calls_ops(node: Node) -> bool:
    target = node.target
    if node.op == "call_module" or node.kwargs.get("generator") is not None:
        return False
    if target is _checkpoint or target in dynamo.REVERSIBLE:
        return True
    if dynamo.is_higher_order(target):
        return _name(node) in _PURE_HIGHER_ORDER
    if _EFFECTS.fullmatch(_name(node)):
        return False
    if node.op == "call_method" or dynamo.namespace_of(target) == "aten":
        return True
    is_method = getattr(torch.Tensor, _name(node), None) is target
    return is_method or bool(_PURE_MODULES.fullmatch(getattr(target, "__module__", None) or ""))


def restore_checkpoints(module: GraphModule) -> None:
    """Make checkpointed regions call `torch.utils.checkpoint`, as they did before tracing."""
    for each in _modules(module):
        for node in dynamo.checkpoints_in(each.graph):
            replacement = each.graph.create_node(
                "call_function", _checkpoint, node.args, node.kwargs
            )
            node.prepend(replacement)
            node.replace_all_uses_with(replacement, propagate_meta=True)
            each.graph.erase_node(node)
            each.recompile()


def _checkpoint(region: GraphModule, *args: Any, **options: Any) -> Any:
    if context := dynamo.checkpoint_context(region):
        options["context_fn"] = context
    return checkpoint(region.forward, *args, **{**options, "use_reentrant": False})


def note_source_lines(module: GraphModule) -> None:
    """Let errors and `explain()` name the user's lines, though the generated code is what runs."""
    for each in _modules(module):
        traces = {node.name: node.stack_trace or "" for node in each.graph.nodes}
        lines = {}
        for number, text in enumerate(each.code.split("\n"), 1):
            frames = _FRAME.findall(traces.get(text.partition("=")[0].strip(), ""))
            if own := [
                f"{file}:{line}" for file, line in frames if not source_lines.is_library(file)
            ]:
                lines[number] = own[-1]
        file = each.forward.__code__.co_filename
        source_lines.generated[file] = lines
        weakref.finalize(each, source_lines.generated.pop, file, None)
