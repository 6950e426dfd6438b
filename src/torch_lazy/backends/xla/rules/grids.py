"""`grid_sample` in two and three dimensions."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_lazy.backends.xla.dtypes import cast
from torch_lazy.backends.xla.rules.axes import take_along
from torch_lazy.backends.xla.rules.resampling import cubic_kernel
from torch_lazy.backends.xla.rules.table import Type, computes

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _padded(place: Array, size: int, padding: int, corners: bool) -> Array:
    """The coordinate in the image that stands for one outside it."""
    if padding == _REFLECTION and size > 1:
        low, span = (0, size - 1) if corners else (-0.5, size)
        folded = jnp.abs(place - low) % (2 * span)
        place = jnp.where(folded < span, folded, 2 * span - folded) + low
    if padding == _ZEROS:
        return place
    return jnp.where(place > 0, jnp.where(place < size - 1, place, size - 1), 0)


def _taps(grid: Array, size: int, mode: int, padding: int, corners: bool) -> list[tuple[Any, Any]]:
    """Along one axis, the positions that each point is mixed from, with their weights."""
    place = (grid + 1) * ((size - 1) / 2) if corners else (grid + 1) * (size / 2) - 0.5
    if mode == _CUBIC:
        around = [jnp.floor(place) + k for k in range(-1, 3)]
        return [
            (_padded(each, size, padding, corners), cubic_kernel(each - place, -0.75, jnp))
            for each in around
        ]
    place = _padded(place, size, padding, corners)
    if mode == _NEAREST:
        return [(jnp.rint(place), 1)]
    left = jnp.floor(place)
    return [(left, 1 - (place - left)), (left + 1, place - left)]


@computes("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(out: Type, x: Array, grid: Array, *options: Any) -> Array:
    sizes, pixels = x.shape[2:], x.reshape(*x.shape[:2], -1)
    grid = grid.reshape(len(grid), 1, -1, len(sizes))
    axes = [_taps(grid[..., -1 - d], size, *options) for d, size in enumerate(sizes)]
    total: Any = 0
    for corner in itertools.product(*axes):
        index: Any = 0
        inside: Any = True
        for (place, _), size in zip(corner, sizes, strict=True):
            index = index * size + jnp.clip(cast(place, np.int64), 0, size - 1)
            inside &= (place >= 0) & (place < size)
        weight = math.prod(each for _, each in corner)
        total += jnp.where(inside, take_along(pixels, index, 2), 0) * weight
    return total


@computes("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(out: Type, grad: Array, x: Array, grid: Array, *options: Any) -> Any:
    y, pull = jax.vjp(lambda x, grid: _grid_sample(grad, x, grid, *options[:3]), x, grid)
    return pull(grad.reshape(y.shape))
