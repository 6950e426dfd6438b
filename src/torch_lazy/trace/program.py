"""A tape's structure, decoded once per key."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch_lazy.trace.layout import Layout
from torch_lazy.trace.signature import Signature


@dataclass(slots=True)
class Instruction:
    signature: Signature
    position: int
    """Where it stands in the tape's code."""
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
        last_user: dict[int, Instruction] = {}
        layouts = self.layouts
        position = numbers = 0
        while position < len(code):
            start, item = position, code[position]
            position += 1
            if isinstance(item, Layout):
                self.inputs.append(len(layouts))
                layouts.append(item)
                continue
            results = range(len(layouts), len(layouts) + len(item.results))
            instruction = Instruction(item, start, [], numbers, results, [])
            for operand in item.operands:
                slot = None
                if isinstance(operand, Layout):
                    slot = code[position]
                    position += 1
                    last_user[slot] = instruction
                instruction.slots.append(slot)
            for slot in results:
                last_user[slot] = instruction
            changed.update(results, instruction.written)
            layouts += item.results
            numbers += len(item.operands)
            self.instructions.append(instruction)
        for slot, instruction in last_user.items():
            instruction.last_uses.append(slot)
        self.changed = sorted(changed)
        """The slots that the program makes or writes."""
        self.default_dtypes = {each.signature.default_dtype for each in self.instructions}

    def producers(self, slots: Iterable[int]) -> list[Instruction]:
        """The instructions that these slots' final contents depend on, in order."""
        needed = set(slots)
        kept = []
        for each in reversed(self.instructions):
            if not needed.isdisjoint([*each.results, *each.written]):
                kept.append(each)
                needed.update(each.slots)
        return kept[::-1]
