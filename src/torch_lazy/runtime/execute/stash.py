"""Copies of buffers' data that take little memory, so that making them cannot exhaust it."""

import ctypes
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from torch_lazy.config import config
from torch_lazy.runtime.execute.backend_data import fetch
from torch_lazy.trace.storage.layout import HOST, Layout

IN_MEMORY_BYTES = 16 << 20
"""A larger stash is a file without a name."""

PIECE = 1 << 17
"""In elements."""


def pieces_of(data: torch.Tensor) -> Sequence[torch.Tensor]:
    """Views of a dense tensor, in the order of its memory."""
    return data.as_strided((data.numel(),), (1,)).split(PIECE) if data.numel() else ()


class Stash:
    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._layouts = layouts
        self._starts: dict[int, int] = {}
        # The temporary folder is often in memory, and the cache's is not.
        folder = str(config.cache_dir) if os.access(config.cache_dir, os.W_OK) else None
        self._file: Any = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __contains__(self, slot: int) -> bool:
        return slot in self._starts

    def put(self, slot: int, data: Any) -> None:
        start = self._file.seek(0, os.SEEK_END)
        for piece in pieces_of(fetch(data, self._layouts[slot])):
            on_host = piece.to(HOST)
            self._file.write(memory_of(on_host))
        self._file.flush()  # A full disk must show now, and not when the data is needed.
        self._starts[slot] = start

    def pieces(self, slot: int) -> Iterator[torch.Tensor]:
        """As `pieces_of` gives them, on the host."""
        layout = self._layouts[slot]
        for first in range(0, layout.numel, PIECE):
            piece = torch.empty(min(PIECE, layout.numel - first), dtype=layout.dtype, device=HOST)
            self._file.seek(self._starts[slot] + first * layout.dtype.itemsize)
            self._file.readinto(memory_of(piece))
            yield piece

    def restore(self, slot: int, data: torch.Tensor) -> torch.Tensor:
        for target, piece in zip(pieces_of(data), self.pieces(slot), strict=True):
            target.copy_(piece)
        return data

    def load(self, slot: int) -> torch.Tensor:
        return self.restore(slot, self._layouts[slot].empty())

    def put_back(self, slot: int, values: dict[int, Any]) -> None:
        if isinstance(data := values.get(slot), torch.Tensor):
            self.restore(slot, data)
        else:
            values[slot] = self.load(slot)

    def holds(self, slot: int, data: torch.Tensor) -> bool:
        """Whether the copy still has the data's very bytes."""
        return all(map(same_bytes, self.pieces(slot), on_host(pieces_of(data))))


def on_host(pieces: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    return (piece.to(HOST) for piece in pieces)


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bytes(memory_of(a)) == bytes(memory_of(b))


def memory_of(piece: torch.Tensor) -> Any:
    return (ctypes.c_char * piece.nbytes).from_address(piece.data_ptr())
