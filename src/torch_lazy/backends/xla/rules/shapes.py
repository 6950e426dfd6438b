"""Ops that move elements without computing: views, copies, joins and splits."""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_lazy.backends.xla import meshes
from torch_lazy.backends.xla.dtypes import cast, is_bool, is_complex
from torch_lazy.backends.xla.rules.axes import along, positions, take
from torch_lazy.backends.xla.rules.table import Ints, Rule, Type, lowers, pull_back, require
from torch_lazy.graph.sharding import Sharding


def _views(*names: str) -> Callable[[Rule], Rule]:
    return lowers(*names, *(f"{name}_copy" for name in names))


@_views("alias", "detach", "view", "squeeze", "unsqueeze", "expand", "lift_fresh")
@lowers(
    "reshape", "_unsafe_view", "_reshape_copy", "clone", "_to_copy", "lift", "_lazy_clone",
    "prims::reshape", "prims::clone", "prims::convert_element_type", "prims::squeeze",
    "prims::split_dim", "prims::collapse", "prims::collapse_view", "prims::view_of",
    "prims::copy_strided", "prims::device_put",
)  # fmt: skip
def _same_elements(out: Type, x: Array, *_: Any) -> Array:
    return x


@lowers("copy")
def _copy(out: Type, target: Array, source: Array, *_: Any) -> Array:
    return source


@lowers("view.dtype", "view_copy.dtype", "prims::view_of_dtype")
def _reinterpret(out: Type, x: Array, dtype: Any) -> Array:
    require(not is_complex(x) and not is_complex(out), "real dtypes")
    x = cast(x, np.uint8) if is_bool(x) else x
    ratio = out.dtype.itemsize // x.dtype.itemsize
    x = x.reshape(-1, ratio) if ratio > 1 else x
    return lax.bitcast_convert_type(x, np.uint8 if is_bool(out) else out.dtype)


