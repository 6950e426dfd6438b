"""Foreseeing and recognising that memory runs out, which is no fault of a backend or the data."""

import errno

import torch

from torch_lazy import system
from torch_lazy.memory import graph_pool, hardware

# The CPU's allocator, C++, oneDNN and XLA all raise a plain RuntimeError.
_PHRASES = ("can't allocate memory", "std::bad_alloc", "RESOURCE_EXHAUSTED", "Out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, (MemoryError, torch.OutOfMemoryError))
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or any(phrase in str(error) for phrase in _PHRASES)
    )


def has_room_for(nbytes: int) -> bool:
    """Whether the hardware's allocator would grant that much more."""
    if hardware.on_gpu:
        return nbytes <= graph_pool.free_bytes()
    return system.could_allocate(nbytes)
