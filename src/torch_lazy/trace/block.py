"""A run of ops that stands on the tape as one entry."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import torch

from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.storage.buffer import Buffer
from torch_lazy.trace.storage.layout import Layout

Step: TypeAlias = tuple[Signature, tuple[Any, ...]]
"""An op, and for each operand its slot, or None if it is no tensor."""


class Block:
    """On the tape it is followed by its inputs' slots and its padding. Its results take new slots.

    Its own slots count the inputs first and then the results. Equal blocks are the same object,
    since the graph's key compares them by identity.
    """

    __slots__ = ("__weakref__", "input_count", "padding", "results", "steps", "written")

    def __init__(self, input_count: int, steps: tuple[Step, ...]) -> None:
        self.input_count = input_count
        self.steps = steps
        self.results = [layout for signature, _ in steps for layout in signature.results]
        written = {slots[i] for signature, slots in steps for i in signature.written}
        self.written = sorted(slot for slot in written if slot < input_count)
        """The inputs that it writes."""
        length = sum(1 + len(slots) - slots.count(None) for _, slots in steps)
        self.padding = [0] * (length - 1 - input_count)
        """It takes as much of the tape as its ops would, since a tape's limit is on that length."""


_blocks: WeakValueDictionary[tuple[int, tuple[Step, ...]], Block] = WeakValueDictionary()


def block_for(input_count: int, steps: Iterable[Step]) -> Block:
    key = input_count, tuple(steps)
    return _blocks.setdefault(key, Block(*key))


class Kept:
    """Results of one block's call that only a later block will read, such as saved activations.

    They have no tensors, and no buffers either unless the tape is cut while this is alive.
    """

    __slots__ = ("__weakref__", "buffers", "first_slot", "layouts", "places")

    def __init__(self, places: Sequence[int], layouts: Sequence[Layout]) -> None:
        self.places = places
        """Which of the block's results they are."""
        self.layouts = layouts
        """Of all the block's results."""
        self.first_slot = -1
        """Of the block's first result."""
        self.buffers: dict[int, Buffer] | None = None
        """By place."""

    def make_buffers(self, device: torch.device) -> Iterable[Buffer]:
        """Gives those that are new."""
        if self.buffers is not None:
            return ()
        buffers = {place: Buffer(self.layouts[place], device) for place in self.places}
        for place, buffer in buffers.items():
            buffer.slot = self.first_slot + place
        self.buffers = buffers
        return buffers.values()
