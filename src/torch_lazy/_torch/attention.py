"""Fused attention kernels, which have no public names, and the tests of when they apply."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend

from torch_lazy._torch.dispatch import aten, kernel_for
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy._torch.tensors import examples

_FLASH = SDPBackend.FLASH_ATTENTION.value
_choice_on_cpu = kernel_for(aten._fused_sdp_choice.default, "CPU")
"""It looks only at metadata, so it serves any device."""

CPU_FLASH_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_FLASH_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def stand_in(x: Any, device: torch.device | str = "cpu") -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    # Its memory is never touched.
    empty = torch.empty_strided(*map(examples, (x.shape, x.stride())), dtype=x.dtype, device=device)
    return empty.requires_grad_(x.requires_grad)


def picks_flash_on_cpu(*args: Any, **kwargs: Any) -> bool:
    """Whether `scaled_dot_product_attention` would fuse for CPU tensors laid out like these."""
    if args[0].__class__ is not torch.Tensor:  # Its sizes may be symbols.
        with bare_kernels(), no_overrides():
            args = tuple(map(stand_in, args))
    return bool(_choice_on_cpu(*args, **kwargs) == _FLASH)


def cpu_flash_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch._scaled_dot_product_flash_attention_for_cpu(*args, **kwargs)[0]
