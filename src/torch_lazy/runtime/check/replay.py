"""Interpreting ops apart from any tape."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from torch_lazy.trace.program import Instruction

Step = Callable[[Instruction, dict[int, Any]], None]
"""Runs an instruction on the values, by slot, and adds its results to them."""


def replay(
    instructions: Sequence[Instruction],
    load: Callable[[int], torch.Tensor],
    step: Step,
    wanted: Collection[int],
) -> Iterator[tuple[int, torch.Tensor]]:
    """Each wanted slot with its final value. No value is held before or after it is needed."""
    last_user = {slot: each for each in instructions for slot in (*each.slots, *each.results)}
    values: dict[int, Any] = {}
    for each in instructions:
        slots = {slot for slot in each.slots if slot is not None}
        values.update((slot, load(slot)) for slot in slots if slot not in values)
        step(each, values)
        for slot in (*slots, *each.results):
            if last_user[slot] is each:
                if slot in wanted:
                    yield slot, values[slot]
                del values[slot]
    yield from ((slot, load(slot)) for slot in wanted if slot not in last_user)
