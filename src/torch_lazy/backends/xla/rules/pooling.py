"""Pooling over the last two or three dimensions."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_lazy.backends.xla.dtypes import cast, extreme
from torch_lazy.backends.xla.rules.axes import (
    channels_first,
    channels_last,
    laid_along,
    per_axis,
    take,
    take_along,
)
from torch_lazy.backends.xla.rules.reductions import extremum
from torch_lazy.backends.xla.rules.table import Ints, Rule, Type, computes, pull_back

_MOST_UNROLLED = 32
"""A window of more elements is gathered, since a slice for each would take long to compile."""


class _Axis(NamedTuple):
    """How the windows lie along one dimension."""

    size: int
    windows: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def taps(self) -> Any:
        """The positions that each window covers, including those in the padding."""
        starts = np.arange(self.windows)[:, None] * self.stride - self.padding
        return starts + np.arange(self.kernel) * self.dilation

    @property
    def inside(self) -> Any:
        return (self.taps >= 0) & (self.taps < self.size)

    @property
    def first(self) -> Any:
        """Each window's first position that is not padding."""
        return self.taps[np.arange(self.windows), self.inside.argmax(1)]

    @property
    def edges(self) -> tuple[int, int]:
        """The padding that makes the windows fit exactly. It is negative where they stop short."""
        return self.padding, int(self.taps.max()) + 1 - self.size


def _axes(rank: int, x: Type, y: Type, kernel: Ints, stride: Ints, *rest: Ints) -> list[_Axis]:
    options = (per_axis(each, rank) for each in (kernel, stride or kernel, *rest))
    return [_Axis(*each) for each in zip(x.shape[-rank:], y.shape[-rank:], *options, strict=True)]


def _flat(coordinates: Sequence[Any], sizes: Ints) -> Any:
    """Positions in the flattened image, for each combination of per-axis coordinates."""
    steps = [math.prod(sizes[d + 1 :]) for d in range(len(sizes))]
    grids = (laid_along(jnp.asarray(c, np.int32), d, len(sizes)) for d, c in enumerate(coordinates))
    return sum(grid * step for grid, step in zip(grids, steps, strict=True))


def _max_pool(rank: int, out: Type, x: Array, *options: Any) -> tuple[Array, Array]:
    axes, sizes = _axes(rank, x, out[0], *options[:4]), x.shape[-rank:]
    if math.prod(a.kernel for a in axes) > _MOST_UNROLLED:
        return _max_of(x, [np.where(a.inside, a.taps, a.first[:, None]) for a in axes])
    x, lowest = channels_last(x, rank), cast(extreme(x.dtype, largest=False), x.dtype)
    batch = [(0, 0, 0)] * (x.ndim - rank - 1)
    x = lax.pad(x, lowest, [*batch, *((*a.edges, 0) for a in axes), (0, 0, 0)])
    best, index = lowest, _flat([a.first for a in axes], sizes)[..., None]
    for tap in itertools.product(*(range(a.kernel) for a in axes)):
        values = x
        for d, (k, a) in enumerate(zip(tap, axes, strict=True), len(batch)):
            start = k * a.dilation
            values = lax.slice_in_dim(
                values, start, start + (a.windows - 1) * a.stride + 1, a.stride, d
            )
        here = _flat([a.taps[:, k] for k, a in zip(tap, axes, strict=True)], sizes)[..., None]
        index = jnp.where((values > best) | jnp.isnan(values), here, index)
        best = jnp.maximum(best, values)
    return channels_first(best, rank), channels_first(cast(index, np.int64), rank)


def _max_of(x: Array, taps: Sequence[Any]) -> tuple[Array, Array]:
    """The maxima of any windows. For each axis, `taps` gives each window's positions."""
    rank = len(taps)
    places = _flat([each.ravel() for each in taps], x.shape[-rank:])
    places = places.reshape([size for each in taps for size in each.shape])
    places = places.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    places = places.reshape(math.prod(places.shape[:rank]), -1)
    values = take(x.reshape(-1, math.prod(x.shape[-rank:])), places, 1)
    return _largest(values, places[None])


def _largest(values: Array, places: Any) -> tuple[Array, Array]:
    """Each row's maximum and its place. Eager takes the first of equals, but the last NaN."""
    first = take_along(places, values.argmax(-1, keepdims=True), -1)[..., 0]
    last_nan = jnp.where(jnp.isnan(values), places, -1).max(-1)
    return extremum(jnp.max, values, (-1,)), jnp.where(last_nan < 0, first, last_nan)


def adaptive_taps(size: int, windows: int) -> tuple[Any, Any]:
    """The positions in each adaptive window, with the last repeated to fill; and their lengths."""
    steps = np.arange(windows)[:, None]
    starts, ends = steps * size // windows, -(-(steps + 1) * size // windows)
    return np.minimum(starts + np.arange((ends - starts).max()), ends - 1), ends - starts


