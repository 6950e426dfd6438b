"""A tape's structure, decoded once per key."""

import copy
import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, count, islice
from operator import ne
from typing import Any, TypeAlias

from torch_lazy.trace.block import Block
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.storage.layout import Layout

Code: TypeAlias = tuple[Any, ...]
"""A tape's ops, encoded. Only `Tape` and this file look inside.

For an input it has its layout; for an op, its signature and then the slot of each tensor operand. A
`Block` stands for many ops. Inputs and results take slots in order of appearance.
"""


@dataclass(slots=True)
class Instruction:
    signature: Signature
    slots: list[Any]
    """For each operand, its buffer's slot, or None if it is no tensor."""
    first_number: int
    """Where its operands' numbers start in the tape's."""
    results: range
    """The slots of its new results."""
    last_uses: list[int]
    """The slots that no later instruction touches."""

    @property
    def written(self) -> list[int]:
        return [self.slots[i] for i in self.signature.written]

    def numbers_in(self, numbers: Sequence[Any]) -> Sequence[Any]:
        """Its own among a tape's numbers: one for each operand."""
        return numbers[self.first_number : self.first_number + len(self.slots)]


class Program:
    """What all tapes with the same key have in common."""

    def __init__(self, code: Sequence[Any]) -> None:
        self.instructions: list[Instruction] = []
        self.layouts: list[Layout] = []
        """By slot."""
        self.inputs: list[int] = []
        changed: set[int] = set()
        layouts = self.layouts
        numbers = 0
        for signature, slots in self._decode(iter(code)):
            results = range(len(layouts), len(layouts) + len(signature.results))
            instruction = Instruction(signature, slots, numbers, results, [])
            changed.update(results, instruction.written)
            layouts += signature.results
            numbers += len(slots)
            self.instructions.append(instruction)
        _note_last_uses(self.instructions)
        self.changed = sorted(changed)
        """The slots that the program makes or writes."""
        self._places: dict[int, int] = {}
        self.default_dtypes = {each.signature.default_dtype for each in self.instructions}
        self.flags = {each.signature.flags for each in self.instructions}
        """A tape is cut before a flag changes, so only a change in mid-cut can make it two."""

    @functools.cached_property
    def nbytes(self) -> int:
        """Of all its buffers together."""
        return sum([layout.nbytes for layout in self.layouts])

    def _decode(self, items: Iterator[Any]) -> Iterator[tuple[Signature, list[Any]]]:
        """Each op and its operands' slots, with blocks spelled out. It notes the inputs too."""
        for item in items:
            first = len(self.layouts)
            if isinstance(item, Layout):
                self.inputs.append(first)
                self.layouts.append(item)
            elif isinstance(item, Block):
                outer = [*islice(items, item.input_count), *range(first, first + len(item.results))]
                deque(islice(items, len(item.padding)), maxlen=0)
                for signature, slots in item.steps:
                    yield signature, [None if slot is None else outer[slot] for slot in slots]
            else:
                yield item, [next(items) if isinstance(x, Layout) else None for x in item.operands]

    def resized(self, own: Code, code: Code) -> "Program | None":
        """The program of `code`, if that differs from this one's `own` only in layouts.

        A new length changes few of a decoder's ops, so the two share most of their instructions.
        """
        if len(own) != len(code):
            return None
        result = copy.copy(self)
        result.instructions, result.layouts = list(self.instructions), list(self.layouts)
        vars(result).pop("nbytes", None)
        places = result._places = self._places = self._places or _places_in(own)
        for position in compress(count(), map(ne, own, code)):
            old, new = own[position], code[position]
            if old.__class__ is Layout and new.__class__ is Layout:
                result.layouts[places[position]] = new
            elif old.__class__ is Signature and new.__class__ is Signature and _alike(old, new):
                each = self.instructions[places[position]]
                rest = each.slots, each.first_number, each.results, each.last_uses
                result.instructions[places[position]] = Instruction(new, *rest)
                result.layouts[each.results.start : each.results.stop] = new.results
            else:
                return None
        return result

    def in_order(self, positions: Iterable[int]) -> "Program":
        """The same ops, slots and numbers, with the instructions in another order."""
        ordered = map(self.instructions.__getitem__, positions)
        result = copy.copy(self)
        result.instructions = [
            Instruction(x.signature, x.slots, x.first_number, x.results, []) for x in ordered
        ]
        _note_last_uses(result.instructions)
        return result

    def producers(self, slots: Iterable[int], before: int | None = None) -> list[Instruction]:
        """The instructions that these slots depend on, at the end or `before` an instruction."""
        needed = set(slots)
        kept = []
        for each in reversed(self.instructions[:before]):
            if not needed.isdisjoint([*each.results, *each.written]):
                kept.append(each)
                needed.update(each.slots)
        return kept[::-1]


def _alike(a: Signature, b: Signature) -> bool:
    """Whether they take and write slots in the same way, and under the same settings."""
    return (
        (a.default_dtype, a.flags, a.written) == (b.default_dtype, b.flags, b.written)
        and len(a.results) == len(b.results)
        and [*map(type, a.operands)] == [*map(type, b.operands)]
    )


def _places_in(code: Code) -> dict[int, int]:
    """By position in the code: an input's slot, or an op's position among the instructions."""
    places, slots, instructions = {}, 0, 0
    for position, item in enumerate(code):
        if item.__class__ is Layout:
            places[position], slots = slots, slots + 1
        elif item.__class__ is not int:
            places[position] = instructions
            slots += len(item.results)
            instructions += len(item.steps) if item.__class__ is Block else 1
    return places


def _note_last_uses(instructions: list[Instruction]) -> None:
    last_user = {slot: each for each in instructions for slot in (*each.slots, *each.results)}
    last_user.pop(None, None)
    for slot, each in last_user.items():
        each.last_uses.append(slot)


def encode(
    instructions: Iterable[Instruction], layouts: Sequence[Layout], outputs: Iterable[int]
) -> tuple[Code, dict[int, int]]:
    """Some ops on their own, and the new slot for each old one. What they lack is an input."""
    code: list[Any] = []
    slots: dict[int, int] = {}

    def slot_for(old: int) -> int:
        if old not in slots:
            slots[old] = len(slots)
            code.append(layouts[old])
        return slots[old]

    for each in instructions:
        operands = [slot_for(slot) for slot in each.slots if slot is not None]
        code += [each.signature, *operands]
        for slot in each.results:
            slots[slot] = len(slots)
    for slot in outputs:
        slot_for(slot)
    return tuple(code), slots
