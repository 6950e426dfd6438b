"""The buffers that are marked as sharded, and the placement that a run's data gives it."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch_lazy.backends.base import Backend, shards
from torch_lazy.graph.sharding import Sharding
from torch_lazy.lowering.placement import Placement
from torch_lazy.trace.program import Program
from torch_lazy.trace.run import Run
from torch_lazy.trace.storage.buffer import BackendData, Buffer

marks: weakref.WeakKeyDictionary[Buffer, Sharding] = weakref.WeakKeyDictionary()
"""A mark outlasts a stay on the host, as for a checked or a failed run."""

is_in_use = False
"""Set by the first mesh. Until then a cut looks at nothing here."""


def marked_in(run: Run) -> dict[int, Sharding]:
    return {slot: mark for slot, buffer in run.live.items() if (mark := marks.get(buffer))}


def placement_of_run(run: Run, backend: Backend | None) -> Placement | None:
    marked, mesh = marked_in(run), run.tape.hints.mesh
    if mesh is None:
        return placement_of(run.values, marked, None, backend)
    sources = _with_sources(run.tape.program(), marked)
    on_host = (x for x, value in run.values.items() if value.__class__ is not BackendData)
    marked |= {slot: sources[slot] for slot in on_host if slot in sources}
    return placement_of(run.values, marked, mesh, backend)


def placement_of(
    values: Mapping[int, Any], marked: Mapping[int, Sharding], mesh: Sharding | None, backend: Any
) -> Placement | None:
    """None if nothing in the run is on a mesh. `mesh` is that of a mark among its ops."""
    if backend is None or not shards(backend):
        return None
    inputs = {slot: marked.get(slot) or _sharding_of(x, backend) for slot, x in values.items()}
    mesh = next(filter(None, (*marked.values(), mesh, *inputs.values())), None)
    if mesh is None:
        return None
    divided = ((slot, each) for slot, each in sorted(inputs.items()) if each and each.spec)
    return Placement(mesh.replicated, tuple(divided), tuple(sorted(marked.items())))


def _sharding_of(value: Any, backend: Backend) -> Sharding | None:
    is_held = value.__class__ is BackendData and value.backend is backend
    return backend.sharding_of(value.data) if is_held else None


def _with_sources(program: Program, marked: Mapping[int, Sharding]) -> dict[int, Sharding]:
    """Also the inputs that only flow into marked buffers, element by element.

    So the numbers drawn for a new weight go to the devices in pieces.
    """
    wanted, layouts = dict(marked), program.layouts
    for each in reversed(program.instructions):
        operator = each.signature.operator
        if operator.family == "torch_lazy::shard" or operator.may_overwrite(1):
            for target in wanted.keys() & {*each.results, *each.written}:
                alike = (x for x in each.slots if x is not None and layouts[x] is layouts[target])
                wanted |= {slot: wanted[target] for slot in alike if slot not in wanted}
    return wanted
