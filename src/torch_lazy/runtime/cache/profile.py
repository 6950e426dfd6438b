"""What a graph's key leaves out, liveness and numbers, as it has been in the tapes so far."""

import itertools
import operator
from typing import Any

from torch_lazy.trace.program import Program
from torch_lazy.trace.tape import DEAD, Tape


class Profile:
    def __init__(self, program: Program) -> None:
        self.outputs: set[int] = set()
        """Every changed slot that has been live at a cut."""
        self.dead_inputs = set(program.inputs)
        """The inputs that have been dead at every cut."""
        self.varying: set[int] = set()
        """The positions of the numbers that have differed between tapes."""
        self.unlike_compiled: set[int] = set()
        """And of those that differ from what an executable, maybe another process's, holds."""
        self.numbers: list[Any] | None = None
        """The latest tape's."""
        self._changed = program.changed

    def observe(self, tape: Tape) -> None:
        buffers = tape.buffers
        self.outputs.update([i for i in self._changed if buffers[i] is not DEAD and buffers[i]()])
        self.dead_inputs = {slot for slot in self.dead_inputs if buffers[slot]() is None}
        self.varying |= self._differences(tape.numbers)

    def absorb(self, other: "Profile") -> None:
        """For a family. Numbers that differ only between its members may follow from the sizes."""
        self.outputs |= other.outputs
        self.dead_inputs &= other.dead_inputs
        self.varying |= other.varying
        self.unlike_compiled |= other.unlike_compiled

    def _differences(self, numbers: list[Any]) -> set[int]:
        before, self.numbers = self.numbers, list(numbers)
        differ = map(operator.ne, before or (), numbers)
        return set(itertools.compress(itertools.count(), differ))
