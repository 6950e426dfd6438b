"""Fused attention. PyTorch picks a fused kernel only for the devices that it knows."""

from collections.abc import Callable

import torch

from torch_lazy._torch import cuda_attention
from torch_lazy._torch.attention import cpu_flash_attention, picks_flash_on_cpu, stand_in
from torch_lazy._torch.cuda_attention import ALIGNMENT, CUDNN, EFFICIENT, FLASH, OPS
from torch_lazy._torch.dispatch import aten, composite_kernel
from torch_lazy._torch.modes import no_user_modes
from torch_lazy.device.kernels import serves
from torch_lazy.memory import hardware

_MASKED_FOR_CUDNN = -65504.0 if torch.__version__ < "2.12" else -torch.inf
"""What eager gives it for a key that is masked."""

_unfused: Callable[..., torch.Tensor] = composite_kernel(aten.scaled_dot_product_attention.default)


@serves(aten.scaled_dot_product_attention.default)
def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    arguments = (query, key, value, mask, dropout_p, is_causal)
    # The unfused definition also checks the dtypes, and raises eager's errors.
    well_typed = query.dtype is key.dtype is value.dtype and (
        mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype)
    )
    result = None
    if well_typed and hardware.on_gpu:
        result = _fused_on_gpu(*arguments, scale, enable_gqa)
    elif well_typed and picks_flash_on_cpu(*arguments, scale=scale, enable_gqa=enable_gqa):
        result = _fused_on_cpu(query, key, value, _additive(mask, query), is_causal, scale)
    return _unfused(*arguments, scale=scale, enable_gqa=enable_gqa) if result is None else result


def _additive(
    mask: torch.Tensor | None, query: torch.Tensor, masked: float = -torch.inf
) -> torch.Tensor | None:
    if mask is not None and mask.dtype is torch.bool:
        return torch.where(mask, 0.0, query.new_full((), masked))
    return mask


def _fused_on_cpu(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor:
    """It is never chosen with dropout. From torch 2.14 on, it is for inputs without a batch too."""
    if query.dim() == 4:
        return cpu_flash_attention(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)
    mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
    return _fused_on_cpu(query[None], key[None], value[None], mask, is_causal, scale).squeeze(0)


def _fused_on_gpu(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor | None:
    """By the kernel that eager would choose, if that is a fused one."""
    operands = query, key, value, mask
    if any(x.dim() != 4 or not x.numel() for x in operands[:3]):
        return None
    has_grad = torch.is_grad_enabled()
    with no_user_modes(), torch.set_grad_enabled(has_grad):
        likes = [stand_in(x, hardware.device) for x in operands]
        kernel = cuda_attention.chosen_for(*likes, p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if kernel is None:
        return None
    forward, (_, heads, _, width) = OPS[kernel][0], query.shape
    if kernel == FLASH:
        padding = 0, -width % ALIGNMENT
        inputs = [torch.nn.functional.pad(x, padding) if padding[1] else x for x in operands[:3]]
        output = forward(*inputs, p, is_causal, scale=width**-0.5 if scale is None else scale)[0]
        return output[..., :width] if padding[1] else output
    mask = _additive(mask, query, _MASKED_FOR_CUDNN if kernel == CUDNN else -torch.inf)
    if kernel == EFFICIENT:
        mask = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
        if key.shape[1] != heads:
            key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    is_saved = has_grad and any(x is not None and x.requires_grad for x in operands)
    return forward(query, key, value, mask, is_saved, p, is_causal, scale=scale)[0]
