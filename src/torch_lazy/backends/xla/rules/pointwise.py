"""Arithmetic, comparisons and elementary functions."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_lazy.backends.xla.dtypes import (
    cast,
    is_bool,
    is_complex,
    is_exact,
    is_float,
    operand,
    promoted,
    wide,
)
from torch_lazy.backends.xla.rules.table import Rule, Type, computes, lowers, pointwise, require

_SAME_IN_JAX: dict[str, Rule] = {
    "acos": lax.acos, "acosh": lax.acosh, "asin": lax.asin, "asinh": lax.asinh, "atan": lax.atan,
    "cos": lax.cos, "sin": lax.sin, "tan": lax.tan, "tanh": lax.tanh, "exp": lax.exp,
    "expm1": lax.expm1, "log": lax.log, "log10": jnp.log10, "log1p": lax.log1p, "log2": jnp.log2,
    "sqrt": lax.sqrt, "rsqrt": lax.rsqrt, "reciprocal": lax.reciprocal, "ceil": jnp.ceil,
    "floor": jnp.floor, "trunc": jnp.trunc, "atan2": jnp.arctan2, "hypot": jnp.hypot,
    "maximum": jnp.maximum, "minimum": jnp.minimum, "fmax": jnp.fmax,
    "fmin": jnp.fmin, "fmod": jnp.fmod, "remainder": jnp.remainder,
    "bitwise_and": jnp.bitwise_and, "bitwise_or": jnp.bitwise_or, "bitwise_xor": jnp.bitwise_xor,
    "bitwise_not": jnp.invert,
}  # fmt: skip
for _name, _function in _SAME_IN_JAX.items():
    pointwise(_name, f"prims::{_name}")(_function)

pointwise("copysign")(jnp.copysign)
pointwise("deg2rad")(jnp.deg2rad)
pointwise("rad2deg")(jnp.rad2deg)
pointwise("logaddexp")(jnp.logaddexp)
pointwise("logaddexp2")(jnp.logaddexp2)
pointwise("clamp_min")(jnp.maximum)
pointwise("clamp_max")(jnp.minimum)
pointwise("bitwise_left_shift", "__lshift__", "prims::shift_left")(jnp.left_shift)
pointwise("bitwise_right_shift", "__rshift__", "prims::shift_right_arithmetic")(jnp.right_shift)


def _comparison(compare: Rule) -> Rule:
    return lambda out, x, y: compare(*promoted(x, y))


for _name, _function in {
    "eq": jnp.equal, "ne": jnp.not_equal, "lt": jnp.less, "le": jnp.less_equal,
    "gt": jnp.greater, "ge": jnp.greater_equal,
}.items():  # fmt: skip
    lowers(_name, f"prims::{_name}")(_comparison(_function))

# Their result is boolean, so their operands arrive as booleans.
pointwise("logical_and")(jnp.logical_and)
pointwise("logical_or")(jnp.logical_or)
pointwise("logical_xor")(jnp.logical_xor)
pointwise("logical_not")(jnp.logical_not)


def _unpromoted(function: Callable[..., Array]) -> Rule:
    return lambda out, *args: function(*args)


for _name, _function in {
    "isnan": jnp.isnan, "isinf": jnp.isinf, "isneginf": jnp.isneginf,
    "isposinf": jnp.isposinf, "signbit": jnp.signbit,
    "prims::isfinite": jnp.isfinite, "prims::signbit": jnp.signbit, "prims::real": jnp.real,
    "prims::imag": jnp.imag, "neg": lax.neg, "prims::neg": lax.neg, "_conj": jnp.conj,
    "_conj_physical": jnp.conj, "prims::conj": jnp.conj, "prims::conj_physical": jnp.conj,
}.items():  # fmt: skip
    computes(_name)(_unpromoted(_function))


def _size(x: Array) -> Array:
    """XLA takes its `abs` to be positive, but the least integer's wraps round."""
    if is_complex(x):  # An infinite part outweighs a NaN.
        return jnp.where(jnp.isinf(x), np.inf, jnp.abs(x))
    return jnp.maximum(x, -x) if _is_signed(x) else jnp.abs(x)


computes("abs", "prims::abs")(_unpromoted(_size))


def _is_signed(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.signedinteger)


