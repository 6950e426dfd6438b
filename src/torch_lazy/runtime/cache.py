"""Graphs seen so far, by key, and what has been learnt from the tapes of each."""

import functools
import itertools
from typing import Any

from torch_lazy import metrics
from torch_lazy.backends.base import Backend
from torch_lazy.runtime import journal
from torch_lazy.runtime.compiled import Compiled, same_number
from torch_lazy.trace import sites
from torch_lazy.trace.program import Program
from torch_lazy.trace.tape import Tape

MAX_GRAPHS = 512
MAX_OPS = 500_000

_new_keys = metrics.counter("UncachedCompile")
_known_keys = metrics.counter("CachedCompile")


class Entry:
    """One key. The key leaves out liveness and numbers, so what they have been is kept here."""

    def __init__(self, program: Program, tape: Tape, cut_site: str, number: int) -> None:
        self.program = program
        self.number = number
        self.cut_site = cut_site
        self.lines = sites.lines_along(tape.root, (x.signature for x in program.instructions))
        """The user's line for each instruction."""
        self.misfit: tuple[str, str] | None = None
        """Why the compiled form did not fit the present tape, and the line to blame."""
        self.seconds = 0.0
        """What it has cost to be new: its interpreted runs and its first compile."""
        self.backend_fallbacks: list[tuple[str, str]] = []
        """The name and line of each op that the compiled form leaves to PyTorch."""
        self.sightings = 0
        self.code: list[Any] = []
        """The latest tape's."""
        self._length = len(tape.code)
        self.last_used = 0
        self.outputs: set[int] = set()
        """Every changed slot that has been live at a cut."""
        self.dead_inputs = set(program.inputs)
        """The inputs that have been dead at every cut."""
        self.varying: set[int] = set()
        """The positions of the numbers that have differed between tapes."""
        self._first_numbers = list(tape.numbers)
        self.backend: Backend | None = None
        self.compiled: Compiled | None = None
        self.compiles_left = 0

    @functools.cached_property
    def op_names_hash(self) -> int:
        """Equal for graphs of the same ops, whatever their operands."""
        return hash(tuple(each.signature.operator for each in self.program.instructions))

    def describes(self, tape: Tape) -> bool:
        """False once the tape that this was looked up for has grown or been run."""
        return tape.code is self.code and len(tape.code) == self._length

    def observe(self, tape: Tape) -> bool:
        """Learn from a tape. Gives whether a new compile would differ in more than constants."""
        known = len(self.outputs), len(self.varying)
        buffers = tape.buffers
        self.outputs.update(slot for slot in self.program.changed if buffers[slot]() is not None)
        self.dead_inputs = {slot for slot in self.dead_inputs if buffers[slot]() is None}
        pairs = zip(self._first_numbers, tape.numbers, strict=True)
        self.varying.update(
            i for i, (a, b) in enumerate(pairs) if a is not b and not same_number(a, b)
        )
        return known != (len(self.outputs), len(self.varying))


def key_of(tape: Tape, executor_key: str) -> tuple[Any, ...]:
    """Every op, attribute, layout and wire, and which inputs alias: all that `code` holds."""
    return executor_key, tuple(tape.code)


class GraphCache:
    """Bounded in graphs and in ops; the graph that has gone unused longest is dropped first."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], Entry] = {}
        self._clock = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def entries(self) -> list[Entry]:
        """In the order in which they were met."""
        return list(self._entries.values())

    def entry_for(self, tape: Tape, executor_key: str, site: str) -> Entry:
        key = key_of(tape, executor_key)
        entry = self._entries.get(key)
        if entry is None:
            _new_keys.value += 1
            entry = Entry(Program(tape.code), tape, site, journal.number_graph())
            journal.logger.info("graph %d is new, cut at %s", entry.number, site)
            self._make_room(len(entry.program.instructions))
            self._entries[key] = entry
        else:
            _known_keys.value += 1
        entry.sightings += 1
        entry.code = tape.code
        entry.last_used = next(self._clock)
        return entry

    def _make_room(self, ops: int) -> None:
        entries = self._entries
        ops += sum(len(entry.program.instructions) for entry in entries.values())
        while entries and (len(entries) >= MAX_GRAPHS or ops > MAX_OPS):
            key, oldest = min(entries.items(), key=lambda item: item[1].last_used)
            ops -= len(oldest.program.instructions)
            del entries[key]

    def clear(self) -> None:
        self._entries.clear()
