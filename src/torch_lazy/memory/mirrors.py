"""Copies on the host of a GPU's small tensors, so that reading one need not wait for all its work.

The host can then record the next step while the GPU ends this one. Whatever writes a buffer's data
gets it from `for_write`, which calls `forget`. The tape's lock guards all of this.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from torch_lazy.memory import hardware

MAX_ELEMENTS = 1 << 16
MAX_UPLOADS = 16


class _Mirror(NamedTuple):
    original: weakref.ref[torch.Tensor]
    copy: torch.Tensor
    ready: Any
    """The event after which the copy is whole, if the GPU makes it."""


# By the original's `id`.
_uploads: dict[int, _Mirror] = {}
_results: dict[int, _Mirror] = {}
_has_open_transfer = False


def note_upload(data: torch.Tensor, copy: torch.Tensor) -> None:
    """Integers and booleans, such as a padding mask, are what a model looks at before it starts."""
    is_exact = not (data.is_floating_point() or data.is_complex())
    is_alike = data.dtype is copy.dtype and data.stride() == copy.stride()
    if is_exact and is_alike and data.numel() <= MAX_ELEMENTS:
        _uploads.pop(id(data), None)
        _uploads[id(data)] = _Mirror(weakref.ref(data), copy, None)
        if len(_uploads) > MAX_UPLOADS:
            del _uploads[next(iter(_uploads))]


def note_result(data: torch.Tensor, copy: torch.Tensor, ready: Any) -> None:
    _results[id(data)] = _Mirror(weakref.ref(data), copy, ready)


def of_upload(data: Any) -> torch.Tensor | None:
    return _copy_in(_uploads, data)


def nearest(data: Any) -> Any:
    """The data's copy if it has one, and else itself. Neither may be written or kept."""
    copy = _copy_in(_results if id(data) in _results else _uploads, data)
    return data if copy is None else copy


def _copy_in(mirrors: dict[int, _Mirror], data: Any) -> torch.Tensor | None:
    mirror = mirrors.get(id(data))
    if mirror is None or mirror.original() is not data:
        return None
    if mirror.ready is None:
        wait_for_transfers()
    else:
        mirror.ready.synchronize()
    return mirror.copy


def forget(tensors: Iterable[Any]) -> None:
    """These are about to be written."""
    for identity in (_uploads.keys() | _results.keys()).intersection(map(id, tensors)):
        _uploads.pop(identity, None)
        _results.pop(identity, None)


def forget_results() -> None:
    _results.clear()


def note_non_blocking_transfer() -> None:
    """In eager any later read waits for it, and programs rely on that."""
    global _has_open_transfer
    _has_open_transfer = True
    forget_results()


def wait_for_transfers() -> None:
    global _has_open_transfer
    if _has_open_transfer:
        hardware.synchronize()
        _has_open_transfer = False
