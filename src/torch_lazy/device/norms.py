"""Group normalisation. PyTorch keeps its input channels-last only on the CPU."""

import math

import torch

from torch_lazy._torch.dispatch import Kernel, aten, composite_kernel
from torch_lazy.backends import hardware
from torch_lazy.device.kernels import kernel_in

KERNELS: dict[str, Kernel] = {}

_on_contiguous_copy = composite_kernel(aten.group_norm.default)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@kernel_in(KERNELS, aten.group_norm.default)
def _group_norm(
    x: torch.Tensor,
    groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> torch.Tensor:
    form = None if hardware.on_gpu else _CHANNELS_LAST.get(x.dim())
    if form and not x.is_contiguous() and x.is_contiguous(memory_format=form):
        batch, channels, *space = x.shape
        affine = [each for each in (weight, bias) if each is not None]
        # The stock definition raises eager's errors for the rest.
        if (
            groups > 0
            and channels % groups == 0
            and all(each.shape == (channels,) and each.is_contiguous() for each in affine)
        ):
            sizes = batch, channels, math.prod(space), groups
            return torch.native_group_norm(x, weight, bias, *sizes, eps)[0]
    return _on_contiguous_copy(x, groups, weight, bias, eps, cudnn_enabled)
