"""All that is pending on one lazy device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar
from weakref import WeakSet

import torch

from torch_lazy.backends import topology
from torch_lazy.memory import allocator, weight_cache
from torch_lazy.trace import source_lines, tape
from torch_lazy.trace.run import Errors, Run, forget_copies
from torch_lazy.trace.storage.buffer import BackendData, Buffer
from torch_lazy.trace.tape import Tape, lock


class NotRepeatable(Exception):
    """A captured function does something that repeating its ops would not do."""


class DeviceState:
    when_full: ClassVar[Callable[["DeviceState"], None]]
    """Cuts, or not, once the tape is over its limit. The device supplies it."""

    def __init__(self, ordinal: int) -> None:
        self.device = torch.device("lazy", ordinal)
        self.tape = Tape(self.device, _make_room)
        self.errors = Errors()
        self.unawaited: WeakSet[BackendData] = WeakSet()
        """Results in a backend that nobody has waited for."""
        self.pending_writes: dict[Buffer, list[Any]] = {}
        """What collectives have yet to write to each buffer."""
        self.is_exporting = False
        """Whether a capture is of real tensors, none of which it may read."""
        self._run: Run | None = None
        self._is_capturing = False

    @property
    def unfinished(self) -> Run | None:
        return None if self._run is None or self._run.is_settled else self._run

    @property
    def has_pending_ops(self) -> bool:
        return bool(self.tape.length or self.unfinished)

    def seal(self) -> Run:
        """The unfinished run, or else the open tape's. Hold the lock, and hold interrupts back."""
        self.refuse_in_capture()
        if self._run is None or self._run.is_settled:
            successor = Tape(self.device, _make_room)
            self._run = Run(self.tape, successor, self.errors, self.unawaited)
            self.tape = successor
            weight_cache.count_run()
        return self._run

    def release_shells(self) -> Tape:
        """The open tape, once it knows which of its results are alive."""
        self.refuse_in_capture()
        self.tape.release_shells()
        return self.tape

    def note_upload(self, nbytes: int) -> None:
        """The tape keeps what its ops read, so a loop over batches must not go on for ever."""
        with lock:
            allocator.release(nbytes)
            if self.tape.length:
                self.tape.hints.uploaded += nbytes
                if self.tape.hints.uploaded > tape.MAX_UPLOADED_BYTES:
                    self.tape.limit = 0

    def exchange(self, a: Buffer, b: Buffer) -> None:
        """Exchange the contents of two buffers, pending or not."""
        other = {a: b, b: a}
        with lock:
            self.release_shells()
            for each in (a, b):
                if each.slot >= 0:
                    self.tape.put(each.slot, other[each])
            a.layout, a.data, a.slot, b.layout, b.data, b.slot = (
                b.layout, b.data, b.slot, a.layout, a.data, a.slot,
            )  # fmt: skip
            if run := self.unfinished:
                run.live.update({slot: other[x] for slot, x in run.live.items() if x in other})
            self.pending_writes = {other.get(x, x): y for x, y in self.pending_writes.items()}

    def for_write(self, buffer: Buffer) -> Any:
        """What a buffer holds before the pending ops, for writing to in place."""
        holder = self._holder(buffer)
        data = buffer.data if holder is None else holder[0][holder[1]]
        forget_copies([data])
        return data

    def replace(self, buffer: Buffer, data: Any) -> None:
        """Change what a buffer holds before the pending ops."""
        if holder := self._holder(buffer):
            holder[0][holder[1]] = data
        if buffer.data is not None:
            buffer.data = data

    def _holder(self, buffer: Buffer) -> tuple[dict[int, Any], int] | None:
        """The values among which the earliest pending op finds it, and its slot there."""
        if run := self.unfinished:
            for slot, each in run.live.items():
                if each is buffer:
                    return run.values, slot
        return (self.tape.inputs, buffer.slot) if buffer.slot >= 0 else None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Tape]:
        """Set aside all that is pending, for a tape that cannot be cut. Hold the lock."""
        aside = self.tape, self._run, self.errors, self._is_capturing
        try:
            self.tape = Tape(self.device, _make_room, source_lines.Branch())
            self._run, self.errors, self._is_capturing = None, Errors(), True
            yield self.tape
        finally:
            self.tape, self._run, self.errors, self._is_capturing = aside

    def refuse_in_capture(self) -> None:
        if self._is_capturing:
            raise NotRepeatable("it has an op that cannot be recorded, or needs a tensor's values")


class _States(dict[int, DeviceState]):
    def __missing__(self, ordinal: int) -> DeviceState:
        return self.setdefault(ordinal, DeviceState(ordinal))


states = _States()
"""By ordinal."""


def state_for(device: torch.device) -> DeviceState:
    return states[topology.check_ordinal(device)]


def _make_room(ordinal: int) -> Tape:
    state = states[ordinal]
    if state.tape.length > state.tape.limit:
        DeviceState.when_full(state)
    return state.tape
