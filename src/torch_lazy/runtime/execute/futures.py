"""Data that other processes are still sending, and waiting for it only when it is used.

A collective starts at its call and becomes a `Future`. Each view that it writes is a `PendingWrite`
on its buffer. Ops on that buffer are recorded as usual, and the cut or the read that first touches
the view waits. Other parts of the buffer do not, since the sender may be waiting for them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.interrupts import HeldInterrupt, new_lock
from torch_lazy.runtime import events
from torch_lazy.runtime.execute.backend_data import copy_to_host
from torch_lazy.trace.device_state import DeviceState, states
from torch_lazy.trace.storage.buffer import BackendData, Buffer, Failure
from torch_lazy.trace.storage.layout import Layout
from torch_lazy.trace.tape import lock

MAX_OUTSTANDING = 64
"""How far a program that never uses its collectives' results may run ahead of them."""

View: TypeAlias = tuple[Layout, int]
"""A layout and an offset."""


class Future:
    """A transfer that has started."""

    def __init__(
        self, origin: str, wait: Callable[..., object], is_done: Callable[[], bool]
    ) -> None:
        self._origin = origin
        self._wait: Callable[..., object] | None = wait
        self._is_done = is_done
        self._waiting = new_lock()
        self.awaited = False
        """Whether the program has asked to wait for it."""
        self.failure: Failure | None = None

    @property
    def has_ended(self) -> bool:
        return self._wait is None

    def is_done(self) -> bool:
        return self.has_ended or self._is_done()

    def wait(self, *timeout: object) -> None:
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
class PendingWrite:
    future: Future
    view: View
    staged: torch.Tensor | None
    """Where the future puts the view's data, or None if that is the buffer's own memory."""

    def overlaps(self, views: Iterable[View]) -> bool:
        start, end = _byte_range(self.view)
        return any(max(start, a) < min(end, b) for a, b in map(_byte_range, views))


def _byte_range(view: View) -> tuple[int, int]:
    layout, offset = view
    start = offset * layout.dtype.itemsize
    return start, start + layout.nbytes


outstanding: list[Future] = []
"""The collectives that have not been seen to end, oldest first."""


def wait_for_buffer(buffer: Buffer, views: list[View] | None = None) -> None:
    """Wait for what is on its way to these views of a buffer, or to any part of it."""
    state = states[buffer.ordinal]
    for write in list(state.pending_writes.get(buffer, ())):
        # Two futures never write the same bytes, so their order does not matter.
        if views is None or write.staged is None or write.overlaps(views):
            _deliver(state, buffer, write)


def wait_for_inputs(state: DeviceState) -> None:
    """Wait for the data that the pending ops touch."""
    used = {buffer.slot: buffer for buffer in state.pending_writes if buffer.slot >= 0}
    views: dict[int, list[View]] = {slot: [] for slot in used}
    if any(each.staged is not None for x in used.values() for each in state.pending_writes[x]):
        for each in state.tape.program().instructions:
            offsets = each.numbers_in(state.tape.numbers)
            operands = zip(each.slots, each.signature.operands, offsets, strict=True)
            for slot, layout, offset in operands:
                if slot in views:
                    views[slot].append((layout, offset))
    for slot, buffer in used.items():
        wait_for_buffer(buffer, views[slot])


def wait_for_all(chosen: Callable[[Future], bool] = lambda future: True) -> None:
    """Wait for the chosen collectives, and let go of all that have ended."""
    with lock:
        for future in [each for each in outstanding if chosen(each)]:
            outstanding.remove(future)
            future.wait()
        outstanding[:] = [each for each in outstanding if not each.has_ended]
        for state in states.values():
            for buffer, pending_writes in list(state.pending_writes.items()):
                for write in [each for each in pending_writes if each.future.has_ended]:
                    _deliver(state, buffer, write)


def make_room() -> None:
    """Called before each collective, so that an error shows even if no result is ever used."""
    overdue = outstanding[:-MAX_OUTSTANDING]
    wait_for_all(lambda future: future.is_done() or (future.awaited and future in overdue))


def _deliver(state: DeviceState, buffer: Buffer, write: PendingWrite) -> None:
    write.future.wait()
    with HeldInterrupt(), bare_kernels(), no_overrides():
        pending_writes = state.pending_writes.get(buffer, [])
        if write not in pending_writes:
            return  # A signal's handler has read it meanwhile.
        pending_writes.remove(write)
        if not pending_writes:
            del state.pending_writes[buffer]
        data = state.for_write(buffer)
        if write.future.failure is not None:
            state.replace(buffer, write.future.failure)
        elif write.staged is not None and not isinstance(data, Failure):
            if isinstance(data, BackendData):
                state.replace(buffer, data := copy_to_host(data, buffer.layout))
            assert isinstance(data, torch.Tensor)
            layout, offset = write.view
            layout.view(data, offset).copy_(write.staged)
