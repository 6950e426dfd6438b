"""What comparing an executable with the interpreter has shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field

SHAPES_TO_CHECK = 2
"""For symbolic sizes: one shape cannot show that the code follows them."""


@dataclass(slots=True)
class Verdict:
    passed: set[tuple[int, ...]] = field(default_factory=set)
    """The values of the symbols in each run that agreed. They are () for fixed sizes."""
    is_wrong: bool = False
    to_leave: frozenset[int] = frozenset()
    """If it is wrong: the instructions that its successor is to leave to PyTorch, if any."""
    waived: set[tuple[int, ...]] = field(default_factory=set)
    """The sizes at which the interpreter ran out of memory. These are not stored."""

    def covers(self, sizes: Sequence[int]) -> bool:
        if len(self.passed) >= SHAPES_TO_CHECK:
            return True
        return (key := tuple(sizes)) in self.passed or key in self.waived
