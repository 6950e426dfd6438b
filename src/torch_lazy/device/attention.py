"""Fused attention. PyTorch picks a fused kernel only for the devices that it knows."""

from collections.abc import Callable

import torch

from torch_lazy._torch.attention import (
    EFFICIENT_ATTENTION,
    cpu_flash_attention,
    picks_flash_on_cpu,
    suits_efficient_attention,
)
from torch_lazy._torch.dispatch import aten, composite_kernel
from torch_lazy.device.kernels import serves
from torch_lazy.memory import hardware

_MASK_ALIGNMENT = 8
"""On a GPU, each row of a mask must start at a multiple of this many elements."""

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
        # A fused kernel would draw its dropout when the graph runs, instead of at the call.
        if not dropout_p:
            result = _fused_on_gpu(query, key, value, mask, is_causal, scale, enable_gqa)
    elif well_typed and picks_flash_on_cpu(*arguments, scale=scale, enable_gqa=enable_gqa):
        result = _fused_on_cpu(query, key, value, _additive(mask, query), is_causal, scale)
    return _unfused(*arguments, scale=scale, enable_gqa=enable_gqa) if result is None else result


def _additive(mask: torch.Tensor | None, query: torch.Tensor) -> torch.Tensor | None:
    if mask is not None and mask.dtype is torch.bool:
        return torch.where(mask, 0.0, query.new_full((), -torch.inf))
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
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor | None:
    """CUDA's memory-efficient kernel, if it applies. Its other two return more than tensors."""
    if any(x.dim() != 4 or not x.numel() for x in (query, key, value)):
        return None
    heads = query.shape[1]
    if enable_gqa:
        key, value = (
            x
            if x.shape[1] == heads or heads % x.shape[1]
            else x.repeat_interleave(heads // x.shape[1], 1)
            for x in (key, value)
        )
    mask = _additive(mask, query)
    if mask is not None and mask.dtype is not query.dtype:
        return None
    if not suits_efficient_attention((query, key, value, mask), is_causal, hardware.device):
        return None
    if mask is not None:
        length = key.shape[2]
        mask = mask.expand(*mask.shape[:-1], length)
        if mask.stride(-1) != 1 or any(each % _MASK_ALIGNMENT for each in mask.stride()[:-1]):
            padded = torch.nn.functional.pad(mask, (0, -length % _MASK_ALIGNMENT))
            mask = padded.contiguous()[..., :length]
        mask = mask.expand(*query.shape[:3], length)
    inputs = (query, key, value, mask)
    needs_grad = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    return EFFICIENT_ATTENTION[0](*inputs, needs_grad, 0.0, is_causal, scale=scale)[0]
