"""A sealed tape, from its cut until its buffers have their values."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from torch_lazy.memory import hardware, mirrors, weight_cache
from torch_lazy.trace.program import Program
from torch_lazy.trace.storage.buffer import BackendData, Buffer, Failure
from torch_lazy.trace.tape import Tape

IN_FLIGHT = Failure(RuntimeError, "this tensor's run has not finished")
"""A result's data meanwhile. None would not tell whether a later op has written it too."""


@dataclass(slots=True)
class Errors:
    unraised: dict[threading.Thread, Failure] = field(default_factory=dict)
    """Each thread's first failure since it last read or waited."""
    stale: WeakKeyDictionary[Buffer, Failure] = field(default_factory=WeakKeyDictionary)
    """Buffers that lost a write to such a failure, in the present optimizer step."""


def forget_copies(data: Iterable[Any]) -> None:
    """Of what is about to be written: on a GPU its mirrors, and on the CPU its packed forms."""
    (mirrors if hardware.on_gpu else weight_cache).forget(data)


class Run:
    """It may be left unfinished, by an interrupt or in flight. Recording then goes on."""

    def __init__(
        self, tape: Tape, successor: Tape, errors: Errors, unawaited: WeakSet[BackendData]
    ) -> None:
        self.tape = tape
        self.live = tape.close()
        """By slot: the buffers that were alive at the cut. No other slot's value need be stored."""
        self.numbers = tape.numbers
        self.values = tape.inputs
        """By slot: the inputs' data, and then the results."""
        self.done = 0
        """How many ops the interpreter has run."""
        self.reordered: Program | None = None
        """Set once `done` counts in another order than the recorded one."""
        self.is_settled = False
        self.in_flight: Callable[[], object] | None = None
        """Set while an executable that has returned may still be running. It finishes the run."""
        self.errors = errors
        self.unawaited = unawaited
        self._successor = successor

    def leave_in_flight(self, finish: Callable[[], object]) -> None:
        self.in_flight = finish
        for buffer in self.live.values():
            if buffer.data is None and buffer.slot < 0:
                buffer.data = IN_FLIGHT

    def has_poisoned_input(self) -> bool:
        return bool(self.errors.stale) or Failure in map(type, self.values.values())

    def for_write(self, slots: Iterable[int]) -> dict[int, Any]:
        """The values, for writing to these slots in place."""
        forget_copies(map(self.values.get, slots))
        return self.values

    def drop_dead(self) -> None:
        """Let go of the buffers that have lost their tensors since the cut, and have no new use."""
        for slot in list(self.live):
            if slot in self.live and self.live[slot].slot < 0:
                reference = ref(self.live.pop(slot))
                if (buffer := reference()) is not None:
                    self.live[slot] = buffer

    def settle(self) -> None:
        """Hand each live buffer its value."""
        values = self.values
        for slot, buffer in self.live.items():
            if buffer.slot < 0:
                buffer.data = values[slot]
            else:  # Ops have been recorded on it meanwhile.
                self._successor.inputs[buffer.slot] = values[slot]
                if buffer.data is not None:
                    buffer.data = values[slot]
        self.is_settled, self.live = True, {}
        values.clear()
