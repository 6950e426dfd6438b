"""`EmbeddingBag` and its gradient."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_lazy.backends.xla.dtypes import cast
from torch_lazy.backends.xla.rules.table import Checked, Type, computes, require

_SUM, _MEAN, _MAX = range(3)


def _bag_of(indices: Array, offsets: Array) -> Array:
    starts = jnp.zeros(len(indices), np.int64).at[offsets[1:]].add(1, mode="drop")
    return jnp.cumsum(starts)


@computes("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(out: Type, table: Array, indices: Array, offsets: Array, *rest: Any) -> Checked:
    _, mode, _, weights, _, padding = rest
    require(indices.ndim == 1 and indices.size and out[0].size, "flat indices, and some")
    bag, kept, rows = _bag_of(indices, offsets), indices != padding, table[indices]
    into = jnp.where(kept, bag, len(offsets))  # What lies beyond the last bag is dropped.
    sizes = jnp.zeros(len(offsets), np.int64).at[into].add(1, mode="drop")
    counts, chosen = sizes[: out[0].shape[0], None], jnp.zeros((), np.int64)
    if mode == _MAX:
        # Eager starts from a bag's first row and takes each larger one, so a later NaN is ignored.
        order = jnp.arange(len(rows))
        start = jnp.full(len(offsets), len(rows)).at[into].min(order, mode="drop")
        rows = jnp.where(jnp.isnan(rows) & (order != start[bag])[:, None], -np.inf, rows)
        result = jnp.full(out[0].shape, -np.inf, rows.dtype).at[into].max(rows, mode="drop")
        places = jnp.where((rows == result[bag]) | jnp.isnan(rows), order[:, None], len(rows))
        first = jnp.full(out[0].shape, len(rows)).at[into].min(places, mode="drop")
        result, chosen = jnp.where(counts, result, 0), jnp.where(counts, indices[first], 0)
    else:
        rows = rows if weights is None else rows * weights[:, None]
        result = jnp.zeros(out[0].shape, rows.dtype).at[into].add(rows, mode="drop")
        result = result / cast(jnp.maximum(counts, 1), rows.dtype) if mode == _MEAN else result
    valid = ((indices >= 0) & (indices < len(table))).all() & (offsets[0] == 0)
    valid &= (jnp.diff(offsets, append=len(indices)) >= 0).all()
    return Checked((result, bag, sizes[: out[2].size], chosen), valid)


@computes("_embedding_bag_backward")
def _embedding_bag_backward(
    out: Type, grad: Array, indices: Array, offsets: Array, *rest: Any
) -> Array:
    _, sizes, chosen, _, by_frequency, mode, _, weights, padding = rest
    require(not by_frequency, "gradients that are not scaled by frequency")
    table, sizes = jnp.zeros(out.shape, grad.dtype), sizes[: len(grad), None]
    if mode == _MAX:
        return table.at[chosen, jnp.arange(grad.shape[1])].add(jnp.where(sizes, grad, 0))
    grad = grad / cast(jnp.maximum(sizes, 1), grad.dtype) if mode == _MEAN else grad
    rows = grad.at[_bag_of(indices, offsets)].get(mode="fill", fill_value=0)
    rows = rows if weights is None else rows * weights[:, None]
    return table.at[indices].add(jnp.where(indices[:, None] == padding, 0, rows))
