"""Indexing by a boolean mask, as indexing by the positions of its true elements.

Only the mask's values are then needed at the call. If it is uploaded or computed already, as in
a backward pass, nothing is cut.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_lazy._torch.dispatch import aten
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.device.kernels import recorder_for, serves
from torch_lazy.runtime import fallback
from torch_lazy.trace.storage.buffer import adopt, buffer_of, is_lazy
from torch_lazy.trace.tape import lock

_index = recorder_for(aten.index.Tensor)
_index_put = recorder_for(aten._index_put_impl_.default)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype is torch.bool


def _fit(indices: Sequence[Any], x: Tensor) -> bool:
    """Whether each mask has the sizes of its dimensions. Eager's kernel speaks for the others."""
    dim = 0
    for each in indices:
        rank = each.dim() if _is_mask(each) else 1
        if _is_mask(each) and (not rank or each.shape != x.shape[dim : dim + rank]):
            return False
        dim += rank
    is_near = (each is None or each.is_cpu or each.device == x.device for each in indices)
    return is_lazy(x) and dim <= x.dim() and all(is_near)


def _positions(mask: Tensor, device: torch.device, name: str) -> list[Tensor]:
    with lock, bare_kernels(), no_overrides():
        found = fallback.look_at(mask, torch.nonzero, name) if is_lazy(mask) else mask.nonzero()
        return [adopt(each.clone(), device) for each in found.unbind(1)]


def _spelled_out(indices: Sequence[Any], x: Tensor, name: str) -> list[Any]:
    lists = (_positions(each, x.device, name) if _is_mask(each) else [each] for each in indices)
    return [index for each in lists for index in each]


@serves(aten.index.Tensor)
def _index_by_masks(x: Tensor, indices: Sequence[Any]) -> Any:
    if any(map(_is_mask, indices)) and _fit(indices, x):
        indices = _spelled_out(indices, x, "aten::index")
    return _index(x, indices)


@serves(aten._index_put_impl_.default)
def _put_by_masks(x: Tensor, indices: Sequence[Any], values: Tensor, *options: bool) -> Any:
    """One value fits any mask, so that case needs no look at it."""
    masks = [*filter(_is_mask, indices)]
    are_known = all(not is_lazy(each) or buffer_of(each).data is not None for each in masks)
    if masks and are_known and values.numel() != 1 and _fit(indices, x):
        indices = _spelled_out(indices, x, "aten::index_put_")
    return _index_put(x, indices, values, *options)
