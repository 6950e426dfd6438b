"""Gathers and scatters. The core has checked the indices, and raises if one is out of range."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_lazy.backends.xla.dtypes import cast, extreme, is_bool, is_exact, operand, wide
from torch_lazy.backends.xla.rules.axes import along, positions, take, take_along
from torch_lazy.backends.xla.rules.table import Checked, Type, computes, lowers, require

Indices = tuple[Array | None, ...]

_REDUCERS = {
    "sum": "add", "add": "add", "mean": "add", "prod": "multiply", "multiply": "multiply",
    "amax": "max", "amin": "min",
}  # fmt: skip


def _store(x: Array, where: Any, source: Any, reduce: str | None = None) -> Array:
    if reduce is None:
        return x.at[where].set(cast(source, x.dtype), mode="promise_in_bounds")
    dtype = np.dtype(np.int32) if is_bool(x) else wide(x.dtype)
    combine = getattr(cast(x, dtype).at[where], _REDUCERS[reduce])
    return combine(cast(cast(source, x.dtype), dtype), mode="promise_in_bounds")


def _reduce_into(x: Array, where: Any, source: Array, reduce: str, include_self: bool) -> Array:
    if not include_self:
        neutral = {"prod": 1, "sum": 0, "mean": 0}.get(reduce)
        neutral = extreme(x.dtype, largest=reduce == "amin") if neutral is None else neutral
        x = _store(x, where, neutral)
    total = _store(x, where, source, reduce)
    if reduce != "mean":
        return total
    count = _store(jnp.full(x.shape, int(include_self)), where, 1, "sum")
    count = cast(jnp.maximum(count, 1), total.dtype)
    return total // count if is_exact(total) else total / count


@lowers("index_select")
def _index_select(out: Type, x: Array, dim: int, index: Array) -> Array:
    x, dim = along(x, dim)
    return take(x, index.ravel(), dim)


@lowers("embedding")
def _embedding(out: Type, weight: Array, indices: Array, *_: Any) -> Array:
    return take(weight, indices, 0)


@computes("embedding_dense_backward")
def _embedding_backward(
    out: Type, grad: Array, indices: Array, rows: int, padding: int, by_frequency: bool
) -> Array:
    indices, grad = indices.ravel(), grad.reshape(indices.size, out.shape[1])
    if by_frequency:
        grad /= _store(jnp.zeros(rows, grad.dtype), indices, 1, "sum")[indices, None]
    if padding >= 0:
        grad = jnp.where(indices[:, None] == padding, 0, grad)
    return _store(jnp.zeros(out.shape, grad.dtype), indices, grad, "sum")


@lowers("take")
def _take(out: Type, x: Array, index: Array) -> Array:
    return take(x.ravel(), index, 0)


@lowers("put")
def _put(out: Type, x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    return _store(x.ravel(), index.ravel(), source.ravel(), "sum" if accumulate else None)


@lowers("gather")
def _gather(out: Type, x: Array, dim: int, index: Array, sparse_grad: bool) -> Array:
    (x, dim), index = along(x, dim), jnp.atleast_1d(index)
    ends = [x.shape[d] if d == dim else size for d, size in enumerate(index.shape)]
    return take_along(lax.slice(x, [0] * x.ndim, ends), index, dim)


def _scattered(x: Array, dim: int, index: Array, source: Any) -> tuple[Array, Any, Any]:
    """The target, the places in it, and the part of the source that goes there."""
    (x, dim), index = along(x, dim), jnp.atleast_1d(index)
    if isinstance(source, Array):
        source = lax.slice(jnp.atleast_1d(source), [0] * x.ndim, index.shape)
    where = tuple(index if d == dim else positions(index.shape, d) for d in range(x.ndim))
    return x, where, source


@lowers("scatter")
def _scatter(out: Type, x: Array, dim: int, index: Array, source: Any, reduce: Any = None) -> Array:
    return _store(*_scattered(x, dim, index, source), reduce) if index.size else x


@lowers("scatter_add")
def _scatter_add(out: Type, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter(out, x, dim, index, source, "sum")


@lowers("scatter_reduce")
def _scatter_reduce(out: Type, x: Array, dim: int, index: Array, source: Array, *how: Any) -> Array:
    return _reduce_into(*_scattered(x, dim, index, source), *how) if index.size else x


def _slices(x: Array, dim: int, index: Array) -> tuple[Array, Any]:
    x, dim = along(x, dim)
    return x, (slice(None),) * dim + (index.ravel(),)


@lowers("index_copy", "index_fill")
def _index_copy(out: Type, x: Array, dim: int, index: Array, source: Any) -> Array:
    return _store(*_slices(x, dim, index), source)


@computes("index_add")
def _index_add(out: Type, x: Array, dim: int, index: Array, source: Array, alpha: Any) -> Array:
    return _store(*_slices(x, dim, index), source * operand(alpha, source.dtype), "sum")


@lowers("index_reduce")
def _index_reduce(out: Type, x: Array, dim: int, index: Array, source: Array, *how: Any) -> Array:
    return _reduce_into(*_slices(x, dim, index), source, *how)


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (np.bool_, np.uint8)


def _subscript(indices: Indices) -> tuple[Any, ...]:
    require(not any(map(_is_mask, indices)), "integer indices, or a mask alone")
    return tuple(slice(None) if index is None else index for index in indices)


@lowers("index.Tensor", "_unsafe_index")
def _index(out: Type, x: Array, indices: Indices) -> Array:
    return x.at[_subscript(indices)].get(mode="promise_in_bounds")


@lowers("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(out: Type, x: Array, indices: Indices, values: Array, add: bool, *_: Any) -> Any:
    (dim, first), *others = [(d, index) for d, index in enumerate(indices) if index is not None]
    if _is_mask(first) and not others:
        return _put_where(x, dim, cast(first, np.bool_), cast(values, x.dtype), add)
    return _store(x, _subscript(indices), values, "sum" if add else None)


def _put_where(x: Array, dim: int, mask: Array, values: Array, add: bool) -> Any:
    """`x[..., mask] = values`, with the mask's dimensions flattened into one."""
    after = x.shape[dim + mask.ndim :]
    x = x.reshape(*x.shape[:dim], mask.size, *after)
    values = values.reshape(((1,) * x.ndim + values.shape)[-x.ndim :])
    count, holds = values.shape[dim], jnp.array(True)
    if count != 1:
        holds = mask.sum() == count
        values = take(values, jnp.maximum(jnp.cumsum(mask) - 1, 0), dim) if count else x
    result = jnp.where(mask.reshape(-1, *[1] * len(after)), x + values if add else values, x)
    return Checked(result, holds) if count != 1 else result


@lowers("masked_scatter")
def _masked_scatter(out: Type, x: Array, mask: Array, source: Array) -> Array:
    if not source.size:
        return x
    mask = jnp.broadcast_to(mask, out.shape)
    taken = take(source.ravel(), jnp.maximum(jnp.cumsum(mask) - 1, 0), 0)
    return jnp.where(mask, taken.reshape(out.shape), x)


@lowers("masked_scatter_backward")
def _masked_scatter_backward(out: Type, grad: Array, mask: Array, shape: Any) -> Array:
    mask, size = jnp.broadcast_to(mask, grad.shape).ravel(), math.prod(shape)
    places = jnp.where(mask, jnp.cumsum(mask) - 1, size)
    return jnp.zeros(size, grad.dtype).at[places].set(grad.ravel(), mode="drop")
