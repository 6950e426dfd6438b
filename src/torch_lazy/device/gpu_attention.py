"""CUDA's fused attention kernels, recorded as two pure ops of our own.

Such a kernel draws its dropout as it runs. So the call takes the generator's state, as an operand,
and moves the generator on as the kernel would have. A seed then gives eager's numbers.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from torch_lazy._torch import cuda_attention, library
from torch_lazy._torch.cuda_attention import CUDNN, EFFICIENT, FLASH, OPS, empty_result
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.device.kernels import recorder_for, serves
from torch_lazy.memory import generator_states, hardware
from torch_lazy.trace.capture import hoisted
from torch_lazy.trace.storage.layout import Layout

_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? state, str kernel, "
    "float dropout_p, bool is_causal, float? scale"
)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    operands, (state, kernel, *options) = arguments[:4], arguments[4:]
    with contextlib.nullcontext() if state is None else generator_states.drawing_from(state):
        return cuda_attention.forward(kernel, operands, *options)


def _forward_like(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    kernel, for_backward = rest[2], rest[-1]
    log_sum = query.new_empty(query.shape[:3] if for_backward else 0, dtype=torch.float32)
    return empty_result(kernel, query, value.shape[3]), log_sum


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    saved: Any = arguments[:3]
    operands, state, kernel, options = arguments[3:7], arguments[7], arguments[8], arguments[9:]
    if state is not None and kernel == EFFICIENT and not torch.cuda.is_current_stream_capturing():
        state = generator_states.on_host(state).view(torch.int64)
    return cuda_attention.backward(kernel, operands, saved, state, options)


def _backward_like(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, mask, _, kernel = arguments[3:9]
    for_mask = inputs[0].new_empty(mask.shape if arguments[-1] else 0)
    return *(empty_result(kernel, x, x.shape[3]) for x in inputs), for_mask


_FORWARD = library.define(
    f"gpu_attention({_OPERANDS}, bool for_backward) -> (Tensor, Tensor)",
    _forward,
    _forward_like,
    "CUDA",
)
_BACKWARD = library.define(
    f"gpu_attention_backward(Tensor grad, Tensor output, Tensor log_sum, {_OPERANDS},"
    " bool wants_mask) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_like,
    "CUDA",
)
_record_forward, _record_backward = recorder_for(_FORWARD), recorder_for(_BACKWARD)
library.set_kernel(_FORWARD, "Lazy", _record_forward)
library.set_kernel(_BACKWARD, "Lazy", _record_backward)


@functools.lru_cache(maxsize=4096)
def _numbers_drawn(kernel: str, layouts: tuple[Layout, ...], p: float) -> int:
    """How far the kernel moves the offset. Each has its own formula, so it is tried."""
    dense = (torch.empty_strided(x.shape, x.stride, dtype=x.dtype, device="meta") for x in layouts)
    operands = [*(torch.zeros_like(x, device=hardware.device) for x in dense), None]
    default = generator_states.generator()
    before = default.get_offset()
    cuda_attention.forward(kernel, operands, p, False, None, False)
    count = default.get_offset() - before
    default.set_offset(before)
    return count


def _attend(
    kernel: str,
    operands: Any,
    for_backward: bool,
    p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """As PyTorch's op returns, but with the whole state in place of the seed."""
    if return_debug_mask or not hardware.on_gpu:
        name = OPS[kernel][0].name()
        raise NotImplementedError(f"{name} needs device_type='cuda', and gives no debug mask")
    query, state = operands[0], None
    with bare_kernels(), no_overrides():
        if p:
            count = _numbers_drawn(kernel, tuple(map(Layout.of, operands[:3])), p)
            state = hoisted(functools.partial(generator_states.take, count), query.device)
        results = _record_forward(*operands, state, kernel, p, is_causal, scale, for_backward)
        seeds = (query.new_empty(0, dtype=torch.int64) if state is None else state), None
        if kernel == EFFICIENT:
            return *results, *seeds
        return *results, None, None, query.shape[2], operands[1].shape[2], *seeds, None


@serves(OPS[FLASH][0])
def _flash(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _attend(FLASH, (query, key, value, None), True, *args, **kwargs)


@serves(OPS[CUDNN][0])
def _cudnn(*args: Any, **kwargs: Any) -> Any:
    return _attend(CUDNN, args[:4], *args[4:], **kwargs)


@serves(OPS[EFFICIENT][0])
def _efficient(*args: Any, **kwargs: Any) -> Any:
    return _attend(EFFICIENT, args[:4], *args[4:], **kwargs)


def _gradients(kernel: str, tensors: Any, state: Tensor, p: float, *options: Any) -> Any:
    with bare_kernels(), no_overrides():
        return _record_backward(*tensors, state if p else None, kernel, p, *options)


@serves(OPS[FLASH][1])
def _flash_backward(grad: Tensor, *args: Any, scale: float | None = None) -> Any:
    *inputs, output, log_sum, _, _, _, _, p, is_causal, state, _ = args
    tensors = grad, output, log_sum, *inputs, None
    return _gradients(FLASH, tensors, state, p, is_causal, scale, False)[:3]


@serves(OPS[CUDNN][1])
def _cudnn_backward(grad: Tensor, *args: Any, scale: float | None = None) -> Any:
    *inputs, output, log_sum, state, _, mask, _, _, _, _, p, is_causal = args
    tensors = grad, output, log_sum, *inputs, mask
    return _gradients(CUDNN, tensors, state, p, is_causal, scale, False)[:3]


@serves(OPS[EFFICIENT][1])
def _efficient_backward(grad: Tensor, *args: Any, scale: float | None = None) -> Any:
    *operands, output, log_sum, state, _, p, wanted = args[:10]
    is_causal = any(args[10:])
    tensors = grad, output, log_sum, *operands
    *grads, for_mask = _gradients(EFFICIENT, tensors, state, p, is_causal, scale, wanted[3])
    return *grads, for_mask if wanted[3] else None