@_views("view_as_real")
def _view_as_real(out: Type, x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


@_views("view_as_complex")
def _view_as_complex(out: Type, x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@lowers("prims::broadcast_in_dim")
def _broadcast_in_dim(out: Type, x: Array, shape: Ints, dims: Ints) -> Array:
    return lax.broadcast_in_dim(x, shape, dims)


@_views("permute")
@lowers("prims::transpose")
def _permute(out: Type, x: Array, order: Ints) -> Array:
    return lax.transpose(x, [d % x.ndim for d in order])


@_views("transpose", "t")
def _transpose(out: Type, x: Array, first: int = 0, second: int = -1) -> Array:
    return jnp.swapaxes(x, first, second) if x.ndim else x


@_views("slice")
def _slice(out: Type, x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    return lax.slice_in_dim(x, *slice(start, end, step).indices(x.shape[dim]), axis=dim % x.ndim)


@lowers("narrow_copy")
def _narrow(out: Type, x: Array, dim: int, start: int, length: int) -> Array:
    start %= x.shape[dim]
    return _slice(out, x, dim, start, start + length, 1)


@_views("select")
def _select(out: Type, x: Array, dim: int, index: int) -> Array:
    return _narrow(out, x, dim, index, 1)


@lowers("slice_scatter")
def _slice_scatter(
    out: Type, x: Array, part: Array, dim: int, start: int | None, end: int | None, step: int
) -> Array:
    dim, part = dim % x.ndim, cast(part, x.dtype)
    start = slice(start, end, step).indices(x.shape[dim])[0]
    if step == 1 or part.shape[dim] <= 1:
        return lax.dynamic_update_slice_in_dim(x, part, start, dim)
    # Spreading the part out with padding fuses; a scatter would not.
    after = x.shape[dim] - start - (part.shape[dim] - 1) * step - 1
    padding = [(start, after, step - 1) if d == dim else (0, 0, 0) for d in range(x.ndim)]
    covered = lax.pad(jnp.ones(part.shape, bool), False, padding)
    return lax.select(covered, lax.pad(part, cast(0, x.dtype), padding), x)


@lowers("select_scatter")
def _select_scatter(out: Type, x: Array, part: Array, dim: int, index: int) -> Array:
    return _slice_scatter(out, x, jnp.expand_dims(part, dim), dim, index, None, 1)


@lowers("slice_backward")
def _slice_backward(out: Type, grad: Array, shape: Ints, *where: Any) -> Array:
    return _slice_scatter(out, jnp.zeros(shape, grad.dtype), grad, *where)


@lowers("select_backward")
def _select_backward(out: Type, grad: Array, shape: Ints, dim: int, index: int) -> Array:
    return _select_scatter(out, jnp.zeros(shape, grad.dtype), grad, dim, index)


@_views("diagonal")
def _diagonal(out: Type, x: Array, offset: int, first: int, second: int) -> Array:
    steps = np.arange(out.shape[-1])
    x = jnp.moveaxis(x, (first, second), (-2, -1))
    return x[..., steps + max(-offset, 0), steps + max(offset, 0)]


@lowers("diagonal_scatter")
def _diagonal_scatter(
    out: Type, x: Array, part: Array, offset: int, first: int, second: int
) -> Array:
    steps = np.arange(part.shape[-1])
    x = jnp.moveaxis(x, (first, second), (-2, -1))
    x = x.at[..., steps + max(-offset, 0), steps + max(offset, 0)].set(cast(part, x.dtype))
    return jnp.moveaxis(x, (-2, -1), (first, second))


@lowers("diag_embed")
def _diag_embed(out: Type, x: Array, *where: int) -> Array:
    return _diagonal_scatter(out, jnp.zeros(out.shape, x.dtype), x, *where)


@lowers("diagonal_backward")
def _diagonal_backward(out: Type, grad: Array, shape: Ints, *where: int) -> Array:
    return _diag_embed(out, grad, *where)


@_views("unfold")
def _unfold(out: Type, x: Array, dim: int, size: int, step: int) -> Array:
    x, dim = along(x, dim)
    starts = jnp.arange(0, x.shape[dim] - size + 1, step)
    return jnp.moveaxis(take(x, starts[:, None] + jnp.arange(size), dim), dim + 1, -1)


@lowers("unfold_backward")
def _unfold_backward(out: Type, grad: Array, shape: Ints, *window: int) -> Array:
    if not shape:
        return grad.sum()
    return pull_back(lambda x: _unfold(out, x, *window), out, grad)


@_views("split", "split_with_sizes")
@lowers("unsafe_split", "unsafe_split_with_sizes")
def _split(out: Type, x: Array, sizes: Any, dim: int) -> list[Array]:
    ends = [0, *itertools.accumulate(each.shape[dim] for each in out)]
    return [_slice(out, x, dim, start, end, 1) for start, end in itertools.pairwise(ends)]


@_views("unbind")
def _unbind(out: Type, x: Array, dim: int) -> list[Array]:
    return [_select(out, x, dim, i) for i in range(len(out))]


@lowers("cat", "prims::cat")
def _cat(out: Type, parts: tuple[Array, ...], dim: int) -> Array:
    return lax.concatenate([cast(x, out.dtype) for x in parts if x.size], dim % out.ndim)


@lowers("stack", "_stack")
def _stack(out: Type, parts: tuple[Array, ...], dim: int) -> Array:
    return _cat(out, tuple(jnp.expand_dims(x, dim) for x in parts), dim)


@lowers("repeat")
def _repeat(out: Type, x: Array, repeats: Ints) -> Array:
    return jnp.tile(x, repeats)


@lowers("flip", "prims::rev")
def _flip(out: Type, x: Array, dims: Ints) -> Array:
    return lax.rev(x, [d % x.ndim for d in dims]) if x.ndim else x


@lowers("roll")
def _roll(out: Type, x: Array, shifts: Ints, dims: Ints) -> Array:
    return jnp.roll(x, shifts, dims or None) if x.ndim else x


@lowers("tril")
def _tril(out: Type, x: Array, diagonal: int) -> Array:
    kept = positions(x.shape, -1) - positions(x.shape, -2) <= diagonal
    return lax.select(kept, x, jnp.zeros_like(x))


@lowers("triu")
def _triu(out: Type, x: Array, diagonal: int) -> Array:
    kept = positions(x.shape, -1) - positions(x.shape, -2) >= diagonal
    return lax.select(kept, x, jnp.zeros_like(x))


@lowers("constant_pad_nd")
def _constant_pad(out: Type, x: Array, pad: Ints, value: Any) -> Array:
    pairs = [(pad[i], pad[i + 1], 0) for i in reversed(range(0, len(pad), 2))]
    return lax.pad(x, cast(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs)


@lowers("channel_shuffle", "native_channel_shuffle")
def _channel_shuffle(out: Type, x: Array, groups: int) -> Array:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, -1).swapaxes(1, 2)


@lowers("torch_lazy::shard")
def _shard(out: Type, x: Array, sharding: str) -> Array:
    return lax.with_sharding_constraint(x, meshes.to_jax(Sharding.from_text(sharding)))
