"""Fused attention. PyTorch picks a fused kernel only for the devices that it knows."""

import torch

from torch_lazy._torch.attention import cpu_flash_attention, picks_flash_on_cpu
from torch_lazy._torch.dispatch import Kernel, aten, composite_kernel
from torch_lazy.device.kernels import kernel_in

KERNELS: dict[str, Kernel] = {}

_unfused = composite_kernel(aten.scaled_dot_product_attention.default)


@kernel_in(KERNELS, aten.scaled_dot_product_attention.default)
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
    if not (well_typed and picks_flash_on_cpu(*arguments, scale=scale, enable_gqa=enable_gqa)):
        result: torch.Tensor = _unfused(*arguments, scale=scale, enable_gqa=enable_gqa)
        return result
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
    return cpu_flash_attention(query, key, value, dropout_p, is_causal, attn_mask=mask, scale=scale)
