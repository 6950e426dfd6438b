"""Recognising that memory ran out, which is no fault of a backend or of the data."""

import errno

import torch

# The CPU's allocator, C++, oneDNN and XLA all raise a plain RuntimeError.
_PHRASES = ("can't allocate memory", "std::bad_alloc", "RESOURCE_EXHAUSTED", "Out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, (MemoryError, torch.OutOfMemoryError))
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or any(phrase in str(error) for phrase in _PHRASES)
    )
