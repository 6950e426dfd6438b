"""Results that an exported call has kept, as in a cache, get the values of a real call."""

import weakref
from collections.abc import Collection
from typing import Any

from torch_lazy._torch.modes import bare_kernels, no_user_modes
from torch_lazy.device import module
from torch_lazy.runtime.execute.backend_data import host_copy
from torch_lazy.runtime.execute.interpreter import run_instruction
from torch_lazy.trace.capture import Capture
from torch_lazy.trace.storage.buffer import Buffer, Failure, buffer_of
from torch_lazy.trace.tape import lock


def compute_kept_results(capture: Capture, earlier: Collection[Buffer]) -> None:
    """`earlier` are the buffers from before the call. The capture lets go of all of them."""
    draws = {buffer_of(each.tensor): each for each in capture.draws}
    drawn = {slot: draws[x] for slot, x in capture.live.items() if x in draws}
    held = {slot: weakref.ref(x) for slot, x in capture.live.items() if x not in earlier}
    capture.live.clear()
    program = capture.program
    kept = {slot: x for slot in program.changed if slot in held and (x := held[slot]())}
    if not kept:
        return
    instructions, generator = program.producers(kept), module.get_rng_state()
    read = {slot for each in instructions for slot in each.slots}
    values: dict[int, Any] = {}
    with lock, no_user_modes(), bare_kernels():
        try:
            inputs = capture.constants | {k: buffer_of(x.make()).data for k, x in drawn.items()}
            values = {k: host_copy(x, program.layouts[k]) for k, x in inputs.items() if k in read}
            for each in instructions:
                run_instruction(each, program.layouts, values, capture.numbers)
        except Exception as error:
            values = dict.fromkeys(kept, Failure(RuntimeError, f"in an exported call: {error}"))
        finally:
            module.set_rng_state(generator)
        for slot, buffer in kept.items():
            buffer.data = values[slot]
