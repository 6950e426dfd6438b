"""`torch.autocast("lazy")`: each op gets the dtype that the hardware's autocast would give it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_lazy._torch import autocast, dispatch
from torch_lazy._torch.autocast import state
from torch_lazy._torch.dispatch import Kernel
from torch_lazy.backends import topology
from torch_lazy.device import native_path
from torch_lazy.memory import hardware
from torch_lazy.trace.ops.operator import operator_for
from torch_lazy.trace.storage.buffer import is_lazy

# Every other op that the CPU's autocast has a kernel for runs in float32.
_LOW_PRECISION = frozenset({
    "_addmm_activation", "_convolution", "_native_multi_head_attention", "addbmm", "addmm",
    "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "linalg_vecdot", "linear", "matmul",
    "mkldnn_rnn_layer", "mm", "prelu", "scaled_dot_product_attention",
})  # fmt: skip
_WIDEST_OPERAND = frozenset({"cat", "index_copy", "stack"})

# And so does every other op that CUDA's has a kernel for.
_CUDA_LOW_PRECISION = frozenset({
    "_convolution", "_cudnn_rnn", "_scaled_dot_product_flash_attention", "_thnn_fused_gru_cell",
    "_thnn_fused_lstm_cell", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul",
    "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d", "convolution", "cudnn_convolution", "cudnn_convolution_transpose", "einsum",
    "gru_cell", "linalg_multi_dot", "linalg_vecdot", "linear", "lstm_cell", "matmul", "mm", "mv",
    "prelu", "rnn_relu_cell", "rnn_tanh_cell", "scaled_dot_product_attention",
})  # fmt: skip
_CUDA_WIDEST_OPERAND = frozenset({
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put",
    "scatter_add", "tensordot", "vdot",
})  # fmt: skip
# These run in float32 too, unless the call names a dtype.
_CUDA_TAKES_DTYPE = frozenset({
    "cumprod", "cumsum", "linalg_matrix_norm", "linalg_vector_norm", "log_softmax", "prod",
    "softmax", "sum",
})  # fmt: skip


def is_eligible(value: Any) -> bool:
    return is_lazy(value) and value.is_floating_point() and value.dtype is not torch.float64


def _eligible_among(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, list):
            yield from _eligible_among(value)
        elif is_eligible(value):
            yield value


def _widest(arguments: Any) -> torch.dtype:
    all_low = all(each.dtype is state.dtype for each in _eligible_among(arguments))
    return state.dtype if all_low else torch.float32


_DTYPE_RULES: dict[str, Callable[[Any], torch.dtype]] = {
    "low precision": lambda _: state.dtype,
    "widest": _widest,
    "float32": lambda _: torch.float32,
}


def cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [cast(item, dtype) for item in value]
    if not is_eligible(value) or value.dtype is dtype:
        return value
    is_weight = value.requires_grad and value.is_leaf and not autocast.is_view(value)
    if not (is_weight and value.dtype is torch.float32 and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    key = id(value), dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    if key not in state.casts:
        state.casts[key] = value, value.to(dtype)  # Holding the weight keeps its id its own.
    return state.casts[key][1]


def _casting_kernel(name: str, choose: Callable[[Any], torch.dtype]) -> Kernel:
    op = dispatch.op_named(name)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with autocast.no_autocast():
            dtype = choose((*args, *kwargs.values()))
            keywords = {key: cast(value, dtype) for key, value in kwargs.items()}
            return op(*[cast(value, dtype) for value in args], **keywords)

    return kernel


def _float32_unless_named(name: str) -> Kernel:
    operator = operator_for(dispatch.op_named(name))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        named = operator.named(operator.flatten(args, kwargs))
        with autocast.no_autocast():
            if named["dtype"] is None and is_eligible(args[0]):
                named["dtype"] = torch.float32
            args, kwargs = operator.split(list(named.values()))  # type: ignore[assignment]
            return operator.op(*args, **kwargs)

    return kernel


@functools.cache
def _register_kernels() -> None:
    """Waits for the first autocast block, so that other programs do not pay for it."""
    topology.claim(torch.device("lazy"))  # The lists are the hardware's, so this fixes it.
    key, low, widest = "AutocastCPU", _LOW_PRECISION, _WIDEST_OPERAND
    if hardware.on_gpu:
        key, low, widest = "AutocastCUDA", _CUDA_LOW_PRECISION, _CUDA_WIDEST_OPERAND
    dispatch.register_fallback(autocast.KEY, torch.library.fallthrough_kernel)
    for name in dispatch.names_with_kernel(key):
        base = name.removeprefix("aten::").partition(".")[0]
        if hardware.on_gpu and base in _CUDA_TAKES_DTYPE:
            dispatch.register_kernel(name, autocast.KEY, _float32_unless_named(name))
            continue
        kind = "low precision" if base in low else "widest" if base in widest else "float32"
        dispatch.register_kernel(name, autocast.KEY, _casting_kernel(name, _DTYPE_RULES[kind]))
        native_path.replaces(name, autocast.KEY, kind)


def install() -> None:
    autocast.install(before_enabling=_register_kernels)
