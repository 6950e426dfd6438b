"""Batch, layer and group normalisation."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_lazy.backends.xla.rules.axes import channels_first, channels_last
from torch_lazy.backends.xla.rules.table import Ints, Type, computes

Maybe = Array | None


def _moments(x: Array, axis: int) -> tuple[Array, Array]:
    mean = x.mean(axis, keepdims=True)
    return mean, jnp.square(x - mean).mean(axis, keepdims=True)


def _affine(x: Array, weight: Maybe, bias: Maybe) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _through_statistics(grad: Array, normal: Array, axis: int) -> Array:
    """The gradient of `normal`, less what a change in the mean and the variance takes back."""
    return (
        grad - grad.mean(axis, keepdims=True) - normal * (grad * normal).mean(axis, keepdims=True)
    )


def _as_rows(x: Array) -> Array:
    """One row for each position, and one column for each channel."""
    return channels_last(x, x.ndim - 2).reshape(-1, x.shape[1])


def _from_rows(rows: Array, shape: Ints) -> Array:
    return channels_first(rows.reshape(shape[0], *shape[2:], shape[1]), len(shape) - 2)


@computes("_native_batch_norm_legit_functional")
def _batch_norm(out: Type, x: Array, weight: Maybe, bias: Maybe, *rest: Any) -> tuple[Any, ...]:
    running_mean, running_variance, training, momentum, eps = rest
    rows = _as_rows(x)
    mean, variance = _moments(rows, 0) if training else (running_mean, running_variance)
    scale = lax.rsqrt(variance + eps)
    y = _affine(rows - mean, _affine(scale, weight, None), bias)
    if training and running_mean is not None:
        unbiased = variance * len(rows) / (len(rows) - 1)
        running_mean = (1 - momentum) * running_mean + momentum * mean
        running_variance = (1 - momentum) * running_variance + momentum * unbiased
    return _from_rows(y, x.shape), mean, scale, running_mean, running_variance


@computes("_native_batch_norm_legit.no_stats")
def _batch_norm_alone(out: Type, x: Array, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    return _batch_norm(out, x, weight, bias, None, None, *rest)[:3]


@computes("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(out: Type, *arguments: Any) -> Any:
    return _batch_norm(out, *arguments[:5], False, *arguments[5:])[:3]


@computes("native_batch_norm_backward")
def _batch_norm_backward(
    out: Type, grad: Array, x: Array, weight: Maybe, *rest: Any
) -> tuple[Array, Array, Array]:
    running_mean, running_variance, mean, scale, training, eps, _ = rest
    if not training:
        mean, scale = running_mean, lax.rsqrt(running_variance + eps)
    grad, normal = _as_rows(grad), (_as_rows(x) - mean) * scale
    grad_weight, grad_bias = (grad * normal).sum(0), grad.sum(0)
    if training:
        grad = grad - grad_bias / len(grad) - normal * (grad_weight / len(grad))
    return _from_rows(grad * _affine(scale, weight, None), x.shape), grad_weight, grad_bias


def _flat(x: Maybe) -> Maybe:
    return None if x is None else x.ravel()


def _layers(x: Array, shape: Ints) -> Array:
    return x.reshape(math.prod(x.shape[: -len(shape)]), math.prod(shape))


@computes("native_layer_norm")
def _layer_norm(
    out: Type, x: Array, shape: Ints, weight: Maybe, bias: Maybe, eps: float
) -> tuple[Array, Any, Array]:
    x = _layers(x, shape)
    mean, variance = _moments(x, 1)
    scale = lax.rsqrt(variance + eps)
    return _affine((x - mean) * scale, _flat(weight), _flat(bias)), mean if x.size else 0, scale


@computes("native_layer_norm_backward")
def _layer_norm_backward(
    out: Type, grad: Array, x: Array, shape: Ints, mean: Array, scale: Array, weight: Maybe, *_: Any
) -> tuple[Array, Array, Array]:
    grad, scale = _layers(grad, shape), scale.reshape(scale.size, 1)
    normal = (_layers(x, shape) - mean.reshape(scale.shape)) * scale
    grad_x = _through_statistics(_affine(grad, _flat(weight), None), normal, 1) * scale
    return grad_x, (grad * normal).sum(0), grad.sum(0)


def _per_channel(x: Maybe) -> Maybe:
    return None if x is None else x[:, None]


@computes("native_group_norm")
def _group_norm(out: Type, x: Array, weight: Maybe, bias: Maybe, *rest: Any) -> tuple[Array, ...]:
    batch, channels, area, groups, eps = rest
    x = x.reshape(batch, groups, channels // groups * area)
    mean, variance = _moments(x, 2)
    scale = lax.rsqrt(variance + eps)
    normal = ((x - mean) * scale).reshape(batch, channels, area)
    return _affine(normal, _per_channel(weight), _per_channel(bias)), mean, scale


@computes("native_group_norm_backward")
def _group_norm_backward(
    out: Type, grad: Array, x: Array, mean: Array, scale: Array, weight: Maybe, *rest: Any
) -> tuple[Array, Array, Array]:
    batch, channels, area, groups, _ = rest
    grouped, grad = (batch, groups, channels // groups * area), grad.reshape(batch, channels, area)
    normal = (x.reshape(grouped) - mean[..., None]) * scale[..., None]
    weighted = _affine(grad, _per_channel(weight), None).reshape(grouped)
    grad_x = _through_statistics(weighted, normal, 2) * scale[..., None]
    return grad_x, (grad * normal.reshape(grad.shape)).sum((0, 2)), grad.sum((0, 2))
