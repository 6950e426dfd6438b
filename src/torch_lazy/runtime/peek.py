"""The value of a comparison that has just been recorded, without a cut.

A router tests computed tensors between its experts, as in `(choice == i).nonzero()`, and a
transformer tests its mask before it starts. The ops stay on the tape. Their results are exact, so
the graph will agree with what the program has seen.
"""

import torch

from torch_lazy.memory import mirrors
from torch_lazy.runtime import executor
from torch_lazy.runtime.execute.interpreter import operands_of
from torch_lazy.trace.device_state import states
from torch_lazy.trace.ops.signature import Number
from torch_lazy.trace.program import Instruction
from torch_lazy.trace.storage.buffer import buffer_of
from torch_lazy.trace.storage.layout import HOST, Layout

MAX_ELEMENTS = 1 << 16
"""Beyond this, computing it twice costs more than a cut."""

_EXACT = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})
_EXACT_ON_INTEGERS = _EXACT | {
    "_to_copy", "add", "all", "any", "arange", "bitwise_and", "bitwise_not", "bitwise_or", "cat",
    "clone", "cumsum", "full", "logical_and", "logical_not", "logical_or", "mul", "ones", "sub",
    "sum", "zeros",
}  # fmt: skip
_SHORT_TAPE = 128


def peek(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's data, or None if it is no such result. Hold the lock, within `bare_kernels`."""
    buffer = buffer_of(tensor)
    if buffer.data is not None or buffer.layout.dtype is not torch.bool:
        return None
    state = states[buffer.ordinal]
    if buffer.layout.numel > MAX_ELEMENTS or state.unfinished or state.is_exporting:
        return None
    if (last := state.tape.last_op_making(buffer)) is None:
        return None
    signature, buffers, numbers = last
    if signature.operator.name not in _EXACT or signature.written:
        return None
    operands, sources = [], iter(buffers)
    for operand, number in zip(signature.operands, numbers, strict=True):
        if isinstance(operand, Layout):
            source = next(sources)
            if source is None or not isinstance(source.data, torch.Tensor):
                return None
            number = operand.view(executor.read(source, (operand, number)), number)
        elif isinstance(operand, Number) and operand.as_tensor:
            return None
        operands.append(number)
    whole = buffer.layout.conform(signature.operator.call(signature.bind(operands)))
    return Layout.of(tensor).view(whole, int(tensor.storage_offset()))


def peek_on_host(tensor: torch.Tensor) -> torch.Tensor | None:
    """As `peek`, for what a step's first ops make of uploaded integers. It waits for no GPU."""
    buffer = buffer_of(tensor)
    state = states[buffer.ordinal]
    tape, is_pending = state.tape, buffer.data is None and buffer.slot >= 0
    if not is_pending or buffer.layout.dtype is not torch.bool or tape.length > _SHORT_TAPE:
        return None
    if state.is_exporting or state.errors.unraised or state.pending_writes:
        return None
    program = tape.program()
    chosen = program.producers([buffer.slot])
    if not all(map(_suits_the_host, chosen)):
        return None
    needed = {slot for each in chosen for slot in each.slots}
    values = {x: mirrors.of_upload(tape.inputs[x]) for x in program.inputs if x in needed}
    if any(each is None for each in values.values()):
        return None
    mirrors.wait_for_transfers()
    for each in chosen:
        arguments = each.signature.bind(operands_of(each, program.layouts, values, tape.numbers))
        made = each.signature.operator.call(
            [HOST if isinstance(x, torch.device) else x for x in arguments]
        )
        (layout,) = each.signature.results
        values[each.results.start] = made.new_empty_strided(layout.shape, layout.stride).copy_(made)
    return Layout.of(tensor).view(values[buffer.slot], int(tensor.storage_offset()))  # type: ignore[arg-type]


def _suits_the_host(instruction: Instruction) -> bool:
    signature = instruction.signature
    layouts = [x for x in (*signature.operands, *signature.results) if isinstance(x, Layout)]
    return (
        signature.operator.name in _EXACT_ON_INTEGERS
        and not signature.written
        and all(x.numel <= MAX_ELEMENTS for x in layouts)
        and not any(x.dtype.is_floating_point or x.dtype.is_complex for x in layouts)
    )
