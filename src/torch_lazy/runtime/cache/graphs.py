"""Graphs seen so far, by key, and the families of those that differ only in sizes."""

import collections
import functools
import itertools
import weakref
from typing import Any

from torch_lazy import metrics
from torch_lazy.lowering import templates
from torch_lazy.lowering.placement import Placement
from torch_lazy.lowering.plan import Example
from torch_lazy.lowering.regions.outline import Outline
from torch_lazy.runtime import events
from torch_lazy.runtime.cache.compile_state import CompileState
from torch_lazy.runtime.cache.profile import Profile
from torch_lazy.runtime.execute.runner import Compiled
from torch_lazy.runtime.execute.speed_check import SpeedCheck
from torch_lazy.trace import recorder, source_lines
from torch_lazy.trace.program import Code, Program
from torch_lazy.trace.storage import pool
from torch_lazy.trace.tape import Tape

MAX_GRAPHS = 512
MAX_OPS = 500_000
MAX_EXAMPLES = 12

_BYTES_PER_OP = 50_000
"""What a kernel moves in the time that it takes to call one."""

_new_keys = metrics.counter("UncachedCompile")
_known_keys = metrics.counter("CachedCompile")


class Family:
    """Graphs of one template. Their slots and the positions of their numbers are the same."""

    def __init__(self, program: Program, template: Any, executor_key: str) -> None:
        self.template = template
        self.executor_key = executor_key
        self.profile = Profile(program)
        self.compile_state = CompileState()
        self.compile_states: dict[Any, CompileState] = {}
        self.examples: list[Example] = []
        """The first members, and the latest that nothing compiled would run."""
        self.outline: Outline | None = None

    def observe(self, entry: "Entry") -> None:
        self.profile.absorb(entry.profile)
        if all(each.integers != entry.integers for each in self.examples):
            self.examples.append(Example(entry.integers, entry.profile.numbers or []))
            if len(self.examples) > MAX_EXAMPLES:
                del self.examples[MAX_EXAMPLES // 2]


_families: weakref.WeakValueDictionary[Any, Family] = weakref.WeakValueDictionary()


class Entry:
    """One key, of a whole graph or of a region, and what has been learnt from its tapes."""

    def __init__(
        self,
        program: Program,
        lines: list[str],
        number: int,
        ordinal: int,
        executor_key: str,
        cut_site: str,
        is_region: bool = False,
    ) -> None:
        self.program, self.ordinal, self.cut_site = program, ordinal, cut_site
        self.lines = lines
        """The user's line for each instruction."""
        self.number = number
        """A region has that of the first graph that called it."""
        self.is_region = is_region
        self.placement: Placement | None = None
        """If it runs on a mesh. Its digest is then in the executor's key."""
        self.schedule: Any = None
        """Its regions, once it has run in them."""
        self.misfit: tuple[str, str] | None = None
        """Why the executable did not fit the present tape, and the line to blame."""
        self.speed_check: SpeedCheck | None = None
        """The one that the present run takes part in."""
        self.trial: Any = None
        """The present run's comparison with the interpreter, and the executable in it."""
        self.is_candidate = False
        """Whether a compile could have saved the latest run from the interpreter."""
        self.seconds = 0.0
        """What it has cost to be new: its interpreted runs and its first compile."""
        self.sightings = 0
        self.waited_at = 0
        """The sighting at which the program last waited for its compile, if it has."""
        self.last_used = 0
        self.profile = Profile(program)
        self.compile_state = CompileState()
        self.compile_states: dict[Any, CompileState] = {}
        template, self.integers = templates.split(program)
        key = template, self.ordinal, executor_key
        self.family = _families.get(key) or Family(program, template, executor_key)
        _families[key] = self.family
        self._shared: list[Compiled] = []
        self._sized: list[Compiled] = []

    def executables(self) -> list[Compiled]:
        """Its own, and those of its family's that take its sizes."""
        shared = self.family.compile_state.compiled
        if shared is not self._shared:
            sized = (each.sized_for(self.program, self.integers) for each in reversed(shared))
            self._shared, self._sized = shared, [*filter(None, sized)]
        return self.compile_state.compiled + self._sized

    @functools.cached_property
    def work(self) -> int:
        """A rough measure of its size, to compare the times of a family's members by."""
        return self.program.nbytes + _BYTES_PER_OP * len(self.program.instructions) + 1

    @functools.cached_property
    def reducible_share(self) -> float:
        """Of its work, the part that is not reading inputs such as a decoder's weights."""
        program = self.program
        only_read = set(program.inputs).difference(program.changed)
        return 1 - sum([program.layouts[slot].nbytes for slot in only_read]) / self.work

    @functools.cached_property
    def op_names_hash(self) -> int:
        """Equal for graphs of the same ops, whatever their operands."""
        return hash(tuple(each.signature.operator for each in self.program.instructions))


regions: weakref.WeakValueDictionary[Any, Entry] = weakref.WeakValueDictionary()
"""By key. Graphs share them, and one lasts as long as a graph that calls it."""


def key_of(code: Code, executor_key: str) -> tuple[Any, ...]:
    """Every op, attribute, layout and wire, and which inputs alias: all that the code holds."""
    return executor_key, code


class GraphCache:
    """Bounded in graphs and in ops; the graph that has gone unused longest is dropped first."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], Entry] = {}
        self._ops = 0
        self._dropped = 0
        self._clock = itertools.count()
        self._recent: collections.deque[tuple[Code, Program]] = collections.deque(maxlen=4)

    def __len__(self) -> int:
        return len(self._entries)

    def entries(self) -> list[Entry]:
        """In the order in which they were met."""
        return list(self._entries.values())

    def entry_for(self, tape: Tape, executor_key: str, site: str) -> Entry:
        code = tape.code()
        key = key_of(code, executor_key)
        entry = self._entries.get(key)
        if entry is None:
            _new_keys.value += 1
            program = self._decoded(code)
            lines = source_lines.lines_along(tape.root, (x.signature for x in program.instructions))
            number = events.number_graph()
            entry = Entry(program, lines, number, tape.device.index, executor_key, site)
            events.logger.info("graph %d is new, cut at %s", entry.number, site)
            self._make_room(len(entry.program.instructions))
            self._entries[key] = entry
        else:
            _known_keys.value += 1
        entry.sightings += 1
        entry.last_used = next(self._clock)
        return entry

    def _decoded(self, code: Code) -> Program:
        resized = (program.resized(own, code) for own, program in self._recent)
        program = next(filter(None, resized), None) or Program(code)
        self._recent.appendleft((code, program))
        return program

    def _make_room(self, ops: int) -> None:
        entries = self._entries
        self._ops += ops
        while entries and (len(entries) >= MAX_GRAPHS or self._ops > MAX_OPS):
            key, oldest = min(entries.items(), key=lambda item: item[1].last_used)
            self._ops -= len(oldest.program.instructions)
            del entries[key]
            self._dropped += 1
        # What made the dropped graphs quick to record would otherwise outlast them.
        if 2 * self._dropped > len(entries):
            self._dropped = 0
            recorder.release_signatures()
            pool.forget()
            source_lines.forget()

    def clear(self) -> None:
        self._entries.clear()
        self._recent.clear()
        self._ops = 0
        _families.clear()
        regions.clear()
