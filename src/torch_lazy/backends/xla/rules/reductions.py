"""Reductions and cumulative ops."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_lazy.backends.xla.dtypes import cast, is_bool, is_complex, is_float, operand
from torch_lazy.backends.xla.rules.axes import along, positions, reduced
from torch_lazy.backends.xla.rules.pointwise import divide
from torch_lazy.backends.xla.rules.table import Rule, Type, computes, lowers, require


@lowers("sum.dim_IntList", "prims::sum")
def _sum(out: Type, x: Array, dims: Any, *_: Any) -> Array:
    return operand(x, out.dtype).sum(reduced(x, dims))


@lowers("nansum")
def _nansum(out: Type, x: Array, dims: Any, *_: Any) -> Array:
    return _sum(out, jnp.where(jnp.isnan(x), 0, x), dims)


@lowers("prod.dim_int", "prims::prod")
def _prod(out: Type, x: Array, dims: Any, *_: Any) -> Array:
    return operand(x, out.dtype).prod(reduced(x, dims))


def _count(x: Array, dims: Any) -> int:
    return math.prod(x.shape[d] for d in reduced(x, dims))


@lowers("mean.dim")
def _mean(out: Type, x: Array, dims: Any, *_: Any) -> Array:
    return divide(_sum(out, x, dims), _count(x, dims))


def extremum(pick: Rule, x: Array, axes: tuple[int, ...]) -> Array:
    """`jnp.max` or `jnp.min`, with the NaN that XLA's library for large arrays passes over."""
    found = pick(x, axes)
    return jnp.where(jnp.isnan(x).any(axes), np.nan, found) if is_float(x) else found


@computes("amax", "prims::amax")
def _amax(out: Type, x: Array, dims: Any, *_: Any) -> Array:
    return extremum(jnp.max, x, reduced(x, dims))


@computes("amin", "prims::amin")
def _amin(out: Type, x: Array, dims: Any, *_: Any) -> Array:
    return extremum(jnp.min, x, reduced(x, dims))


@computes("aminmax", "_aminmax")
def _aminmax(out: Type, x: Array, dim: int | None = None, *_: Any) -> tuple[Array, Array]:
    return _amin(out, x, dim), _amax(out, x, dim)


def _of_everything(rule: Rule) -> Rule:
    return lambda out, x, *_: rule(out, x, None)


for _name, _rule in {"sum": _sum, "prod": _prod, "mean": _mean, "max": _amax, "min": _amin}.items():
    lowers(f"{_name}.default")(_of_everything(_rule))


@lowers("any", "_is_any_true")
def _any(out: Type, x: Array, dims: Any = None, *_: Any) -> Array:
    return cast(x, np.bool_).any(() if dims == () else reduced(x, dims))


@lowers("all", "_is_all_true")
def _all(out: Type, x: Array, dims: Any = None, *_: Any) -> Array:
    return cast(x, np.bool_).all(() if dims == () else reduced(x, dims))


@lowers("count_nonzero")
def _count_nonzero(out: Type, x: Array, dims: Any) -> Array:
    return _sum(out, cast(x, np.bool_), dims)


@computes("argmax")
def _argmax(out: Type, x: Array, dim: int | None, *_: Any) -> Array:
    return jnp.argmax(x, dim if x.ndim else None)


@computes("argmin")
def _argmin(out: Type, x: Array, dim: int | None, *_: Any) -> Array:
    return jnp.argmin(x, dim if x.ndim else None)


@computes("max.dim")
def _max(out: Type, x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return _amax(out, x, dim), _argmax(out, x, dim)


@computes("min.dim")
def _min(out: Type, x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return _amin(out, x, dim), _argmin(out, x, dim)


def _squared(x: Array) -> Array:
    return x.real**2 + x.imag**2 if is_complex(x) else x * x


@computes("var_mean.correction")
def _var_mean(out: Type, x: Array, dims: Any, correction: Any, *_: Any) -> tuple[Array, Array]:
    axes, count = reduced(x, dims), _count(x, dims)
    freedom = max(count - (1 if correction is None else correction), 0)
    # From the first element, so that equal values have a variance of exactly 0.
    gaps = x - x[tuple(slice(1 if d in axes else None) for d in range(x.ndim))]
    gaps -= gaps.sum(axes, keepdims=True) / count
    return _squared(gaps).sum(axes) / freedom, x.sum(axes) / count


@computes("std_mean.correction")
def _std_mean(out: Type, *arguments: Any) -> tuple[Array, Array]:
    variance, mean = _var_mean(out, *arguments)
    return lax.sqrt(variance), mean


@computes("var.correction", "prims::var")
def _var(out: Type, *arguments: Any) -> Array:
    return _var_mean(out, *arguments)[0]


@computes("std.correction")
def _std(out: Type, *arguments: Any) -> Array:
    return _std_mean(out, *arguments)[0]


def norm(x: Array, order: float, axes: tuple[int, ...]) -> Array:
    if order == 2:
        return lax.sqrt(_squared(x).sum(axes))
    size = jnp.abs(x)
    if order == 0:
        return cast(size != 0, size.dtype).sum(axes)
    if math.isinf(order):
        return extremum(functools.partial(jnp.max, initial=0) if order > 0 else jnp.min, size, axes)
    return size.sum(axes) if order == 1 else (size**order).sum(axes) ** (1 / order)


def _at_least(x: Array, out: Type) -> Array:
    return cast(x, jnp.promote_types(x.dtype, out.dtype))


@computes("linalg_vector_norm")
def _vector_norm(out: Type, x: Array, order: float, dims: Any, *_: Any) -> Array:
    require(not is_complex(x), "real numbers")
    return norm(_at_least(x, out), order, reduced(x, dims))


@computes("linalg__powsum")
def _powsum(out: Type, x: Array, order: float, dims: Any, *_: Any) -> Array:
    require(not is_complex(x), "real numbers")
    return (jnp.abs(_at_least(x, out)) ** order).sum(reduced(x, dims))


@lowers("logsumexp")
def _logsumexp(out: Type, x: Array, dims: Any, keepdim: bool) -> Array:
    require(not is_complex(x), "real numbers")
    x, axes = operand(x, out.dtype), reduced(x, dims)
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    peak = jnp.where(jnp.isinf(peak), 0, peak)
    return lax.log(lax.exp(x - peak).sum(axes, keepdims=True)) + peak


@lowers("trace")
def _trace(out: Type, x: Array) -> Array:
    return _sum(out, jnp.diagonal(x), None)


@lowers("cumsum")
def _cumsum(out: Type, x: Array, dim: int, dtype: Any) -> Array:
    return jnp.cumsum(*along(operand(x, out.dtype), dim))


@lowers("cumprod")
def _cumprod(out: Type, x: Array, dim: int, dtype: Any) -> Array:
    return jnp.cumprod(*along(operand(x, out.dtype), dim))


@computes("logcumsumexp", "_logcumsumexp")
def _logcumsumexp(out: Type, x: Array, dim: int) -> Array:
    require(not is_complex(x), "a real dtype")
    return lax.cumlogsumexp(*along(cast(x, np.float64), dim))  # As eager accumulates.


def _running(best: Rule) -> Rule:
    def rule(out: Type, x: Array, dim: int) -> tuple[Array, Array]:
        x, dim = along(cast(x, np.uint8) if is_bool(x) else x, dim)
        values = best(x, dim)
        is_record = (x == values) | jnp.isnan(x)
        return values, lax.cummax(jnp.where(is_record, positions(x.shape, dim), 0), dim)

    return rule


computes("cummax")(_running(lax.cummax))
computes("cummin")(_running(lax.cummin))
