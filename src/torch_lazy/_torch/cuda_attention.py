"""CUDA's three fused attention kernels, in one form that takes operands of any layout.

With dropout they draw from the default generator. Their backward passes take the `seed` and the
`offset` that it had, each kernel in a form of its own.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from torch_lazy._torch.dispatch import Op, aten

FLASH, CUDNN, EFFICIENT = "flash", "cudnn", "efficient"
OPS: dict[str, tuple[Op, Op]] = {
    name: (
        getattr(aten, f"_scaled_dot_product_{name}_attention").default,
        getattr(aten, f"_scaled_dot_product_{name}_attention_backward").default,
    )
    for name in (FLASH, CUDNN, EFFICIENT)
}
ALIGNMENT = 8
"""Of the rows of the efficient kernel's mask, and of FlashAttention's heads, in elements."""

_CHOICES = {
    SDPBackend.FLASH_ATTENTION.value: FLASH,
    SDPBackend.CUDNN_ATTENTION.value: CUDNN,
    SDPBackend.EFFICIENT_ATTENTION.value: EFFICIENT,
}
_LOG_SUM_UNIT = 32


def chosen_for(*args: Any, **kwargs: Any) -> str | None:
    """The kernel that `scaled_dot_product_attention` would call, or None for its unfused form."""
    return _CHOICES.get(torch._fused_sdp_choice(*args, **kwargs))


def empty_result(kernel: str, x: Tensor, width: int, device: Any = None) -> Tensor:
    """Laid out as the kernel lays out the result for this query, or this operand's gradient."""
    order: Any = 0, 2, 1, 3
    if kernel != EFFICIENT:
        order = *sorted(range(3), key=x.stride, reverse=True), 3
    shape = *x.shape[:3], width
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=device or x.device)


def forward(
    kernel: str, operands: Any, p: float, is_causal: bool, scale: float | None, for_backward: bool
) -> tuple[Tensor, Tensor]:
    """The result and, `for_backward`, each row's log-sum-exp. `operands` end with the mask."""
    query, key, value, mask = _aligned(kernel, operands)
    own = () if kernel == FLASH else (mask, for_backward)
    output, log_sum, *_ = OPS[kernel][0](query, key, value, *own, p, is_causal, scale=scale)
    if for_backward:
        log_sum = log_sum.flatten(2)[..., : query.shape[2]].contiguous()
    else:
        log_sum = query.new_empty(0, dtype=torch.float32)
    return _as_result(kernel, output, operands[0]), log_sum


def backward(
    kernel: str,
    operands: Any,
    saved: tuple[Tensor, Tensor, Tensor],
    state: Tensor | None,
    options: tuple[float, bool, float | None, bool],
) -> tuple[Tensor, ...]:
    """The operands' gradients. `saved` is the result's gradient and what `forward` gave.

    `state` is the seed and the offset: on the GPU, but for the efficient kernel outside a capture.
    """
    query, key, value, mask = _aligned(kernel, operands)
    p, is_causal, scale, wants_mask = options
    grad, output = (_as_result(kernel, each, query) for each in saved[:2])
    log_sum, inputs, lengths = saved[2], (grad, query, key, value), (query.shape[2], key.shape[2])
    if state is None:
        state = query.new_empty(2, dtype=torch.int64, device="cpu" if kernel == EFFICIENT else None)
    if kernel == FLASH:
        seeds = state.view(torch.uint64), state.view(torch.uint64)[1]
        rest: Any = output, log_sum, None, None, *lengths, p, is_causal, *seeds
    elif kernel == CUDNN:
        seeds = state[0], state[1].clone()  # It wants each aligned.
        rest = output, log_sum[..., None], *seeds, mask, None, None, *lengths, p, is_causal
    else:
        padded = aten.constant_pad_nd(log_sum, [0, -lengths[0] % _LOG_SUM_UNIT], torch.inf)
        rest = mask, output, padded, *state.unbind(), p, [True] * 3 + [wants_mask], is_causal
    grads = OPS[kernel][1](*inputs, *rest, scale=scale)
    results = (_as_result(kernel, x, like) for x, like in zip(grads[:3], operands, strict=False))
    return *results, grads[3].contiguous() if wants_mask else query.new_empty(0)


def _as_result(kernel: str, x: Tensor, operand: Tensor) -> Tensor:
    wanted = empty_result(kernel, operand, x.shape[3], "meta").stride()
    if any(n > 1 and a != b for n, a, b in zip(x.shape, x.stride(), wanted, strict=True)):
        return x.new_empty_strided(x.shape, wanted).copy_(x)
    return x.as_strided(x.shape, wanted)


def _aligned(kernel: str, operands: Any) -> list[Any]:
    *inputs, mask = operands
    inputs = [x if x.stride(3) == 1 else x.contiguous() for x in inputs]
    if mask is not None and (
        mask.stride(-1) != 1
        or (kernel == EFFICIENT and any(each % ALIGNMENT for each in mask.stride()[:-1]))
    ):
        # Only one of the rows that it repeats is copied.
        rows = mask[tuple(slice(None if each else 1) for each in mask.stride()[:-1])]
        length = mask.shape[-1]
        room = rows.new_empty(*rows.shape[:-1], length + -length % ALIGNMENT)
        mask = room[..., :length].copy_(rows).expand(mask.shape)
    return [*inputs, mask]
