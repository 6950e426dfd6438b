"""Leaving chosen tensors out of a cut. Their ops are recorded again, on copies of their inputs."""

import contextlib
from collections.abc import Callable, Iterator

from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.runtime.execute import futures
from torch_lazy.runtime.execute.backend_data import host_copy
from torch_lazy.trace.device_state import DeviceState
from torch_lazy.trace.storage.buffer import Buffer
from torch_lazy.trace.storage.pool import Shell


@contextlib.contextmanager
def postponing(state: DeviceState, wanted: Callable[[Buffer], bool]) -> Iterator[None]:
    """Within this, a cut treats the new results that are not `wanted` as dead."""
    futures.wait_for_inputs(state)
    tape = state.release_shells()
    program, live = tape.program(), tape.live()
    # What rests on ops that were postponed before runs now, or the tape could grow for ever.
    due: set[int] = set()
    for i, each in enumerate(program.instructions):
        if i < tape.hints.postponed or not due.isdisjoint(each.slots):
            due.update(each.results, each.written)
    results = (slot for each in program.instructions for slot in each.results if slot not in due)
    left_out = {slot: live[slot] for slot in results if slot in live and not wanted(live[slot])}
    if not left_out or state.unfinished:
        yield
        return

    instructions = program.producers(left_out)
    needed = {slot for each in instructions for slot in each.slots}
    numbers = tape.numbers
    with bare_kernels(), no_overrides():
        inputs = {x: program.layouts[x] for x in tape.inputs if x in needed}
        copies = {x: host_copy(tape.inputs[x], layout) for x, layout in inputs.items()}
        buffers = {x: Buffer(layout, tape.device, copies[x]) for x, layout in inputs.items()}
    for slot, buffer in left_out.items():
        tape.put(slot, None)
        buffer.slot = -1
    try:
        yield
    finally:
        held = []  # So that the exchanges find their buffers alive.
        for each in instructions:
            shells = [Shell(program.layouts[slot], tape.device, None) for slot in each.results]
            buffers.update(zip(each.results, (shell.buffer for shell in shells), strict=True))
            held += [shell.tensor.data for shell in shells]
            own = each.numbers_in(numbers)
            state.tape.append(
                each.signature, [buffers.get(slot) for slot in each.slots], own, shells
            )
        for slot, buffer in left_out.items():
            state.exchange(buffer, buffers[slot])
        state.tape.hints.postponed = len(instructions)
