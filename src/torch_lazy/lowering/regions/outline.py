"""A program as a sequence of calls. All the programs of one shape template can share it."""

from dataclasses import dataclass

from torch_lazy.lowering.regions.regrouping import regrouped
from torch_lazy.lowering.regions.repeats import piece_ends
from torch_lazy.trace.program import Program, encode


@dataclass(frozen=True, slots=True)
class Call:
    """Some consecutive ops, which have their own slots and numbers as a program of their own."""

    start: int
    end: int
    """In the outline's order."""
    wiring: int
    """Equal for calls whose ops have the same own slots."""
    slots: list[int]
    """The whole program's, by own slot."""
    inputs: list[int]
    handed_on: list[int]
    """The own slots that a later call uses."""
    numbers: list[int]
    """The positions of its numbers among the tape's."""
    input_slots: list[int]
    """The whole program's, for each of `inputs`."""


class Outline:
    def __init__(self, program: Program) -> None:
        self.order = regrouped(program.instructions)
        """The positions of the program's instructions, as they are to run."""
        self.unmoved = next((i for i, x in enumerate(self.order) if i != x), len(self.order))
        """Up to here that is the order in which they were recorded."""
        self.calls: list[Call] = []
        instructions = [program.instructions[i] for i in self.order]
        last_use = {slot: i for i, x in enumerate(instructions) for slot in (*x.slots, *x.results)}
        wirings: dict[tuple[int, ...], int] = {}
        ends = piece_ends(instructions, program.layouts)
        for start, end in zip([0, *ends], ends, strict=False):
            ops = instructions[start:end]
            own = encode(ops, program.layouts, ())[1]
            wiring = tuple([own[slot] for each in ops for slot in each.slots if slot is not None])
            made = {slot for each in ops for slot in each.results}
            call = Call(
                start,
                end,
                wirings.setdefault(wiring, len(wirings)),
                slots=list(own),
                inputs=[i for slot, i in own.items() if slot not in made],
                handed_on=[i for slot, i in own.items() if last_use[slot] >= end],
                numbers=[each.first_number + i for each in ops for i in range(len(each.slots))],
                input_slots=[slot for slot in own if slot not in made],
            )
            self.calls.append(call)
