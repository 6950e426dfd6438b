"""Special functions."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from torch_lazy.backends.xla.dtypes import cast, is_float, operand
from torch_lazy.backends.xla.rules.table import Rule, Type, lowers, pointwise, require


def _require_narrow(out: Type) -> None:
    require(is_float(out) and out.dtype.itemsize < 8, "a real result of 32 bits or fewer")


def _in_float64(*names: str) -> Callable[[Rule], Rule]:
    """Enter a rule whose error is many last places. Only a narrower result rounds that away."""

    def register(rule: Rule) -> Rule:
        @lowers(*names)
        def widened(out: Type, *args: Any) -> Array:
            _require_narrow(out)
            return rule(*(cast(operand(x, out.dtype), np.float64) for x in args))

        return rule

    return register


def _with_one_zero(function: Rule) -> Rule:
    """Eager's odd Bessel functions make +0 of -0."""
    return lambda x: jnp.where(x == 0, 0, function(x))


pointwise("erf", "prims::erf")(lax.erf)
_in_float64("atanh", "prims::atanh")(lax.atanh)
_in_float64("cosh", "prims::cosh")(lax.cosh)
_in_float64("sinh", "prims::sinh")(lax.sinh)
_in_float64("exp2", "prims::exp2")(lax.exp2)
_in_float64("erfc", "prims::erfc")(lax.erfc)
_in_float64("erfinv", "prims::erf_inv")(lax.erf_inv)
_in_float64("igamma", "prims::igamma")(special.gammainc)
_in_float64("special_i0e", "prims::bessel_i0e")(lax.bessel_i0e)
_in_float64("special_i1e", "prims::bessel_i1e")(_with_one_zero(lax.bessel_i1e))
_in_float64("special_ndtri", "prims::ndtri")(special.ndtri)


@_in_float64("lgamma", "prims::lgamma")
def _lgamma(x: Array) -> Array:
    return jnp.where((x == 1) | (x == 2), 0, lax.lgamma(x))


@_in_float64("special_zeta", "prims::zeta")
def _zeta(s: Any, q: Array) -> Array:
    """XLA's series is wrong for a negative `q`, so the terms below zero are summed apart."""
    s, q = jnp.broadcast_arrays(cast(s, np.float64), cast(q, np.float64))
    part = q - jnp.floor(q)
    starts = jnp.stack([jnp.where(q < 0, part, q), 1 - part, 1 - q])
    positive, mirrored, beyond = lax.zeta(jnp.broadcast_to(s, starts.shape), starts)
    value = positive + jnp.where(q < 0, lax.pow(-jnp.ones_like(s), s) * (mirrored - beyond), 0)
    is_pole = (s == 1) | ((q <= 0) & (q == jnp.floor(q)))
    return jnp.where(
        (s < 1) | ((q == np.inf) & ~is_pole), np.nan, jnp.where(is_pole, np.inf, value)
    )


@_in_float64("digamma", "prims::digamma")
def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(np.inf, -x), lax.digamma(x))


@lowers("polygamma")
def _polygamma(out: Type, order: int, x: Array) -> Array:
    _require_narrow(out)
    require(order != 1, "another order than 1, whose poles eager misses by its rounding of pi")
    x = cast(operand(x, out.dtype), np.float64)
    if order == 0:
        return _digamma(x)
    return (-1) ** (order + 1) * math.gamma(order + 1) * _zeta(order + 1, x)


@_in_float64("special_erfcx", "prims::erfcx")
def _erfcx(x: Array) -> Array:
    # The product overflows beyond 26, by when the asymptotic series has converged.
    series = jnp.ones_like(x)
    for odd in range(15, 0, -2):
        series = 1 - series * odd / (2 * x * x)
    return jnp.where(x > 25, series / (x * np.sqrt(np.pi)), lax.exp(x * x) * lax.erfc(x))


@pointwise("special_spherical_bessel_j0", "prims::spherical_bessel_j0")
def _spherical_bessel_j0(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.where(jnp.isinf(x), 0, lax.sin(x) / x))


@pointwise("sinc")
def _sinc(x: Array) -> Array:
    return jnp.where(x == 0, 1, lax.sin(np.pi * x) / (np.pi * x))


@pointwise("xlogy")
def _xlogy(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * lax.log(y))
