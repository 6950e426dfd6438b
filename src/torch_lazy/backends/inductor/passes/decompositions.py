"""Definitions of ops that are nearer eager's than Inductor's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_lazy._torch.dispatch import Op, aten
from torch_lazy.backends.inductor.passes.arithmetic import MEAN, exact

_EXACT_IN_FLOAT32 = 1 << 24

_Definition = Callable[..., Any]


def improved(table: dict[Op, _Definition]) -> dict[Op, _Definition]:
    wrappers: dict[Op, _Definition] = {
        aten.addmm.default: _addmm,
        aten.nll_loss_backward.default: _only_at_labels,
        aten.nll_loss2d_backward.default: _only_at_labels,
    }
    return table | {op: functools.partial(x, table[op]) for op, x in wrappers.items()}


def improved_for_cpu(table: dict[Op, _Definition]) -> dict[Op, _Definition]:
    return improved(exact(table)) | {aten._index_put_impl.default: _put}


def _put(x: Any, indices: Any, values: Any, accumulate: bool = False, unsafe: bool = False) -> Any:
    """The gradient of indexing. PyTorch's kernel would sum in the order that its threads come."""
    return aten.index_put.default(x, indices, values, True) if accumulate else NotImplemented


def _addmm(stock: _Definition, *operands: Any, **factors: Any) -> Any:
    """A term whose factor is 0 is ignored, NaNs and all. It would multiply them."""
    return NotImplemented if 0 in factors.values() else stock(*operands, **factors)


def _only_at_labels(stock: _Definition, grad: Any, x: Any, target: Any, *options: Any) -> Any:
    """It multiplies the other classes by 0, so a slope that is not finite would reach them all.

    It also scatters into zeros, which takes a pass over all the logits and the memory for them.
    """
    weight, reduction, ignored, total_weight = options
    dim = min(1, x.dim() - 1)
    real = torch.float32 if x.shape[dim] <= _EXACT_IN_FLOAT32 else torch.int64
    classes = torch.arange(x.shape[dim], dtype=real, device=x.device)
    labels = (target.unsqueeze(1) if dim else target).to(real)
    is_label = classes.view(-1, *[1] * (x.dim() - dim - 1)) == labels
    if weight is not None or not dim:
        return torch.where(is_label, stock(grad, x, target, *options), 0)
    slope = grad / total_weight if reduction == MEAN else grad
    slope = slope.unsqueeze(1) if slope.dim() == target.dim() else slope
    return torch.where(is_label & (target != ignored).unsqueeze(1), -slope, 0)
