"""The value of a comparison that has just been recorded, without a cut.

A router tests computed tensors between its experts, as in `(choice == i).nonzero()`. The op stays
on the tape. Its result is exact, so the graph will agree with what the program has seen.
"""

import torch

from torch_lazy.runtime import executor
from torch_lazy.trace.device_state import states
from torch_lazy.trace.ops.signature import Number
from torch_lazy.trace.storage.buffer import buffer_of
from torch_lazy.trace.storage.layout import Layout

MAX_ELEMENTS = 1 << 16
"""Beyond this, computing it twice costs more than a cut."""

_EXACT = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})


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
