"""The pending ops behind chosen tensors, taken without cutting the tape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy._torch.modes import no_user_modes
from torch_lazy.backends.registry import current_backend
from torch_lazy.graph import Graph
from torch_lazy.graph.dot import to_dot
from torch_lazy.graph.passes.partition import partition
from torch_lazy.lowering.subprogram import Subprogram
from torch_lazy.runtime import cuts, events, executor
from torch_lazy.runtime.execute import futures
from torch_lazy.trace.device_state import states
from torch_lazy.trace.storage.buffer import Buffer, buffer_of, is_lazy
from torch_lazy.trace.tape import lock


@dataclass(frozen=True, slots=True)
class Pending:
    subprogram: Subprogram
    """Its outputs are the tensors' buffers, in order."""
    device: torch.device
    buffers: list[Buffer | None]
    """For each of its inputs, the buffer if that is still alive."""
    data: list[Any]
    """For each of its inputs, what the buffer held before the pending ops. It is not a copy."""


def pending_for(tensors: Sequence[torch.Tensor]) -> Pending:
    for tensor in tensors:
        if not is_lazy(tensor):
            what = f"on {tensor.device}" if isinstance(tensor, torch.Tensor) else repr(tensor)
            raise RuntimeError(f"an argument is not a lazy tensor: it is {what}")
    devices = {tensor.device for tensor in tensors} or {torch.device("lazy", 0)}
    if len(devices) > 1:
        raise RuntimeError(
            f"the tensors must be on one device, but are on {sorted(map(str, devices))}"
        )
    (device,) = devices
    state = states[device.index]
    with lock:
        cuts.wait_for_run(state)
        if state.unfinished:
            executor.cut(state, events.SYNCHRONIZE)
        futures.wait_for_inputs(state)
        for tensor in tensors:
            futures.wait_for_buffer(buffer_of(tensor))
        tape = state.release_shells()
        program, buffers = tape.program(), tape.live()
        layouts, data = list(program.layouts), dict(tape.inputs)
        slots: dict[Buffer, int] = {}
        for buffer in map(buffer_of, tensors):
            if slots.setdefault(buffer, buffer.slot) < 0:
                slots[buffer] = len(layouts)
                data[len(layouts)], buffers[len(layouts)] = buffer.data, buffer
                layouts.append(buffer.layout)
        outputs = [slots[buffer_of(tensor)] for tensor in tensors]
        subprogram = Subprogram(program.producers(outputs), layouts, tape.numbers, outputs)
    inputs = subprogram.inputs
    return Pending(subprogram, device, [*map(buffers.get, inputs)], [data[i] for i in inputs])


def graph_text(subprogram: Subprogram, format: str) -> str:
    """The graph as "text", as "dot", or as the current "backend" would see it."""
    # Its tracer takes a second to import.
    from torch_lazy.graph.passes.decompose import decompose

    with no_user_modes():
        graph: Graph = subprogram.graph()
        backend = current_backend()
        if format == "dot":
            return to_dot(graph)
        if format == "text" or backend is None:
            return str(graph)
        graph = decompose(graph, backend.decompositions(), backend.supports)
        parts = partition(graph, backend.supports)
        return "\n".join(
            backend.text(part) if supported else str(part) for part, supported in parts
        )
