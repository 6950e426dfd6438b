"""Definitions of ops that are nearer eager's than Inductor's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_lazy._torch.dispatch import Op, aten
from torch_lazy.backends.inductor.passes.arithmetic import exact

_EXACT_IN_FLOAT32 = 1 << 24

_Definition = Callable[..., Any]


def improved(table: dict[Op, _Definition]) -> dict[Op, _Definition]:
    wrappers: dict[Op, _Definition] = {
        aten.addmm.default: _addmm,
        aten.nll_loss_backward.default: _only_at_labels,
        aten.nll_loss2d_backward.default: _only_at_labels,
    }
    return exact(table) | {op: functools.partial(x, table[op]) for op, x in wrappers.items()}


def _addmm(stock: _Definition, *operands: Any, **factors: Any) -> Any:
    """A term whose factor is 0 is ignored, NaNs and all. It would multiply them."""
    return NotImplemented if 0 in factors.values() else stock(*operands, **factors)


def _only_at_labels(stock: _Definition, grad: Any, x: Any, target: Any, *options: Any) -> Any:
    """It multiplies the other classes by 0, so a slope that is not finite would reach them all."""
    dim = min(1, x.dim() - 1)
    real = torch.float32 if x.shape[dim] <= _EXACT_IN_FLOAT32 else torch.int64
    classes = torch.arange(x.shape[dim], dtype=real, device=x.device)
    labels = (target.unsqueeze(1) if dim else target).to(real)
    is_label = classes.view(-1, *[1] * (x.dim() - dim - 1)) == labels
    return torch.where(is_label, stock(grad, x, target, *options), 0)