@computes("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(out: Type, x: Array, windows: Ints) -> tuple[Array, Array]:
    sizes = x.shape[-len(windows) :]
    return _max_of(x, [adaptive_taps(*each)[0] for each in zip(sizes, windows, strict=True)])


@computes("fractional_max_pool2d", "fractional_max_pool3d")
def _fractional_max_pool(out: Type, x: Array, kernel: Ints, windows: Ints, draws: Array) -> Any:
    rank = len(kernel)
    planes = x.reshape(-1, math.prod(x.shape[-rank:]))
    draws = draws[: len(planes) // draws.shape[1]].reshape(len(planes), rank)
    draws = draws[:, ::-1] if rank == 2 else draws  # Eager draws the width first, in 2-d only.
    places: Any = 0
    for d, (size, k, count) in enumerate(zip(x.shape[-rank:], kernel, windows, strict=True)):
        step = cast(size - k, x.dtype) / cast(max(count - 1, 1), x.dtype)
        reached = cast((jnp.arange(count, dtype=x.dtype) + draws[:, d, None]) * step, np.int32)
        starts = (reached - reached[:, :1]).at[:, -1].set(size - k)
        shape = [len(planes)] + [1] * 2 * rank
        shape[1 + d], shape[1 + rank + d] = count, k
        places = places * size + (starts[..., None] + jnp.arange(k)).reshape(shape)
    places = places.reshape(len(planes), -1, math.prod(kernel))
    values = take_along(planes[:, None], places, -1)
    return _largest(values, places)


def _sent_to(rank: int, out: Type, values: Array, indices: Array, add: bool = True) -> Array:
    """Images of zeros, with each value at its index."""
    rows = math.prod(out.shape[:-rank])
    images = jnp.zeros((rows, math.prod(out.shape[-rank:])), values.dtype)
    places = images.at[jnp.arange(rows)[:, None], indices.reshape(rows, -1)]
    return (places.add if add else places.set)(values.reshape(rows, -1), mode="promise_in_bounds")


def _max_pool_backward(rank: int, out: Type, grad: Array, x: Array, *options: Any) -> Array:
    axes, indices = _axes(rank, x, grad, *options[:4]), options[-1]
    if any(a.stride != a.kernel or a.padding or a.dilation > 1 for a in axes):
        return _sent_to(rank, out, grad, indices)
    # The windows tile the image, so each element asks its own window, which needs no scatter.
    grad, indices = channels_last(grad, rank), cast(channels_last(indices, rank), np.int32)
    batch, channels = grad.shape[: -rank - 1], grad.shape[-1]
    spaced = (*batch, *(size for a in axes for size in (a.windows, 1)), channels)
    here = _flat([a.taps.ravel() for a in axes], x.shape[-rank:])
    here = here.reshape(*(size for a in axes for size in a.taps.shape), 1)
    tiles = jnp.where(indices.reshape(spaced) == here, grad.reshape(spaced), 0)
    tiles = tiles.reshape(*batch, *(a.taps.size for a in axes), channels)
    rest = [(0, 0, 0)] * len(batch) + [(0, -a.edges[1], 0) for a in axes] + [(0, 0, 0)]
    return channels_first(lax.pad(tiles, cast(0, tiles.dtype), rest), rank)


def _uneven_max_pool_backward(rank: int, out: Type, grad: Array, *rest: Any) -> Array:
    return _sent_to(rank, out, grad, rest[-1])


def _max_unpool(rank: int, out: Type, x: Array, indices: Array, *_: Any) -> Array:
    return _sent_to(rank, out, x, indices, add=False)


def _avg_pool(rank: int, out: Type, x: Array, *options: Any) -> Array:
    kernel, stride, padding, _, count_padding, divisor = options
    axes = _axes(rank, x, out, kernel, stride, padding, (1,))
    x, batch = channels_last(x, rank), x.ndim - rank - 1
    x = lax.pad(
        x, cast(0, x.dtype), [(0, 0, 0)] * batch + [(*a.edges, 0) for a in axes] + [(0, 0, 0)]
    )
    window = (*[1] * batch, *(a.kernel for a in axes), 1)
    steps = (*[1] * batch, *(a.stride for a in axes), 1)
    total = lax.reduce_window(x, np.zeros((), x.dtype), lax.add, window, steps, "VALID")
    counted = [a.taps < a.size + a.padding if count_padding else a.inside for a in axes]
    counts = math.prod(laid_along(each.sum(1), d, rank + 1) for d, each in enumerate(counted))
    counts = jnp.broadcast_to(cast(divisor or np.maximum(counts, 1), x.dtype), total.shape)
    return channels_first(lax.div(total, counts), rank)


def _avg_pool_backward(rank: int, out: Type, grad: Array, x: Array, *options: Any) -> Array:
    return pull_back(lambda x: _avg_pool(rank, grad, x, *options), x, grad)


for _rank in (2, 3):
    _rules: dict[str, Rule] = {
        f"max_pool{_rank}d_with_indices": _max_pool,
        f"max_pool{_rank}d_with_indices_backward": _max_pool_backward,
        f"adaptive_max_pool{_rank}d_backward": _uneven_max_pool_backward,
        f"fractional_max_pool{_rank}d_backward": _uneven_max_pool_backward,
        f"max_unpool{_rank}d": _max_unpool,
        f"avg_pool{_rank}d": _avg_pool,
        f"avg_pool{_rank}d_backward": _avg_pool_backward,
    }
    for _name, _rule in _rules.items():
        computes(_name)(functools.partial(_rule, _rank))
