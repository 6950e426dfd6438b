"""Definitions of ops that make better CPU code than Inductor's own."""

from collections.abc import Callable
from typing import Any

import torch

from torch_lazy._torch.dispatch import Op, aten
from torch_lazy.backends.inductor.arithmetic import exact

_MEAN = 1
_EXACT_IN_FLOAT32 = 1 << 24


def improved(table: dict[Op, Callable[..., Any]]) -> dict[Op, Callable[..., Any]]:
    op = aten.nll_loss_backward.default
    stock = table[op]

    def nll_loss_backward(
        grad: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total: Any
    ) -> Any:
        """It finds the label's column by comparing floats: vectors of int64 are far slower."""
        is_usual = x.dim() == 2 and x.dtype is torch.float32 and weight is None
        if not is_usual or x.shape[1] > _EXACT_IN_FLOAT32:
            return stock(grad, x, target, weight, reduction, ignored, total)
        slope = torch.where(target != ignored, -(grad / total if reduction == _MEAN else grad), 0)
        columns = torch.arange(x.shape[1], dtype=x.dtype, device=x.device)
        return torch.where(columns == target.to(x.dtype)[:, None], slope[:, None], 0)

    return exact(table) | {op: nll_loss_backward}