def _multiply(x: Array, y: Array) -> Array:
    """XLA takes a square to be positive too. Unsigned integers have the same bits."""
    if not _is_signed(x):
        return jnp.multiply(x, y)
    unsigned = f"u{x.dtype}"
    return (x.astype(unsigned) * y.astype(unsigned)).astype(x.dtype)


@lowers("where.self", "prims::where")
def _where(out: Type, condition: Array, x: Any, y: Any) -> Array:
    return jnp.where(condition, cast(x, out.dtype), cast(y, out.dtype))


@lowers("masked_fill")
def _masked_fill(out: Type, x: Array, mask: Array, value: Any) -> Array:
    return _where(out, mask, value, x)


def _scaled(out: Type, x: Any, factor: Any) -> Array:
    x = operand(x, out.dtype)
    return x if factor == 1 else x * operand(factor, out.dtype)


@lowers("add", "prims::add")
def _add(out: Type, x: Any, y: Any, alpha: Any = 1) -> Array:
    return operand(x, out.dtype) + _scaled(out, y, alpha)


@lowers("sub", "prims::sub")
def _sub(out: Type, x: Any, y: Any, alpha: Any = 1) -> Array:
    return operand(x, out.dtype) - _scaled(out, y, alpha)


@lowers("rsub")
def _rsub(out: Type, x: Any, y: Any, alpha: Any) -> Array:
    return _sub(out, y, x, alpha)


def divide(x: Array, y: Any) -> Array:
    """`x / y`, correctly rounded.

    XLA would multiply by the reciprocal of a constant or broadcast divisor, after which 41 / 41 is
    below 1. It cannot if the divisor depends on `x`.
    """
    x, y = jnp.broadcast_arrays(x, cast(y, x.dtype))
    if is_complex(x):
        return _complex_quotient(x, y)
    return lax.div(x, lax.select(jnp.isnan(x), x, y) if is_float(x) else y)


def _complex_quotient(x: Array, y: Array) -> Array:
    """Smith's method, as in eager. XLA's own recovers limits where that gives NaN."""
    a, b, c, d = x.real, x.imag, y.real, y.imag
    is_flat = jnp.abs(c) >= jnp.abs(d)
    ratio = jnp.where(is_flat, d / c, c / d)
    scale = 1 / jnp.where(is_flat, c + d * ratio, d + c * ratio)
    real = jnp.where(is_flat, a + b * ratio, a * ratio + b) * scale
    imag = jnp.where(is_flat, b - a * ratio, b * ratio - a) * scale
    return jnp.where(y == 0, lax.complex(a / jnp.abs(c), b / jnp.abs(d)), lax.complex(real, imag))


def _is_single(y: Any) -> bool:
    return not isinstance(y, Array) or y.size == 1


def _factors(out: Type, x: Any, y: Any) -> tuple[Array, Array]:
    """For 16-bit floats, eager does not round a second operand that is a single number."""
    return operand(x, out.dtype), cast(y, wide(out.dtype)) if _is_single(y) else operand(
        y, out.dtype
    )


@lowers("mul", "prims::mul")
def _mul(out: Type, x: Any, y: Any) -> Array:
    return _multiply(*_factors(out, x, y))


@lowers("div", "prims::div")
def _div(out: Type, x: Any, y: Any, rounding: str | None = None) -> Array:
    # Eager rounds each step to 16 bits, in one way in its vector loop and in another in the tail.
    is_narrow = wide(out.dtype) != out.dtype and not _is_single(y)
    require(rounding is None or not is_narrow, "32 bits for a rounded quotient")
    x, y = _factors(out, x, y)
    if rounding == "floor":
        return jnp.floor_divide(x, y) if is_exact(x) else _floor_of_quotient(x, y)
    return jnp.trunc(divide(x, y)) if rounding == "trunc" else divide(x, y)


@lowers("floor_divide")
def _floor_divide(out: Type, x: Any, y: Any) -> Array:
    return _div(out, x, y, "floor")


def _floor_of_quotient(x: Array, y: Array) -> Array:
    rest, quotient = jnp.fmod(x, y), divide(x, y)
    near = divide(x - rest, y)
    near = jnp.where((rest != 0) & ((y < 0) != (rest < 0)), near - 1, near)
    whole = jnp.floor(near)
    whole = jnp.where(near - whole > 0.5, whole + 1, whole)
    return jnp.where(y == 0, quotient, jnp.where(near == 0, jnp.copysign(0, quotient), whole))


