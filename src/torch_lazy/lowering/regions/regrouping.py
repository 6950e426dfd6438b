"""Putting an optimizer's ops in the order of its parameters.

It applies one op to every parameter, and then the next. Only parameter by parameter do its updates
repeat with the layers, and fuse.
"""

import collections
import functools
from collections.abc import Sequence

import torch

from torch_lazy.trace.ops.operator import Operator
from torch_lazy.trace.program import Instruction

MIN_OPS = 64
MIN_CHAINS = 4
"""An op that would join this many, such as a clipping factor's, belongs to none of them."""

_COPIES = frozenset({"_to_copy", "copy", "fill", "zero"})


def regrouped(instructions: Sequence[Instruction]) -> list[int]:
    """Their positions, in an order with the same results. No op passes one that can fail."""
    order: list[int] = []
    chains = _Chains()
    for position, each in reversed(list(enumerate(instructions))):
        may_move = _is_pointwise(each.signature.operator) and not each.signature.can_fail
        if not (may_move and chains.add(position, each)):
            order += [*chains.latest_first(), position]
            chains = _Chains()
    return [*order, *chains.latest_first()][::-1]


@functools.cache
def _is_pointwise(operator: Operator) -> bool:
    tags = (operator.functional or operator).op.tags
    return torch.Tag.pointwise in tags or operator.family in _COPIES


class _Chains:
    """Consecutive ops, added from the last back. Two chains share no buffer that changes."""

    def __init__(self) -> None:
        self._followers: dict[int, int] = {}
        """By position: a later op of the same chain. The last one has itself."""
        self._users: dict[int, list[int]] = collections.defaultdict(list)
        self._changed: set[int] = set()

    def add(self, position: int, instruction: Instruction) -> bool:
        changed = {*instruction.results, *instruction.written}
        slots = changed.union(instruction.slots) - {None}
        shared = changed | (slots & self._changed)
        ends = {self._end_of(user) for slot in shared for user in self._users[slot]}
        if len(ends) >= MIN_CHAINS:
            return False
        self._followers.update(dict.fromkeys([position, *ends], max(ends, default=position)))
        self._changed |= changed
        for slot in slots:
            if slot in shared:  # One user now stands for them all.
                self._users[slot].clear()
            self._users[slot].append(position)
        return True

    def latest_first(self) -> list[int]:
        positions = list(self._followers)
        if len(positions) >= MIN_OPS and len(set(map(self._end_of, positions))) >= MIN_CHAINS:
            positions.sort(key=self._end_of, reverse=True)
        return positions

    def _end_of(self, position: int) -> int:
        while self._followers[position] != position:
            position = self._followers[position]
        return position
