"""PyTorch's conventions for dimensions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def along(x: Array, dim: int) -> tuple[Array, int]:
    """The array with at least one dimension, and `dim` counted from the front."""
    x = x if x.ndim else x.reshape(1)
    return x, dim % x.ndim


def reduced(x: Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that a reduction covers: all of them if none is named."""
    dims = (dims,) if isinstance(dims, int) else dims
    return tuple(d % x.ndim for d in dims) if dims and x.ndim else tuple(range(x.ndim))


def positions(shape: Sequence[int], dim: int) -> Array:
    """Each element's index along `dim`."""
    return lax.broadcasted_iota(np.int64, tuple(shape), dim % len(shape))


def laid_along(vector: Any, dim: int, rank: int) -> Any:
    """A vector shaped to broadcast along one dimension."""
    return vector.reshape([-1 if d == dim % rank else 1 for d in range(rank)])


def per_axis(values: Sequence[int], count: int) -> tuple[int, ...]:
    """A kernel size, stride or padding, of which one value stands for all axes."""
    return tuple(values) * count if len(values) == 1 else tuple(values)


def channels_last(x: Array, spatial: int) -> Array:
    """The layout that XLA's convolutions want. It cancels against a `channels_first` before it."""
    return jnp.moveaxis(x, -spatial - 1, -1)


def channels_first(x: Array, spatial: int) -> Array:
    return jnp.moveaxis(x, -1, -spatial - 1)


def take(x: Array, index: Any, dim: int) -> Array:
    """`x` at indices that are known to be in range."""
    return x.at[(slice(None),) * (dim % x.ndim) + (index,)].get(mode="promise_in_bounds")


def take_along(x: Array, index: Array, dim: int) -> Array:
    return jnp.take_along_axis(x, index, dim, mode="promise_in_bounds")
