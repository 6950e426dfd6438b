"""Group normalisation. PyTorch keeps its input channels-last only on the CPU."""

import math

import torch

from torch_lazy._torch.dispatch import aten, composite_kernel
from torch_lazy.device.kernels import serves
from torch_lazy.memory import hardware

_on_contiguous_copy = composite_kernel(aten.group_norm.default)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _looks_channels_last(x: torch.Tensor) -> bool:
    """As the kernels decide it. Unlike `is_contiguous`, they count the strides of unit sizes."""
    if x.dim() not in _CHANNELS_LAST or x.stride(1) == 0:
        return False
    least = x.stride(1)
    for dim in (1, *reversed(range(2, x.dim())), 0):
        if x.shape[dim] == 0 or x.stride(dim) < least or (dim == 0 and least == x.stride(1)):
            return False
        least = x.stride(dim) * x.shape[dim]
    return True


@serves(aten.group_norm.default)
def _group_norm(
    x: torch.Tensor,
    groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> torch.Tensor:
    if not hardware.on_gpu and _looks_channels_last(x):
        batch, channels, *space = x.shape
        affine = [each for each in (weight, bias) if each is not None]
        # The stock definition raises eager's errors for the rest.
        if (
            groups > 0
            and channels % groups == 0
            and all(each.shape == (channels,) and each.is_contiguous() for each in affine)
        ):
            x = x.contiguous(memory_format=_CHANNELS_LAST[x.dim()])
            sizes = batch, channels, math.prod(space), groups
            return torch.native_group_norm(x, weight, bias, *sizes, eps)[0]
    return _on_contiguous_copy(x, groups, weight, bias, eps, cudnn_enabled)
