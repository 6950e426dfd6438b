"""Group normalisation. PyTorch keeps its input channels-last only on the CPU."""

import math

import torch

from torch_lazy._torch.dispatch import aten, composite_kernel
from torch_lazy._torch.tensors import format_of
from torch_lazy.device.kernels import serves
from torch_lazy.memory import hardware

_on_contiguous_copy = composite_kernel(aten.group_norm.default)


@serves(aten.group_norm.default)
def _group_norm(
    x: torch.Tensor,
    groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> torch.Tensor:
    if not hardware.on_gpu and (memory_format := format_of(x)) != torch.contiguous_format:
        batch, channels, *space = x.shape
        affine = [each for each in (weight, bias) if each is not None]
        # The stock definition raises eager's errors for the rest.
        if (
            groups > 0
            and channels % groups == 0
            and all(each.shape == (channels,) and each.is_contiguous() for each in affine)
        ):
            x = x.contiguous(memory_format=memory_format)
            sizes = batch, channels, math.prod(space), groups
            return torch.native_group_norm(x, weight, bias, *sizes, eps)[0]
    return _on_contiguous_copy(x, groups, weight, bias, eps, cudnn_enabled)
