"""Leaving chosen tensors out of a cut. Their ops are recorded again, on copies of their inputs."""

import contextlib
from collections.abc import Callable, Iterator

from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.runtime.execute import futures
from torch_lazy.runtime.execute.backend_data import host_copy
from torch_lazy.trace.program import Program
from torch_lazy.trace.storage.buffer import Buffer
from torch_lazy.trace.storage.pool import Shell
from torch_lazy.trace.tape import DEAD, Tape


@contextlib.contextmanager
def postponing(tape: Tape, wanted: Callable[[Buffer], bool]) -> Iterator[None]:
    """Within this, a cut treats the new results that are not `wanted` as dead."""
    futures.wait_for_inputs(tape)
    tape.release_shells()
    program = Program(tape.code)
    # What rests on ops that were postponed before runs now, or the tape could grow for ever.
    due: set[int] = set()
    for i, each in enumerate(program.instructions):
        if i < tape.replayed or not due.isdisjoint(each.slots):
            due.update(each.results, each.written)
    results = (slot for each in program.instructions for slot in each.results if slot not in due)
    left_out = {
        slot: buffer
        for slot in results
        if (buffer := tape.buffers[slot]()) is not None and not wanted(buffer)
    }
    if not left_out or tape.done:
        yield
        return

    instructions = program.producers(left_out)
    needed = {slot for each in instructions for slot in each.slots}
    numbers = tape.numbers
    with bare_kernels(), no_overrides():
        buffers = {
            slot: Buffer(
                program.layouts[slot], tape.device, host_copy(value, program.layouts[slot])
            )
            for slot, value in tape.values.items()
            if slot in needed
        }
    for slot, buffer in left_out.items():
        tape.buffers[slot], buffer.slot = DEAD, -1
    try:
        yield
    finally:
        held = []  # So that the exchanges find their buffers alive.
        for each in instructions:
            shells = [Shell(program.layouts[slot], tape.device, None) for slot in each.results]
            buffers.update(zip(each.results, (shell.buffer for shell in shells), strict=True))
            held += [shell.tensor.data for shell in shells]
            own = each.numbers_in(numbers)
            tape.append(each.signature, [buffers.get(slot) for slot in each.slots], own, shells)
        for slot, buffer in left_out.items():
            tape.exchange(buffer, buffers[slot])
        tape.replayed = len(instructions)
