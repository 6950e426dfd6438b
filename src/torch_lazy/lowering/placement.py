"""Where a sharded run's buffers lie, and what follows for its graph."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from torch_lazy.graph import Graph
from torch_lazy.graph.sharding import Sharding
from torch_lazy.lowering.lower import Lowered


class Placement(NamedTuple):
    """It is part of the graph's key."""

    mesh: Sharding
    inputs: tuple[tuple[int, Sharding], ...]
    """By slot. The others are replicated."""
    marked: tuple[tuple[int, Sharding], ...]
    """By slot: the live buffers that the user has marked."""


@functools.lru_cache(maxsize=512)
def digest_of(placement: Placement) -> str:
    return hashlib.sha256(repr(placement).encode()).hexdigest()


def placed(lowered: Lowered, placement: Placement) -> Graph:
    """A buffer that is written stays where it was. The compiler places new ones, unless marked."""
    graph, mesh, given = lowered.graph, placement.mesh, dict(placement.inputs)
    inputs = [given.get(slot, mesh) for slot in lowered.input_slots]
    wanted: Mapping[int, Sharding] = dict(zip(lowered.input_slots, inputs, strict=True)) | dict(
        placement.marked
    )
    outputs = [wanted.get(slot) for slot in lowered.output_slots]
    for output, donor in graph.donations.items():
        outputs[output] = outputs[output] or inputs[donor]
    inputs += [mesh] * (len(graph.inputs) - len(inputs))
    outputs += [mesh] * (len(graph.outputs) - len(outputs))
    return dataclasses.replace(
        graph, mesh=mesh, input_shardings=tuple(inputs), output_shardings=tuple(outputs)
    )
