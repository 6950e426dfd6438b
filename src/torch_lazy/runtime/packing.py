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
from torch_lazy.trace.ops.op_tables import UNINITIALISED
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.program import Program
from torch_lazy.trace.storage.buffer import Buffer
from torch_lazy.trace.tape import Tape, is_op

_COPIES = frozenset({"cat", "clone", "copy", *UNINITIALISED})

_packings = metrics.counter("CollectivePacking")


def pack(tape: Tape, operands: Iterable[Buffer]) -> None:
    """Run the tape if all that it does is to copy data into these buffers. Hold the lock."""
    ops = filter(is_op, tape.code)
    if not tape.code or not all(
        isinstance(each, Signature) and each.operator.family in _COPIES for each in ops
    ):
        return
    futures.wait_for_inputs(tape)
    with HeldInterrupt() as interrupt, bare_kernels(), no_overrides():
        tape.release_shells()
        program = Program(tape.code)
        if {each.slot for each in operands}.issuperset(program.changed):
            _packings.value += 1
            evict(tape.values, program.layouts)
            interpret(program, tape, interrupt)
