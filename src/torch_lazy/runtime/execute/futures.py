"""Data that other processes are still sending, and waiting for it only when it is used.

A collective starts at its call and becomes a `Flight`. Each window that it writes is an `Arrival`
on its buffer. Ops on that buffer are recorded as usual, and the cut or the read that first touches
the window waits. Other parts of the buffer do not, since the sender may be waiting for them.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.memory import weight_cache
from torch_lazy.runtime import events
from torch_lazy.runtime.execute.backend_data import bring_home
from torch_lazy.trace.program import Program
from torch_lazy.trace.storage.buffer import Buffer, Failure, Resident
from torch_lazy.trace.storage.layout import Layout
from torch_lazy.trace.tape import Tape, lock, tapes

MAX_FLIGHTS = 64
"""How far a program that never uses its collectives' results may run ahead of them."""

Window: TypeAlias = tuple[Layout, int]
"""A layout and an offset."""


class Flight:
    """A transfer that has started."""

    def __init__(
        self, origin: str, wait: Callable[..., object], is_done: Callable[[], bool]
    ) -> None:
        self._origin = origin
        self._wait: Callable[..., object] | None = wait
        self._is_done = is_done
        self._waiting = threading.RLock()
        self.awaited = False
        """Whether the program has asked to wait for it."""
        self.failure: Failure | None = None

    @property
    def landed(self) -> bool:
        return self._wait is None

    def is_done(self) -> bool:
        return self.landed or self._is_done()

    def land(self, *timeout: object) -> None:
        """Block until it is over. Only the first call raises if it failed."""
        with self._waiting, events.span("waiting"), HeldInterrupt():
            if self._wait is None:
                return
            try:
                with bare_kernels(), no_overrides():
                    self._wait(*timeout)
            except Exception as error:
                if timeout and not self._is_done():
                    raise  # It is only late.
                self.failure = Failure(type(error), f"{error}\n(raised by {self._origin})")
            self._wait, self._is_done = None, bool  # These held its tensors.
        if self.failure is not None:
            raise self.failure.error()


@dataclass(slots=True, eq=False)
class Arrival:
    flight: Flight
    window: Window
    staged: torch.Tensor | None
    """Where the flight puts the window's data, or None if that is the buffer's own memory."""

    def overlaps(self, windows: Iterable[Window]) -> bool:
        start, end = _byte_range(self.window)
        return any(max(start, a) < min(end, b) for a, b in map(_byte_range, windows))


def _byte_range(window: Window) -> tuple[int, int]:
    layout, offset = window
    start = offset * layout.dtype.itemsize
    return start, start + layout.nbytes


under_way: list[Flight] = []
"""The collectives that have not been seen to end, oldest first."""


def land_buffer(buffer: Buffer, windows: list[Window] | None = None) -> None:
    """Wait for what is on its way to these windows of a buffer, or to any part of it."""
    tape = tapes[buffer.ordinal]
    for arrival in list(tape.arrivals.get(buffer, ())):
        # Two flights never write the same bytes, so their order does not matter.
        if windows is None or arrival.staged is None or arrival.overlaps(windows):
            _deliver(tape, buffer, arrival)


def land_inputs(tape: Tape) -> None:
    """Wait for the data that the pending ops touch."""
    used = {buffer.slot: buffer for buffer in tape.arrivals if buffer.slot >= 0}
    windows: dict[int, list[Window]] = {slot: [] for slot in used}
    if any(each.staged is not None for x in used.values() for each in tape.arrivals[x]):
        for each in Program(tape.code).instructions:
            offsets = each.numbers_in(tape.numbers)
            operands = zip(each.slots, each.signature.operands, offsets, strict=True)
            for slot, layout, offset in operands:
                if slot in windows:
                    windows[slot].append((layout, offset))
    for slot, buffer in used.items():
        land_buffer(buffer, windows[slot])


def land_all(chosen: Callable[[Flight], bool] = lambda flight: True) -> None:
    """Wait for the chosen collectives, and let go of all that have ended."""
    with lock:
        for flight in [each for each in under_way if chosen(each)]:
            under_way.remove(flight)
            flight.land()
        under_way[:] = [each for each in under_way if not each.landed]
        for tape in tapes.values():
            for buffer, arrivals in list(tape.arrivals.items()):
                for arrival in [each for each in arrivals if each.flight.landed]:
                    _deliver(tape, buffer, arrival)


def make_room() -> None:
    """Called before each collective, so that an error shows even if no result is ever used."""
    overdue = under_way[:-MAX_FLIGHTS]
    land_all(lambda flight: flight.is_done() or (flight.awaited and flight in overdue))


def replace_data(buffer: Buffer, data: torch.Tensor | Failure) -> None:
    """Change what a buffer holds before the pending ops."""
    if buffer.slot >= 0:
        tapes[buffer.ordinal].values[buffer.slot] = data
    if buffer.data is not None:
        buffer.data = data


def _deliver(tape: Tape, buffer: Buffer, arrival: Arrival) -> None:
    arrival.flight.land()
    with HeldInterrupt(), bare_kernels(), no_overrides():
        arrivals = tape.arrivals.get(buffer, [])
        if arrival not in arrivals:
            return  # A signal's handler has read it meanwhile.
        arrivals.remove(arrival)
        if not arrivals:
            del tape.arrivals[buffer]
        data = tape.values[buffer.slot] if buffer.slot >= 0 else buffer.data
        weight_cache.forget([data])
        if arrival.flight.failure is not None:
            replace_data(buffer, arrival.flight.failure)
        elif arrival.staged is not None and not isinstance(data, Failure):
            if isinstance(data, Resident):
                replace_data(buffer, data := bring_home(data, buffer.layout))
            assert isinstance(data, torch.Tensor)
            layout, offset = arrival.window
            layout.window(data, offset).copy_(arrival.staged)
