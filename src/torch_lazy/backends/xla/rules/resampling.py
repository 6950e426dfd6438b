"""Ops that are linear and act on one axis at a time: resizing, edge padding, adaptive averages.

Each is a function of one axis. Its gradient is its transpose, which JAX derives.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_lazy.backends import nearest
from torch_lazy.backends.xla.dtypes import cast, is_float
from torch_lazy.backends.xla.rules.axes import laid_along, take
from torch_lazy.backends.xla.rules.pooling import adaptive_taps
from torch_lazy.backends.xla.rules.table import Ints, Rule, Type, computes, pull_back, require


def _mixed(x: Array, dim: int, taps: Any, weights: Any) -> Array:
    """For each row of `taps`, the weighted sum of those positions along `dim`."""
    weights = cast(weights, x.dtype).reshape(*taps.shape, *[1] * (x.ndim - dim - 1))
    return (take(x, np.clip(taps, 0, x.shape[dim] - 1), dim) * weights).sum(dim + 1)


def _real(x: Array) -> Any:
    """The type in which eager computes coordinates."""
    return np.float64 if x.dtype == np.float64 else np.float32


def _step(x: Array, dim: int, size: int, scale: float | None, corners: bool = False) -> Any:
    """The distance between two neighbours of the result, in the input's elements."""
    real = _real(x)
    if corners:
        return real(x.shape[dim] - 1) / real(size - 1) if size > 1 else real(0)
    return real(1 / scale) if scale else real(x.shape[dim]) / real(size)


def _sources(x: Array, dim: int, size: int, scale: float | None, corners: bool) -> Any:
    places, step = np.arange(size, dtype=_real(x))[:, None], _step(x, dim, size, scale, corners)
    return places * step if corners else (places + 0.5) * step - 0.5


def _nearest(x: Array, dim: int, size: int, scale: float | None, offset: float = 0) -> Array:
    axis = x.shape[dim], size, scale, offset
    require(x.dtype != np.float64 or not nearest.needs_float64(*axis), "float32 positions")
    taps = np.array(nearest.sources(*axis))
    repeats = size // x.shape[dim]
    if np.array_equal(taps, np.arange(x.shape[dim]).repeat(repeats)):
        return jnp.repeat(x, repeats, dim)  # Its gradient is a sum, not a scatter.
    return take(x, taps, dim)


def _linear(x: Array, dim: int, size: int, scale: float | None, corners: bool) -> Array:
    require(is_float(x), "floating-point pixels")
    if size == x.shape[dim]:
        return x
    places = np.maximum(_sources(x, dim, size, scale, corners), 0)
    left = np.minimum(np.floor(places), x.shape[dim] - 1)
    part = np.minimum(places - left, 1)
    return _mixed(x, dim, left.astype(np.int64) + np.arange(2), np.hstack([1 - part, part]))


def cubic_kernel(distance: Any, a: float, arrays: Any = np) -> Any:
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return arrays.where(d < 1, near, arrays.where(d < 2, far, 0))


def _cubic(x: Array, dim: int, size: int, scale: float | None, corners: bool) -> Array:
    require(is_float(x), "floating-point pixels")
    places = _sources(x, dim, size, scale, corners)
    taps = np.floor(places).astype(np.int64) + np.arange(-1, 3)
    return _mixed(x, dim, taps, cubic_kernel(taps - places, -0.75))


def _antialiased(radius: int, kernel: Callable[[Any], Any]) -> Rule:
    def resize(x: Array, dim: int, size: int, scale: float | None, corners: bool) -> Array:
        require(is_float(x), "floating-point pixels")
        if size == x.shape[dim]:
            return x
        step = _step(x, dim, size, scale, corners)
        width, centres = max(step, 1), (np.arange(size)[:, None] + 0.5) * step
        first = np.maximum((centres - radius * width + 0.5).astype(np.int64), 0)
        taps = first + np.arange(2 * int(np.ceil(radius * width)) + 1)
        weights = kernel((taps - centres + 0.5) / width) * (taps < x.shape[dim])
        total = weights.sum(1, keepdims=True)
        return _mixed(x, dim, taps, weights / np.where(total == 0, 1, total))

    return resize


def _enter_resize(name: str, rank: int, resize: Rule) -> None:
    def forward(out: Type, x: Array, sizes: Ints, *options: Any) -> Array:
        corners, scales = options[:-rank], options[-rank:]
        for d in reversed(range(rank)):
            x = resize(x, d + 2, sizes[d], scales[d], *corners)
        return x

    def backward(out: Type, grad: Array, sizes: Ints, shape: Ints, *options: Any) -> Array:
        return pull_back(lambda x: forward(out, x, sizes, *options), out, grad)

    computes(f"{name}.default")(forward)
    computes(f"{name}_backward.default")(backward)


def _enter_padding(name: str, source: Callable[[Any, int], Any]) -> None:
    def forward(out: Type, x: Array, pad: Ints) -> Array:
        for i in range(len(pad) // 2):
            size = x.shape[-1 - i]
            x = take(x, source(np.arange(-pad[2 * i], size + pad[2 * i + 1]), size - 1), -1 - i)
        return x

    def backward(out: Type, grad: Array, x: Array, pad: Ints) -> Array:
        return pull_back(lambda x: forward(out, x, pad), x, grad)

    computes(name)(forward)
    computes(f"{name}_backward")(backward)


for _rank, _linear_name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _enter_resize(f"upsample_nearest{_rank}d", _rank, _nearest)
    _enter_resize(
        f"_upsample_nearest_exact{_rank}d", _rank, functools.partial(_nearest, offset=0.5)
    )
    _enter_resize(f"upsample_{_linear_name}{_rank}d", _rank, _linear)
    _enter_padding(f"reflection_pad{_rank}d", lambda i, last: last - np.abs(last - np.abs(i)))
    _enter_padding(f"replication_pad{_rank}d", lambda i, last: np.clip(i, 0, last))
_enter_resize("upsample_bicubic2d", 2, _cubic)
_enter_resize("_upsample_bilinear2d_aa", 2, _antialiased(1, lambda d: np.maximum(1 - abs(d), 0)))
_enter_resize("_upsample_bicubic2d_aa", 2, _antialiased(2, lambda d: cubic_kernel(d, -0.5)))


def _average(x: Array, dim: int, windows: int) -> Array:
    if x.shape[dim] % windows == 0:
        return x.reshape(*x.shape[:dim], windows, -1, *x.shape[dim + 1 :]).mean(dim + 1)
    taps, lengths = adaptive_taps(x.shape[dim], windows)
    inside = (np.arange(taps.shape[1]) < lengths).reshape(*taps.shape, *[1] * (x.ndim - dim - 1))
    total = jnp.where(inside, take(x, taps, dim), 0).sum(dim + 1)
    return total / cast(laid_along(lengths, dim, x.ndim), x.dtype)


@computes("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_avg_pool(out: Type, x: Array, windows: Ints) -> Array:
    for dim, count in enumerate(windows, x.ndim - len(windows)):
        x = _average(x, dim, count)
    return x


@computes("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def _adaptive_avg_pool_backward(out: Type, grad: Array, x: Array) -> Array:
    # An axis that is not pooled has windows of one element.
    return pull_back(lambda x: _adaptive_avg_pool(out, x, grad.shape[1:]), x, grad)
