"""Grouped matmuls, as an op that Inductor can trace. PyTorch's meta kernel takes only bfloat16."""

from typing import Any

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy._torch.library import define

_ALIGNMENT_BYTES = 16


def _laid_out(matrix: torch.Tensor) -> torch.Tensor:
    """The kernel wants aligned rows or columns. Lowering has padded the rows to suit."""
    short, long = sorted(matrix.stride()[-2:])
    length = matrix.shape[-1 if matrix.stride(-1) == 1 else -2]
    suits = short == 1 and long >= length and long * matrix.itemsize % _ALIGNMENT_BYTES == 0
    return matrix if suits else matrix.clone(memory_format=torch.contiguous_format)


def _multiply(a: Any, b: Any, ends: Any, shape: list[int]) -> torch.Tensor:
    return aten._grouped_mm.default(_laid_out(a), _laid_out(b), ends).contiguous()


multiply_groups = define(
    "multiply_groups(Tensor a, Tensor b, Tensor? ends, SymInt[] shape) -> Tensor",
    _multiply,
    lambda a, b, ends, shape: a.new_empty(shape),
)
