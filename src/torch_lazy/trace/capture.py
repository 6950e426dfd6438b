"""Recording on stand-in tensors, to learn which ops a function makes. None of them is run."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.trace import source_lines
from torch_lazy.trace.device_state import DeviceState, NotRepeatable, states
from torch_lazy.trace.program import Program
from torch_lazy.trace.storage.buffer import Buffer, Failure, adopt, buffer_of, view_on
from torch_lazy.trace.storage.layout import Layout
from torch_lazy.trace.tape import Tape, lock

_Maker = Callable[[], torch.Tensor]

_NO_DATA = Failure(NotRepeatable, "it needs a tensor's values")


@dataclass(frozen=True, slots=True)
class RandomOp:
    tensor: torch.Tensor
    make: Callable[[], torch.Tensor]
    state: bytes
    """The generator's, before the draw. A checkpoint's recomputation starts from the same one."""
    draw: Callable[[], torch.Tensor]
    """What `make` uploads."""
    is_key: bool
    """Whether it is the two words from which a graph computes its numbers."""


class Capture:
    """What was recorded within `capturing`."""

    def __init__(self, rng_state: Callable[[], torch.Tensor]) -> None:
        self.draws: list[RandomOp] = []
        self.program = Program(())
        self.numbers: list[Any] = []
        self.lines: list[str] = []
        """The user's line for each instruction."""
        self.live: dict[int, Buffer] = {}
        """By slot: the buffers that were still held at the end."""
        self.constants: dict[int, Any] = {}
        """By slot: the data of the inputs that were uploaded meanwhile."""
        self._rng_state = rng_state
        self._expected_state = self._state()
        self._states_agree = True

    def _state(self) -> bytes:
        return bytes(self._rng_state().tolist())

    def draw(self, make: _Maker, draw: _Maker, is_key: bool) -> torch.Tensor:
        state = self._state()
        tensor = make()
        buffer_of(tensor).data = _NO_DATA
        self.draws.append(RandomOp(tensor, make, state, draw, is_key))
        self._states_agree &= state == self._expected_state
        self._expected_state = self._state()
        return tensor

    def made_every_draw(self) -> bool:
        """Whether nothing but `draws` has moved the generator."""
        return self._states_agree and self._state() == self._expected_state


_current: Capture | None = None


def hoisted(draw: _Maker, device: torch.device, is_key: bool = False) -> torch.Tensor:
    """Upload what `draw` gives: a new random tensor on the hardware.

    A captured function's later calls each call `draw` again, so it must hold no lazy tensor.
    """

    def make() -> torch.Tensor:
        drawn = draw()
        states[device.index].note_upload(drawn.nbytes)
        return adopt(drawn, device)

    with lock:
        if _current is not None:
            return _current.draw(make, draw, is_key)
    return make()


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor laid out like this one, on a buffer of its own that has no data."""
    real = buffer_of(tensor)
    storage = Buffer(real.layout, real.device, _NO_DATA).new_storage()
    return view_on(storage, Layout.of(tensor), int(tensor.storage_offset()))


@contextlib.contextmanager
def capturing(state: DeviceState, rng_state: Callable[[], torch.Tensor]) -> Iterator[Capture]:
    """Within this the tape starts empty, and a cut raises. Use no tensor that was made before.

    Other threads wait for the lock, and finalizers and signal handlers wait too.
    """
    global _current
    with lock, HeldInterrupt(), state.capturing() as tape:
        capture = _current = Capture(rng_state)
        try:
            yield capture
        finally:
            _current = None
            _take_from(tape, capture)


def _take_from(tape: Tape, capture: Capture) -> None:
    capture.live, capture.numbers = tape.close(), tape.numbers
    capture.program = program = tape.program()
    signatures = (each.signature for each in program.instructions)
    capture.lines = source_lines.lines_along(tape.root, signatures)
    capture.constants = {slot: data for slot, data in tape.inputs.items() if data is not _NO_DATA}
    for buffer in capture.live.values():
        if buffer.data is None:
            buffer.data = _NO_DATA
