"""What a graph's key leaves out, liveness and numbers, as it has been in the tapes so far."""

import itertools
import operator
from typing import Any

from torch_lazy.trace.program import Program
from torch_lazy.trace.run import Run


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

    def observe(self, run: Run) -> None:
        self.outputs.update(filter(run.live.__contains__, self._changed))
        self.dead_inputs.difference_update(run.live)
        self.varying |= self._differences(run.numbers)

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
