"""The common activations and their gradients."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_lazy.backends.xla.dtypes import operand
from torch_lazy.backends.xla.rules.axes import along
from torch_lazy.backends.xla.rules.table import Type, computes, lowers, pointwise

_CUBIC = 0.044715
_SLOPE = math.sqrt(2 / math.pi)

pointwise("sigmoid")(lax.logistic)


@pointwise("relu")
def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@pointwise("threshold_backward")
def _threshold_backward(grad: Array, x: Array, threshold: Array) -> Array:
    return jnp.where(x <= threshold, 0, grad)


@pointwise("threshold")
def _threshold(x: Array, threshold: Array, value: Array) -> Array:
    return jnp.where(x <= threshold, value, x)


@pointwise("hardtanh")
def _hardtanh(x: Array, low: Array, high: Array) -> Array:
    return jnp.minimum(jnp.maximum(x, low), high)


@pointwise("leaky_relu")
def _leaky_relu(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, x * slope)


@pointwise("elu")
def _elu(x: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    return jnp.where(x > 0, x * scale, lax.expm1(x * input_scale) * (alpha * scale))


@pointwise("hardshrink_backward", "softshrink_backward")
def _shrink_backward(grad: Array, x: Array, limit: Array) -> Array:
    return jnp.where(jnp.abs(x) <= limit, 0, grad)


@pointwise("sigmoid_backward")
def _sigmoid_backward(grad: Array, y: Array) -> Array:
    return grad * (1 - y) * y


@pointwise("tanh_backward")
def _tanh_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(1 - y * y)


@pointwise("silu")
def _silu(x: Array) -> Array:
    return x * lax.logistic(x)


@pointwise("silu_backward")
def _silu_backward(grad: Array, x: Array) -> Array:
    gate = lax.logistic(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_gate(x: Array, approximate: str) -> Array:
    """An odd function from -1 to 1."""
    if approximate == "tanh":
        return lax.tanh(_SLOPE * (x + _CUBIC * x * x * x))
    return lax.erf(x * math.sqrt(0.5))


@pointwise("gelu")
def _gelu(x: Array, approximate: str) -> Array:
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


@pointwise("gelu_backward")
def _gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * _SLOPE * (1 + 3 * _CUBIC * x * x)
    else:
        slope = _SLOPE * lax.exp(-0.5 * x * x)
    return grad * 0.5 * (1 + gate + x * slope)


def _shifted(x: Array, dim: int) -> tuple[Array, int]:
    x, dim = along(x, dim)
    return x - x.max(dim, keepdims=True), dim


@computes("_softmax")
def _softmax(out: Type, x: Array, dim: int, *_: Any) -> Array:
    x, dim = _shifted(x, dim)
    weights = lax.exp(x)
    return weights * lax.reciprocal(weights.sum(dim, keepdims=True))


@lowers("_safe_softmax")
def _safe_softmax(out: Type, x: Array, dim: int, dtype: Any) -> Array:
    x, dim = along(operand(x, out.dtype), dim)
    return jnp.where((x == -np.inf).all(dim, keepdims=True), 0, _softmax(out, x, dim))


@computes("_log_softmax")
def _log_softmax(out: Type, x: Array, dim: int, half_to_float: bool) -> Array:
    x, dim = _shifted(x, dim)
    return x - lax.log(lax.exp(x).sum(dim, keepdims=True))


@computes("_softmax_backward_data")
def _softmax_backward(out: Type, grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    grad, dim = along(grad, dim)
    return y * (grad - (grad * y).sum(dim, keepdims=True))


@computes("_log_softmax_backward_data")
def _log_softmax_backward(out: Type, grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    grad, dim = along(grad, dim)
    return grad - lax.exp(y) * grad.sum(dim, keepdims=True)
