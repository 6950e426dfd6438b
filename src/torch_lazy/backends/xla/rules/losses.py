"""Losses for which PyTorch's decompositions are too slow, or differ from its kernels."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from torch_lazy.backends.xla.dtypes import cast
from torch_lazy.backends.xla.rules.axes import positions, take, take_along
from torch_lazy.backends.xla.rules.table import Type, computes

_NONE, _MEAN = 0, 1


@computes("smooth_l1_loss_backward")
def _smooth_l1_backward(
    out: Type, grad: Array, x: Array, target: Array, reduction: int, beta: float
) -> Array:
    """PyTorch's decomposition takes the sign of the error, and so gives a NaN a gradient of 0."""
    error = x - target
    slope = jnp.where(error <= -beta, -1, jnp.where(error >= beta, 1, error / beta))
    return (slope / error.size if reduction == _MEAN else slope) * grad


def _labels(x: Array, target: Array, weight: Array | None, ignored: int) -> tuple[Any, ...]:
    """The class dimension, and each sample's label, whether it counts, and its weight."""
    dim = min(1, x.ndim - 1)
    target = cast(target, jnp.int64).reshape(*x.shape[:dim], 1, *x.shape[dim + 1 :])
    counts = target != ignored
    target = jnp.where(counts, target, 0)
    weights = cast(1, x.dtype) if weight is None else take(weight, target, 0)
    return dim, target, counts, jnp.where(counts, weights, 0)


@computes("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(
    out: Type, x: Array, target: Array, weight: Array | None, reduction: int, ignored: int
) -> tuple[Array, Any]:
    dim, target, counts, weights = _labels(x, target, weight, ignored)
    losses = jnp.where(counts, -take_along(x, target, dim) * weights, 0)
    if reduction == _NONE and x.ndim > 1:
        return losses, 0
    return losses.sum() / (weights.sum() if reduction == _MEAN else 1), weights.sum()


@computes("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss_backward(out: Type, grad: Array, x: Array, target: Array, *rest: Any) -> Array:
    weight, reduction, ignored, total_weight = rest
    dim, target, counts, weights = _labels(x, target, weight, ignored)
    grad = grad.reshape(target.shape) if reduction == _NONE else grad
    grad = grad / total_weight if reduction == _MEAN else grad
    # A comparison fuses with the softmax's gradient; a scatter would not.
    return jnp.where(positions(x.shape, dim) == target, jnp.where(counts, -grad * weights, 0), 0)
