"""Keeping a compiled run's donors whole when it runs out of memory.

Compiled code updates each weight as soon as it can, between allocations. Copying them all first
would cost every step dearly, so that is done only when memory looks short.
"""

import bisect
import collections
import zlib
from collections.abc import Sequence
from typing import Any

from torch_lazy.runtime.execute.out_of_memory import has_room_for
from torch_lazy.runtime.execute.stash import Stash, memory_of
from torch_lazy.trace.run import Run
from torch_lazy.trace.storage.buffer import BackendData
from torch_lazy.trace.storage.layout import HOST, Layout

TRIVIAL_BYTES = 4 << 20
"""A graph this small is not worth asking about, and donors this small are cheap to checksum."""
WORKSPACE_BYTES = 256 << 20
"""What kernels may take besides their results."""
LEAST_ROOM = 32 << 20

_STEPS = 64


class Headroom:
    """How much free memory has been enough for an executable."""

    def __init__(self) -> None:
        self._successes: collections.deque[tuple[int, int]] = collections.deque(maxlen=8)
        """For runs that looked short of memory: the graph's bytes, and those that were free."""

    def shortage(self, nbytes: int) -> int | None:
        """None if a graph of that size will surely fit. Otherwise, roughly the bytes free."""
        if nbytes < TRIVIAL_BYTES:
            return None
        proven = (free * max(nbytes, size) // size for size, free in self._successes)
        needed = max(min([nbytes + WORKSPACE_BYTES, *proven]), LEAST_ROOM)
        if has_room_for(needed):
            return None
        step = needed // _STEPS
        amounts = range(step, needed, step)
        return step * bisect.bisect(amounts, False, key=lambda each: not has_room_for(each))

    def note_success(self, nbytes: int, free: int) -> None:
        self._successes.append((nbytes, free))


class Backup:
    def __init__(self, run: Run, slots: list[int], layouts: Sequence[Layout]) -> None:
        self._run, self._slots = run, slots
        self._stash = Stash(layouts)
        for slot in slots:
            self._stash.put(slot, run.values[slot])

    def restore(self) -> None:
        values = self._run.for_write(self._slots)
        for slot in self._slots:
            self._stash.put_back(slot, values)


def checksums(donors: Sequence[Any]) -> list[int] | None:
    """They can show that a run which failed had written nothing. None if they would be dear."""
    if any(isinstance(x, BackendData) or x.device != HOST for x in donors):
        return None
    if sum(x.nbytes for x in donors) > TRIVIAL_BYTES:
        return None
    return [zlib.crc32(memory_of(x)) for x in donors]
