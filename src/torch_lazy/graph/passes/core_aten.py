"""Decompositions for common ops that PyTorch's default ones do not bring down to Core ATen."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_lazy._torch.attention import CPU_FLASH_ATTENTION, CPU_FLASH_ATTENTION_BACKWARD
from torch_lazy._torch.dispatch import Op, aten


def _wide(x: Tensor) -> Tensor:
    if not x.is_floating_point() or not x.numel():
        raise NotImplementedError
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _vector_norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    dtype, dims = dtype or x.dtype, dim or list(range(x.dim()))
    sizes = _wide(x).to(torch.promote_types(dtype, torch.float32)).abs()
    if order == math.inf:
        return sizes.amax(dims, keepdim).to(dtype)
    if not 0 < order < math.inf:
        raise NotImplementedError
    return (sizes**order).sum(dims, keepdim).pow(1 / order).to(dtype)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    """In training, with the new running statistics as its last results."""
    is_training, momentum, eps = options
    if not is_training or mean.dtype is not x.dtype or _wide(x).dtype is not x.dtype:
        raise NotImplementedError
    y, own_mean, scale = aten._native_batch_norm_legit(x, weight, bias, True, momentum, eps)
    unbiased = x.var([0, *range(2, x.dim())])
    return y, own_mean, scale, mean.lerp(own_mean, momentum), variance.lerp(unbiased, momentum)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    groups = _wide(x).unsqueeze(2).expand(-1, -1, query.shape[1] // x.shape[1], -1, -1)
    return groups.flatten(1, 2)


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Any, scale: float) -> Tensor:
    scores = _wide(query) @ _for_each_head(key, query).mT * scale
    if is_causal:
        rows, columns = map(torch.arange, scores.shape[-2:])
        scores = scores.masked_fill(rows[:, None] < columns, -math.inf)
    return scores if mask is None else scores + mask


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, is_causal: bool = False,
    *, attn_mask: Any = None, scale: float | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    scores = _scores(query, key, is_causal, attn_mask, _scale(query, scale))
    # A row that is masked whole gives zeros.
    peak = scores.amax(-1, keepdim=True)
    peak = peak.masked_fill(peak == -math.inf, 0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)
    result = weights @ _for_each_head(value, query) / total
    return result.to(query.dtype), (peak + total.log()).squeeze(-1)


def _attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, result: Tensor, log_total: Tensor,
    dropout: float, is_causal: bool, *, attn_mask: Any = None, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    grad, scale = _wide(grad), _scale(query, scale)
    weights = (_scores(query, key, is_causal, attn_mask, scale) - log_total[..., None]).exp()
    mean = (grad * result).sum(-1, keepdim=True)
    slopes = weights * (grad @ _for_each_head(value, query).mT - mean) * scale
    by_head = slopes.mT @ _wide(query), weights.mT @ grad
    shared = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in by_head)
    return tuple(x.to(query.dtype) for x in (slopes @ _for_each_head(key, query), *shared))


DECOMPOSITIONS: dict[Op, Callable[..., Any]] = {
    aten.linalg_vector_norm.default: _vector_norm,
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    CPU_FLASH_ATTENTION: _attention,
    CPU_FLASH_ATTENTION_BACKWARD: _attention_backward,
}
