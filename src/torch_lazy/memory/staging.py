"""Uploads through pinned memory. A plain one would wait for the GPU to end the step before."""

from typing import Any

import torch

from torch_lazy.memory import hardware

SMALL_BYTES = 1 << 20
MAX_BYTES = 256 << 20
BYTES_PER_WAIT = 64 << 20
"""The host gets about twice this far ahead of the GPU, which bounds the memory that is pinned."""

_unmarked_bytes = 0
_mark: Any = None


def pinned_copy(source: torch.Tensor) -> torch.Tensor | None:
    """Of a dense CPU tensor, or None if it is better sent as it is."""
    global _unmarked_bytes, _mark
    # The GPU may still be writing pinned memory.
    if not 0 < source.nbytes <= MAX_BYTES or source.is_pinned():
        return None
    stream = torch.cuda.current_stream(hardware.device)  # A loader's thread starts on GPU 0.
    if source.nbytes > SMALL_BYTES and stream.query():
        return None
    if _unmarked_bytes > BYTES_PER_WAIT:
        if _mark is not None:
            _mark.synchronize()
        _unmarked_bytes, _mark = 0, torch.cuda.Event()
        _mark.record(stream)
    _unmarked_bytes += source.nbytes
    return source.pin_memory()
