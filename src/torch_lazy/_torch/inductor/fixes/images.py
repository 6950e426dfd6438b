"""Pooling and resizing that treat infinities and NaN as eager does. Only a compile imports this."""

import itertools
import math
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch._decomp import decompositions
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops
from torch._prims_common import suggest_memory_format
from torch.utils._sympy.functions import CeilDiv, Max

from torch_lazy._torch.dispatch import aten

_MOST_UNROLLED = 25

_pool_as_usual: Any = lowering._max_pool_with_offsets
_resize_as_usual = decompositions._upsample_linear


def patches() -> list[Any]:
    return [
        mock.patch.object(lowering, "_max_pool_with_offsets", _max_pool),
        mock.patch.object(decompositions, "_upsample_linear", _resize),
    ]


def _max_pool(x: Any, *window: Any, n_dim: int) -> tuple[Any, Any]:
    """The maxima, and where in its window each is: the first of equals, but the last NaN.

    Inductor would choose the padding in a window of -inf, and its gradient would index with that.
    """
    kernel, stride, padding, dilation, ceil_mode = window
    count = math.prod(kernel)
    is_unrolled = isinstance(count, int) and count <= _MOST_UNROLLED
    if not is_unrolled:
        x.realize()  # Two loops will compare its values.
    maxima, _ = _pool_as_usual(x, *window, n_dim=n_dim)
    is_float = x.dtype.is_floating_point
    load = x.make_loader()
    if any(padding) or ceil_mode:
        least = -math.inf if is_float else torch.iinfo(x.dtype).min
        load = lowering.constant_boundary_condition(x, least, dim=n_dim)

    def value_at(index: Any, tap: Any) -> Any:
        axes = zip(index[-n_dim:], tap, stride, dilation, padding, strict=True)
        return load([*index[:-n_dim], *(i * s + t * d - p for i, t, s, d, p in axes)])

    def offset_of(tap: Any) -> Any:
        flat = sum(t * math.prod(kernel[d + 1 :]) for d, t in enumerate(tap))
        if isinstance(flat, int):
            return ops.constant(flat, torch.int32)
        return ops.index_expr(flat, torch.int32)

    def first_inside(index: Any) -> Any:
        axes = zip(index[-n_dim:], stride, dilation, padding, strict=True)
        return offset_of([Max(CeilDiv(p - i * s, d), 0) if p else 0 for i, s, d, p in axes])

    def scan(index: Any) -> Any:
        first, *taps = itertools.product(*map(range, kernel))
        best, chosen = value_at(index, first), first_inside(index)
        for tap in taps:
            value = value_at(index, tap)
            wins = ops.gt(value, best)
            wins = ops.logical_or(wins, ops.ne(value, value)) if is_float else wins
            best, chosen = ops.where(wins, value, best), ops.where(wins, offset_of(tap), chosen)
        return chosen

    def rank(index: Any, tap: Any) -> Any:
        """The greatest in a window is its chosen offset, or the negative of that."""
        value, offset = value_at(index, tap), offset_of(tap)
        is_best = ops.eq(value, maxima.make_loader()(index))
        is_best = ops.logical_and(is_best, ops.ge(offset, first_inside(index)))
        found = ops.where(is_best, ops.neg(offset), ops.index_expr(-count, torch.int32))
        return ops.where(ops.ne(value, value), offset, found) if is_float else found

    common = {"device": x.get_device(), "ranges": list(maxima.get_size())}
    if is_unrolled:
        offsets = ir.Pointwise.create(dtype=torch.int32, inner_fn=scan, **common)
        offsets = lowering.to_dtype(offsets, torch.int8)
    else:
        types: dict[str, Any] = {"dst_dtype": torch.int32, "src_dtype": torch.int32}
        ranks = ir.Reduction.create(
            reduction_type="max", inner_fn=rank, reduction_ranges=kernel, **types, **common
        )
        ranks.realize()
        offsets = lowering.lowerings[aten.abs.default](ranks)
    offsets.realize()  # Or the gradient would keep the image, and search it again.
    return maxima, offsets


def _resize(x: Any, sizes: Sequence[Any], align_corners: bool, scales: Sequence[Any]) -> Any:
    """A weighted sum of neighbours. Inductor's `a + (b - a) * w` turns an infinity into NaN."""
    if not x.is_floating_point():
        return _resize_as_usual(x, list(sizes), align_corners, list(scales))
    real = torch.promote_types(x.dtype, torch.float32)

    def mixed(chosen: list[Any]) -> Any:
        d = len(chosen)
        if d == len(sizes):
            return aten._unsafe_index(x, [None, None, *chosen]).to(real)
        left, right, part = axes[d]
        return mixed([*chosen, left]) * (1 - part) + mixed([*chosen, right]) * part

    axes = []
    for d, (old, new, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True)):
        step = decompositions._compute_scale(old, new, align_corners, scale)
        places = torch.arange(new, device=x.device).to(real).view(-1, *[1] * (len(sizes) - 1 - d))
        places = decompositions._compute_source_index(step, places, align_corners).clamp(min=0)
        left = places.long().clamp(max=old - 1)
        right = left if scale is None and old == new else (left + 1).clamp(max=old - 1)
        axes.append((left, right, (places - left).clamp(0, 1)))
    return mixed([]).to(x.dtype).contiguous(memory_format=suggest_memory_format(x))
