"""A large graph as calls of regions, each of which is an entry of its own."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch_lazy.lowering.placement import Placement, digest_of
from torch_lazy.lowering.regions import repeats
from torch_lazy.lowering.regions.outline import Call, Outline
from torch_lazy.runtime.cache.graphs import Entry, key_of, regions
from torch_lazy.runtime.execute.part import Kept, Part
from torch_lazy.trace.program import Program, encode
from torch_lazy.trace.run import Run

_signature_of = operator.attrgetter("signature")


class Schedule:
    def __init__(self, entry: Entry, outline: Outline) -> None:
        self.outline = outline
        self._program = entry.program
        self.calls: list[tuple[Call, Entry]] = []
        """In order, each with its region."""
        self.regions: dict[Entry, list[int]] = {}
        """The positions of each one's calls."""
        instructions, layouts = entry.program.instructions, entry.program.layouts
        signatures = [*map(_signature_of, map(instructions.__getitem__, outline.order))]
        known: dict[Any, Entry] = {}
        for position, call in enumerate(outline.calls):
            inputs = [layouts[slot] for slot in call.input_slots]
            likeness = call.wiring, *signatures[call.start : call.end], *inputs
            if (region := known.get(likeness)) is None:
                region = known[likeness] = _region_for(entry, outline.order[call.start : call.end])
            self.calls.append((call, region))
            self.regions.setdefault(region, []).append(position)
        self.distinct_ops = sum(len(each.program.instructions) for each in self.regions)
        moved = (instructions[x] for i, x in enumerate(outline.order) if i != x)
        self.moved_bytes = sum(x.nbytes for each in moved for x in each.signature.results)
        """What the ops that run out of their recorded order allocate."""
        self.placed: dict[tuple[Entry, Placement], Entry] = {}
        """On a mesh, each region is compiled for the placements that its calls prove to have."""
        self._live: set[int] = set()
        self._kept: list[Kept] = []

    def parts_of(self, run: Run) -> list[Part]:
        """One for each call."""
        if not self._kept or run.live.keys() != self._live:
            self._live, self._kept = set(run.live), [Kept(call, run) for call, _ in self.calls]
        return list(map(Part, itertools.repeat(run), self.outline.calls, self._kept))

    def entries(self) -> list[Entry]:
        return [*self.regions, *self.placed.values()]

    def placed_region(self, region: Entry, placement: Placement) -> Entry:
        if (region, placement) not in self.placed:
            key = region, placement
            if (own := regions.get(key)) is None:
                executor_key = region.family.executor_key + digest_of(placement)
                place = region.number, region.ordinal, executor_key, region.cut_site
                own = regions[key] = Entry(region.program, region.lines, *place, is_region=True)
                own.placement = placement
            self.placed[key] = own
        return self.placed[region, placement]

    @functools.cached_property
    def program(self) -> Program:
        """The graph's ops in the order of the calls, for the interpreter."""
        return self._program.in_order(self.outline.order)


def schedule_of(entry: Entry) -> Schedule | None:
    """None for a graph that is small enough to be one region."""
    if entry.schedule is None and len(entry.program.instructions) > 2 * repeats.MAX_OPS:
        family = entry.family
        family.outline = family.outline or Outline(entry.program)
        entry.schedule = Schedule(entry, family.outline)
    return entry.schedule


def _region_for(entry: Entry, positions: Sequence[int]) -> Entry:
    program, executor_key = entry.program, entry.family.executor_key
    if entry.placement:
        executor_key = executor_key.removesuffix(digest_of(entry.placement))
    code = encode([program.instructions[i] for i in positions], program.layouts, ())[0]
    key = key_of(code, executor_key)
    if (region := regions.get(key)) is None:
        lines = [entry.lines[i] for i in positions]
        place = entry.number, entry.ordinal, executor_key, entry.cut_site
        region = regions[key] = Entry(Program(code), lines, *place, is_region=True)
    return region
