"""From a program to its compiled form: lower, decompose, split, and compile or load."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from typing import TYPE_CHECKING, Any

from torch_lazy import metrics
from torch_lazy._torch.dispatch import Op
from torch_lazy._torch.modes import no_user_modes
from torch_lazy.backends import topology
from torch_lazy.backends.base import Backend, Executable
from torch_lazy.backends.split import Staged, split
from torch_lazy.config import config
from torch_lazy.graph import Device, Graph
from torch_lazy.runtime import disk_cache
from torch_lazy.runtime.cache import Entry
from torch_lazy.runtime.compiled import Compiled
from torch_lazy.trace.lowering.lower import Lowered, lower
from torch_lazy.trace.operator import operator_for
from torch_lazy.trace.tape import Tape

if TYPE_CHECKING:
    from torch_lazy.runtime.executor import GraphExecutor


def compile_entry(entry: Entry, tape: Tape, backend: Backend, executor: GraphExecutor) -> Compiled:
    numbers = list(tape.numbers)  # Compiling runs finalizers, and one of them might cut.

    def build(graph: Graph) -> Executable:
        return _load_or_compile(graph, backend, executor, executor.graph_key(tape.device))

    with no_user_modes():
        lowered = _lower_for(backend, entry, numbers, tape.device.index, backend.accepts_donations)
        parts = split(lowered.graph, backend)
        if parts == [(lowered.graph, True)]:
            executable = build(lowered.graph)
        else:
            # A stage that raises must leave the inputs whole, so stages take no donations.
            if lowered.graph.donations:
                lowered = _lower_for(backend, entry, numbers, tape.device.index, donate=False)
                parts = split(lowered.graph, backend)
            executable = Staged(lowered.graph, parts, config.backend, backend, build)
    left_over = [node.op for part, supported in parts if not supported for node in part.nodes]
    entry.backend_fallbacks = _lines_of(left_over, entry)
    return Compiled(config.backend, backend, executable, lowered, entry.program, numbers)


def _lines_of(ops: list[Op], entry: Entry) -> list[tuple[str, str]]:
    """Each op's name, with a line that recorded one of its family, or else the cut's."""
    lines = collections.defaultdict(list)
    for each, line in zip(entry.program.instructions, entry.lines, strict=True):
        lines[each.signature.operator.family].append(line)
    turns = {family: itertools.cycle(found) for family, found in lines.items()}
    return [
        (f"aten::{each.name}", next(turns[each.family]) if each.family in turns else entry.cut_site)
        for each in map(operator_for, ops)
    ]


def _lower_for(
    backend: Backend, entry: Entry, numbers: list[Any], ordinal: int, donate: bool
) -> Lowered:
    """The entry's graph on the backend's device, with the decompositions that it wants."""
    # Its tracer takes a second to import.
    from torch_lazy.backends.decompose import decompose

    lowered = lower(entry.program, numbers, entry.varying, entry.outputs, entry.dead_inputs, donate)
    device = topology.hardware_for(backend, ordinal)
    devices = tuple(Device(*each) for each in backend.compilation_devices(device))
    graph = dataclasses.replace(lowered.graph, device=device, devices=devices)
    return dataclasses.replace(lowered, graph=decompose(graph, backend))


def _load_or_compile(
    graph: Graph, backend: Backend, executor: GraphExecutor, executor_key: str
) -> Executable:
    stores = type(backend).serialize is not Backend.serialize
    key = disk_cache.key_for(graph, backend, executor_key) if stores else None
    if key and (payload := disk_cache.load(key)) is not None:
        with contextlib.suppress(Exception):  # An entry that will not load is replaced.
            executable = backend.deserialize(payload, graph)
            metrics.increment("DiskCacheHit")
            return executable
    executable = executor.compile(graph, backend)
    metrics.increment("BackendCompile")
    if not callable(executable):
        raise TypeError(f"backend {config.backend!r} compiled to {executable!r}, not to a callable")
    if key and (payload := backend.serialize(executable)) is not None:
        disk_cache.store(key, payload)
    return executable
