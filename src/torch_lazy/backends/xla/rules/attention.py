"""The op that PyTorch picks for attention on the CPU, and its gradient."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_lazy.backends.xla.dtypes import rounded
from torch_lazy.backends.xla.rules.axes import positions
from torch_lazy.backends.xla.rules.table import Type, computes, require


def _grouped(x: Array, key: Array) -> Array:
    """The query heads that share a key head, as one longer sequence."""
    return x.reshape(*key.shape[:2], -1, x.shape[-1])


def _scores(query: Array, key: Array, causal: bool, mask: Array | None, scale: float) -> Array:
    require(query.shape[0] == key.shape[0], "one batch size")
    scores = (_grouped(query, key) @ key.mT).reshape(*query.shape[:3], -1) * scale
    if mask is not None:
        scores += mask
    if causal:
        square = scores.shape[2:]
        scores = jnp.where(positions(square, 1) <= positions(square, 0), scores, -np.inf)
    return rounded(scores)


def _scale(query: Array, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


@computes("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    out: Type, query: Array, key: Array, value: Array, dropout: float, *options: Any
) -> tuple[Array, Array]:
    causal, mask, scale = options
    scores = _scores(query, key, causal, mask, _scale(query, scale))
    # A row that is masked throughout gives zeros.
    peak = scores.max(-1, keepdims=True)
    peak = jnp.where(peak == -np.inf, 0, peak)
    weights = lax.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    mixed = (_grouped(weights, key) @ value).reshape(out[0].shape)
    return mixed / total, peak + lax.log(total)


@computes("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    out: Type, grad: Array, query: Array, key: Array, value: Array, *saved: Any
) -> tuple[Array, Array, Array]:
    result, log_total, _, causal, mask, scale = saved
    scale = _scale(query, scale)
    scores = _scores(query, key, causal, mask, scale)
    weights = _grouped(lax.exp(scores - log_total[..., None]), key)
    mean = _grouped((grad * result).sum(-1, keepdims=True), key)
    grad = _grouped(grad, key)
    grad_scores = weights * (grad @ value.mT - mean) * scale
    return grad_scores @ key, grad_scores.mT @ _grouped(query, key), weights.mT @ grad
