"""Running the copies that fill a collective's operands, as part of that collective.

DDP flattens its buffers before each broadcast, and FSDP2 its shards before each gather. If nothing
else is pending there is nothing to fuse, and a graph would cost a compile and gain nothing.
"""

from collections.abc import Iterable

from torch_lazy import metrics
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.runtime.execute import futures
from torch_lazy.runtime.execute.backend_data import evict
from torch_lazy.runtime.execute.interpreter import interpret
from torch_lazy.trace.device_state import DeviceState
from torch_lazy.trace.ops.op_tables import UNINITIALISED
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.storage.buffer import Buffer

_COPIES = frozenset({"cat", "clone", "copy", *UNINITIALISED})

_packings = metrics.counter("CollectivePacking")


def pack(state: DeviceState, operands: Iterable[Buffer]) -> None:
    """Run the tape if all that it does is to copy data into these buffers. Hold the lock."""
    ops = (each for _, each in state.tape.ops())
    only_copies = all(isinstance(x, Signature) and x.operator.family in _COPIES for x in ops)
    if state.unfinished or not state.tape.length or not only_copies:
        return
    futures.wait_for_inputs(state)
    with HeldInterrupt() as interrupt, bare_kernels(), no_overrides():
        program = state.tape.program()
        if {each.slot for each in operands}.issuperset(program.changed) and not state.unfinished:
            _packings.value += 1
            run = state.seal()
            evict(run.values, program.layouts)
            interpret(program, run, interrupt)