@pointwise("addcmul")
def _addcmul(x: Array, a: Array, b: Array, value: Array) -> Array:
    return x + value * a * b


@pointwise("addcdiv")
def _addcdiv(x: Array, a: Array, b: Array, value: Array) -> Array:
    return x + value * a / b


@pointwise("lerp")
def _lerp(start: Array, end: Array, weight: Array) -> Array:
    near_start = jnp.abs(weight) < 0.5
    return jnp.where(near_start, start, end) + jnp.where(near_start, weight, weight - 1) * (
        end - start
    )


@lowers("pow", "prims::pow")
def _pow(out: Type, base: Any, exponent: Any) -> Array:
    require(not is_complex(out), "real numbers")
    x = operand(base, out.dtype)
    if not isinstance(exponent, Array) and not is_bool(x):
        if exponent == 2:
            return _multiply(x, x)
        if exponent in (0, 1, 3) or (exponent in (-1, -2) and not is_exact(x)):
            return lax.integer_pow(x, int(exponent))
        if exponent in (0.5, -0.5):
            return lax.sqrt(x) if exponent > 0 else lax.rsqrt(x)
    x, y = jnp.broadcast_arrays(x, operand(exponent, out.dtype))
    if is_bool(x):
        return x | ~y
    return _integer_power(x, y) if is_exact(x) else lax.pow(x, y)


def _integer_power(x: Array, y: Array) -> Array:
    """By squaring, over all of the exponent's bits: `jnp.power` looks at only six."""

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, square, bits = state
        return jnp.where(bits & 1, result * square, result), square * square, bits >> 1

    start = (jnp.ones_like(x), x, jnp.where(y < 0, y & 1, y))
    result = lax.while_loop(lambda state: state[2].any(), step, start)[0]
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, result)


@pointwise("gcd", "prims::gcd")
def _gcd(x: Array, y: Array) -> Array:
    """`jnp.gcd` never ends for the least integer, whose size is negative."""

    def step(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = pair
        return jnp.where(a == 0, a, lax.rem(b, a)), jnp.where(a == 0, b, a)

    x, y = jnp.broadcast_arrays(_size(x), _size(y))
    return lax.while_loop(lambda pair: pair[0].any(), step, (x, y))[1]


@pointwise("clamp")
def _clamp(x: Array, low: Array | None, high: Array | None) -> Array:
    x = x if low is None else jnp.maximum(x, low)
    return x if high is None else jnp.minimum(x, high)


@pointwise("sign", "sgn", "prims::sign")
def _sign(x: Array) -> Array:
    return x if is_bool(x) else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@computes("round", "prims::round")
def _round(out: Type, x: Array, decimals: int = 0) -> Array:
    if is_exact(x):
        return x
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return jnp.rint(divide(x, scale)) * scale
    return divide(jnp.rint(x * scale), scale) if decimals else jnp.rint(x)


@pointwise("frac")
def _frac(x: Array) -> Array:
    return x - jnp.trunc(x)


@computes("angle")
def _angle(out: Type, x: Array) -> Array:
    if is_complex(x):
        return lax.atan2(x.imag, x.real)
    return jnp.where(jnp.isnan(x), np.nan, jnp.where(x < 0, np.pi, 0.0))


@computes("complex")
def _complex(out: Type, real: Array, imaginary: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imaginary))


@computes("polar")
def _polar(out: Type, length: Array, angle: Array) -> Array:
    return _complex(out, length * lax.cos(angle), length * lax.sin(angle))


@lowers("nextafter", "prims::nextafter")
def _nextafter(out: Type, x: Array, y: Array) -> Array:
    return jnp.nextafter(cast(x, out.dtype), cast(y, out.dtype))


@computes("frexp.Tensor", "prims::frexp")
def _frexp(out: Type, x: Array) -> tuple[Array, Array]:
    return jnp.frexp(x)


@lowers("nan_to_num")
def _nan_to_num(out: Type, x: Array, nan: Any, high: Any, low: Any) -> Array:
    return jnp.nan_to_num(x, nan=0.0 if nan is None else nan, posinf=high, neginf=low)
