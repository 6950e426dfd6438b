"""Sorting, order statistics and searching. NaN is larger than any number."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_lazy.backends.xla.dtypes import cast, promoted
from torch_lazy.backends.xla.rules.axes import along, positions, take_along
from torch_lazy.backends.xla.rules.pointwise import divide
from torch_lazy.backends.xla.rules.table import Checked, Type, computes, lowers


@computes("sort.default")
def _sort(out: Type, x: Array, dim: int, descending: bool = False) -> list[Array]:
    x, dim = along(x, dim)
    pair = [x, positions(x.shape, dim)]
    # Reversing before and after keeps equal elements in their order.
    flipped = [dim] if descending else []
    pair = [lax.rev(each, flipped) for each in pair]
    return [lax.rev(each, flipped) for each in lax.sort(pair, dim, is_stable=True, num_keys=1)]


@computes("sort.stable")
def _stable_sort(out: Type, x: Array, stable: bool, dim: int, descending: bool) -> list[Array]:
    return _sort(out, x, dim, descending)


@computes("topk")
def _topk(out: Type, x: Array, k: int, dim: int, largest: bool, in_order: bool) -> Any:
    x, dim = along(x, dim)
    if largest and x.dtype == np.float32:
        # XLA's quick selection puts a NaN whose sign bit is set below every number.
        return lax.top_k(jnp.where(jnp.isnan(x), np.nan, x), k, axis=dim)
    return [lax.slice_in_dim(each, 0, k, axis=dim) for each in _sort(out, x, dim, largest)]


@computes("kthvalue")
def _kthvalue(out: Type, x: Array, k: int, dim: int, keepdim: bool) -> list[Array]:
    x, dim = along(x, dim)
    return [lax.index_in_dim(each, k - 1, dim) for each in _sort(out, x, dim)]


@computes("nanmedian.dim")
def _nanmedian(out: Type, x: Array, dim: int, keepdim: bool = False) -> list[Array]:
    x, dim = along(x, dim)
    middle = jnp.maximum((~jnp.isnan(x)).sum(dim, keepdims=True) - 1, 0) // 2
    return [take_along(each, middle, dim) for each in _sort(out, x, dim)]


@computes("median.dim")
def _median(out: Type, x: Array, dim: int, keepdim: bool = False) -> list[Array]:
    x, dim = along(x, dim)
    missing = jnp.isnan(x)
    first_missing = missing.argmax(dim, keepdims=True)
    index = jnp.where(missing.any(dim, keepdims=True), first_missing, _nanmedian(out, x, dim)[1])
    return [take_along(x, index, dim), index]


@computes("median.default")
def _median_of_all(out: Type, x: Array) -> Any:
    return _median(out, x.ravel(), 0)[0] if x.size else np.nan


@computes("nanmedian.default")
def _nanmedian_of_all(out: Type, x: Array) -> Any:
    return _nanmedian(out, x.ravel(), 0)[0] if x.size else np.nan


@computes("mode")
def _mode(out: Type, x: Array, dim: int, keepdim: bool) -> list[Array]:
    x, dim = along(x, dim)
    values, indices = _sort(out, x, dim)
    place = positions(x.shape, dim)
    run_start = lax.cummax(jnp.where(values != jnp.roll(values, 1, dim), place, 0), dim)
    longest_end = (place - run_start).argmax(dim, keepdims=True)
    return [take_along(each, longest_end, dim) for each in (values, indices)]


@lowers("searchsorted")
def _searchsorted(
    out: Type, sequence: Array, x: Any, int32: bool, right: bool, side: Any, sorter: Array | None
) -> Any:
    if not sequence.size:
        return 0
    sequence, x = promoted(sequence if sorter is None else take_along(sequence, sorter, -1), x)
    side = side or ("right" if right else "left")
    rows = math.prod(sequence.shape[:-1])
    search = jax.vmap(lambda row, wanted: jnp.searchsorted(row, wanted, side))
    return search(sequence.reshape(rows, -1), x.reshape(rows, -1))


@lowers("bucketize")
def _bucketize(out: Type, x: Any, boundaries: Array, int32: bool, right: bool) -> Any:
    return _searchsorted(out, boundaries, x, int32, right, None, None)


@computes("histc")
def _histc(out: Type, x: Array, bins: int, start: float, end: float) -> Checked:
    low, high = cast(start, x.dtype), cast(end, x.dtype)
    if start == end and x.size:
        low, high = x.min(), x.max()
    low, high = low - (low == high), high + (low == high)
    place = cast(divide((x - low) * bins, high - low), np.int64)
    inside = cast((x >= low) & (x <= high), np.int64)
    counts = jnp.zeros(bins, np.int64).at[jnp.clip(place, 0, bins - 1)].add(inside)
    return Checked(counts, jnp.isfinite(low) & jnp.isfinite(high) & (low < high))


@lowers("nonzero_static")
def _nonzero_static(out: Type, x: Array, size: int, fill: int) -> Any:
    return jnp.argwhere(cast(x, np.bool_), size=size, fill_value=fill) if x.size else fill
