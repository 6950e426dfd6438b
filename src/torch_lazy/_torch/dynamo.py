"""Dynamo's tables and graphs, and the parts of autograd that the bridge needs.

Importing Dynamo imports this module, so only its functions may import Dynamo.
"""

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

_C: Any = torch._C
_frames = _C._dynamo.eval_frame

# Switches that a capture can put back if it stops halfway.
REVERSIBLE = (
    _C._set_grad_enabled,
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    _C._log_api_usage_once,
)

# Whether the running backward pass has `retain_graph`.
keeps_graph = _C._autograd._get_current_graph_task_keep_graph


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    from torch._dynamo.backends import registry

    if name not in registry._COMPILER_FNS:
        registry.register_backend(backend, name)


def never_inline(paths: Iterable[str]) -> None:
    """Make a call of any function in these files and folders a graph break."""
    from torch._dynamo import trace_rules

    trace_rules.SKIP_DIRS.extend(paths)
    trace_rules._recompile_re()


def never_trace_below(code: types.CodeType) -> None:
    """Dynamo sees each frame that starts after a graph break, a kernel's or a compiler's too."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(skip, skip))


def lay_out_fake_convolutions() -> None:
    """A fake convolution's result is channels-last only on the devices that PyTorch knows."""
    table: Any = fake_impls.op_implementations_dict
    op = torch.ops.aten.convolution.default
    original = table[op]

    def convolve(mode: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        fakes = [each for each in args if isinstance(each, FakeTensor)]
        devices = {each.fake_device for each in fakes}
        if [each.type for each in devices] != ["lazy"]:
            return original(mode, func, *args, **kwargs)
        try:
            for each in fakes:
                each.fake_device = torch.device("cpu")
            fakes.append(original(mode, func, *args, **kwargs))
            return fakes[-1]
        finally:
            for each in fakes:
                (each.fake_device,) = devices

    table[op] = convolve


def spell_out_fake_devices(default_ordinal: Callable[[], int]) -> None:
    """A fake tensor made on plain "lazy" would be refused beside one on "lazy:0"."""
    original: Any = FakeTensor.__new__

    def new(cls: Any, fake_mode: Any, elem: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
        if str(device) == "lazy":
            device = torch.device("lazy", default_ordinal())
        return original(cls, fake_mode, elem, device, *args, **kwargs)

    FakeTensor.__new__ = staticmethod(new)  # type: ignore[assignment]


def examples_of(node: torch.fx.Node) -> list[Any]:
    """The fake tensors and the numbers that a node gave when it was traced."""
    return tree_leaves(node.meta.get("example_value"))


def stands_for_plain_tensor(example: Any) -> bool:
    return type(example) is FakeTensor and example.layout is torch.strided


def checkpoints_in(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """The nodes that stand for `torch.utils.checkpoint`. Called as they are, they draw anew."""
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    return graph.find_nodes(op="call_function", target=tag_activation_checkpoint)


def checkpoint_context(region: torch.fx.GraphModule) -> Any:
    """The `context_fn` of a checkpointed region, or None."""
    return region.meta.get("_checkpoint_context_fn")


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def namespace_of(target: Any) -> str | None:
    """Such as "aten" for an op or a packet of overloads, and None for any other callable."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return str(target._qualified_op_name.partition("::")[0])
    return target.namespace if isinstance(target, torch._ops.OpOverload) else None


def must_see_each_op() -> bool:
    """Whether a mode is on that acts on single ops, or on the tensors that they save."""
    return bool(
        _C._autograd._top_saved_tensors_default_hooks(True)
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.is_anomaly_enabled()
    )


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(_C._has_storage(tensor))


@contextlib.contextmanager
def switches_restored() -> Iterator[None]:
    """Undo what `REVERSIBLE` functions do within this."""
    grad, cache = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    casting = [
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in ("cpu", "cuda", "lazy")
    ]
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    try:
        yield
    finally:
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > depth:
            pass
        if not depth:
            torch.clear_autocast_cache()
        for device, enabled, dtype in casting:
            torch.set_autocast_enabled(device, enabled)
            if torch.get_autocast_dtype(device) is not dtype:
                torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(cache)
        torch.set_grad_enabled(grad)
