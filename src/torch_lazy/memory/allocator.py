"""A caching allocator: large buffers on the CPU, kept from one compiled run for the next.

malloc hands a large block back to the system once it is freed, and each page of the next one then
faults. That can take as long as the loop that fills it.
"""

import math

import torch

from torch_lazy import system
from torch_lazy._torch.inductor.runtime import empty_strided_cpu, is_shared, is_sole_user
from torch_lazy._torch.tensors import unchecked_view

MIN_BYTES = 2 << 20
MAX_BUFFERS = 256
MAX_BYTES = 1 << 30

_buffers: list[torch.Tensor] = []
"""The latest large ones, oldest first. One that no other tensor is on any more is unused.

So whatever keeps such memory must hold a tensor: a storage or an address is not enough. The tape's
lock guards the list.
"""


_arena: list[torch.Tensor] = []
"""At most one, which all graphs share."""


def extent_of(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def arena(nbytes: int) -> torch.Tensor:
    """At least that many bytes, for as long as the tensor or a view of it lives."""
    if not _arena or _arena[0].nbytes < nbytes or is_shared(_arena[0]):
        _arena.clear()
        release(nbytes)
        _arena.append(empty_strided_cpu((nbytes,), (1,), torch.uint8))
    return unchecked_view(_arena[0], (nbytes,), (1,))


def empty(shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A new buffer displaces as many bytes of unused ones, which so never add to the peak."""
    numel = math.prod(shape)
    if numel * dtype.itemsize < MIN_BYTES:
        return empty_strided_cpu(shape, stride, dtype)
    extent = extent_of(shape, stride)
    for i in reversed(range(len(_buffers))):
        each = _buffers[i]
        if each.dtype is dtype and each.numel() == extent and is_sole_user(each):
            _buffers.append(_buffers.pop(i))
            break
    else:
        release(extent * dtype.itemsize)
        each = empty_strided_cpu((extent,), (1,), dtype)
        system.ask_for_huge_pages(each.data_ptr(), each.nbytes)  # They take far fewer faults.
        if each.nbytes <= MAX_BYTES:
            _buffers.append(each)
        while len(_buffers) > MAX_BUFFERS or sum(x.nbytes for x in _buffers) > MAX_BYTES:
            del _buffers[0]
    return unchecked_view(each, shape, stride)


def release(nbytes: float = math.inf) -> None:
    """Free unused buffers, oldest first, until that many bytes are free or none is left."""
    if nbytes < MIN_BYTES:
        return
    kept = []
    for each in _buffers:
        if nbytes > 0 and not is_shared(each):
            nbytes -= each.nbytes
        else:
            kept.append(each)
    _buffers[:] = kept
    # A step's upload must not cost it a far larger arena.
    if _arena and nbytes >= len(_arena[0]) and not is_shared(_arena[0]):
        _arena.clear()
