"""Finding the op behind a backend's fault, by compiling ever smaller runs of a graph's ops."""

import dataclasses
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

from torch_lazy.lowering.plan import Request
from torch_lazy.lowering.subprogram import Subprogram
from torch_lazy.runtime.faults import kind_of
from torch_lazy.trace.program import Program

Positions = Sequence[int]
"""Of instructions in a program, in order."""


@dataclass(frozen=True, slots=True)
class Culprit:
    positions: Positions
    """The fewest ops that showed the fault. The last one is blamed."""
    is_general: bool
    """Whether the backend failed on whatever it was given, so that no op is worth leaving out."""

    @property
    def position(self) -> int:
        return self.positions[-1]


Search = Generator[Positions, bool, Culprit | None]
"""It yields ops to try, and is sent whether they show the fault."""


def search(program: Program, suspects: Positions) -> Search:
    """Gives None if the fault does not show again."""
    if not suspects or not (yield suspects):
        return None
    start, end, has_passed = 0, len(suspects), False
    while end - start > 1:
        middle = (start + end) // 2
        if (yield suspects[start:middle]):
            end = middle
            continue
        has_passed = True
        if (yield suspects[middle:end]):
            start = middle
            continue
        # It takes ops from both halves: move the end in, and then the start.
        short = late = middle
        while end - short > 1:
            cut = (short + end) // 2
            short, end = (short, cut) if (yield suspects[start:cut]) else (cut, end)
        while late - start > 1:
            cut = (start + late) // 2
            start, late = (cut, late) if (yield suspects[cut:end]) else (start, cut)
        break
    if not has_passed:
        blamed = kind_of(program.instructions[suspects[start]])
        others = [i for i, x in enumerate(program.instructions) if kind_of(x) != blamed]
        has_passed = bool(others) and not (yield others[-1:])
    return Culprit(suspects[start:end], is_general=not has_passed)


def complete(steps: Search, shows_fault: Callable[[Positions], bool]) -> Culprit | None:
    try:
        positions = next(steps)
        while True:
            positions = steps.send(shows_fault(positions))
    except StopIteration as stop:
        return stop.value


def part_of(request: Request, positions: Positions) -> tuple[Subprogram, Request]:
    """Some of a request's ops. Their outputs are all that they change for the ops after them."""
    program = request.program
    chosen = set(positions)
    ops = [program.instructions[i] for i in positions]
    needed = set(request.outputs)
    for i, each in enumerate(program.instructions):
        if i > positions[0] and i not in chosen:
            needed.update(each.slots)
    changed = {slot for each in ops for slot in (*each.results, *each.written)}
    subprogram = Subprogram(ops, program.layouts, request.numbers, sorted(changed & needed))
    numbers = [each.first_number + i for each in ops for i in range(len(each.slots))]
    return subprogram, dataclasses.replace(
        request,
        program=subprogram.program,
        numbers=subprogram.numbers,
        varying=frozenset(new for new, old in enumerate(numbers) if old in request.varying),
        outputs=frozenset(subprogram.own_outputs),
        dead_inputs=frozenset(),
        left=frozenset(new for new, old in enumerate(positions) if old in request.left),
        examples=(),
        placement=request.placement and request.placement._replace(inputs=(), marked=()),
    )


def alike(program: Program, lines: Sequence[str], position: int) -> frozenset[int]:
    """An op and its repeats, as in other layers: those of its kind that the same line recorded."""
    kind, line = kind_of(program.instructions[position]), lines[position]
    pairs = enumerate(zip(program.instructions, lines, strict=True))
    return frozenset(i for i, (each, at) in pairs if at == line and kind_of(each) == kind)
