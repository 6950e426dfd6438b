"""Captured ops, ready to be recorded again on real tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_lazy import metrics
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy._torch.tensors import unchecked_view
from torch_lazy.integrations.bridge.outputs import Outputs
from torch_lazy.trace import source_lines
from torch_lazy.trace.block import Kept, block_for
from torch_lazy.trace.capture import Capture
from torch_lazy.trace.device_state import DeviceState, NotRepeatable
from torch_lazy.trace.storage.buffer import Buffer, buffer_of, buffers_of
from torch_lazy.trace.storage.layout import Layout
from torch_lazy.trace.storage.pool import take

_entries = metrics.counter("BridgeEntry")


@dataclass(slots=True)
class Operands:
    """Real tensors, with what recording needs of them looked up in bulk."""

    tensors: list[Tensor]
    buffers: list[Buffer]
    offsets: list[Any]

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> "Operands":
        offsets = list(map(Tensor.storage_offset, tensors))
        return Operands(list(tensors), buffers_of(tensors), offsets)

    def add(self, tensors: Sequence[Tensor]) -> None:
        more = Operands.of(tensors)
        self.tensors += more.tensors
        self.buffers += more.buffers
        self.offsets += more.offsets


class Fragment:
    """A block, with the numbers and the wiring of one capture.

    `values` are the stand-ins of all that a call handles: the operands that it is given, then the
    constants that it uploads, and then the new tensors that it makes.
    """

    def __init__(
        self,
        capture: Capture,
        state: DeviceState,
        operands: Sequence[Tensor],
        returned: Sequence[Any],
        earlier: Mapping[Buffer, int],
        same_as: Mapping[Buffer, Buffer],
    ) -> None:
        """`earlier` gives the places of another block's results that it may read.

        A buffer in `same_as` stands for the operand's that is given there.
        """
        self.state = state
        self.values = list(operands)
        self._constants: list[tuple[Layout, Tensor]] = []
        self._index = {buffer_of(tensor): i for i, tensor in enumerate(operands)}
        self._index.update({buffer: self._index[other] for buffer, other in same_as.items()})
        picked, self._places = self._wire_inputs(capture, earlier)
        self._picked = list(picked.values())

        program = capture.program
        results = [slot for each in program.instructions for slot in each.results]
        own = {slot: i for i, slot in enumerate([*picked, *self._places, *results])}
        steps = (
            (each.signature, tuple(None if slot is None else own[slot] for slot in each.slots))
            for each in program.instructions
        )
        self.block = block_for(len(program.inputs), steps)
        if any(i >= len(picked) for i in self.block.written):
            raise NotRepeatable("its backward pass writes to a saved tensor")
        self.written = [self._picked[i] for i in self.block.written]
        """The operands that it writes."""
        self.results = {capture.live[s]: i for i, s in enumerate(results) if s in capture.live}
        """The places of the results that outlived the capture."""

        for tensor in returned:
            if isinstance(tensor, Tensor) and tensor.device == state.device:
                buffer = buffer_of(tensor)
                if buffer not in self._index and isinstance(buffer.data, Tensor):
                    self._add_constant(buffer, buffer.data)
        self._offsets = [tensor.storage_offset() for tensor in self.values]
        self.outputs = Outputs(returned, self.values, self._index, self.results)
        self._made = [self._recipe(tensor) for tensor in self.outputs.made]
        self.values += self.outputs.made

        self._numbers = capture.numbers
        self._positions: list[list[int]] = [[] for _ in self._offsets]
        self.pinned: set[int] = set()
        """The operands that it reaches outside of, so that it cannot follow them if they move."""
        self._follow_views(capture, picked)
        self._lines = _lines_of(capture)

    def _wire_inputs(
        self, capture: Capture, earlier: Mapping[Buffer, int]
    ) -> tuple[dict[int, int], dict[int, int]]:
        """By slot: the inputs' positions in `values`, and the other inputs' places in `earlier`."""
        picked, places = {}, {}
        for slot in capture.program.inputs:
            buffer = capture.live.get(slot) or Buffer(
                capture.program.layouts[slot], self.state.device
            )
            if buffer in earlier and buffer not in self._index:
                places[slot] = earlier[buffer]
                continue
            if buffer not in self._index:
                if slot not in capture.constants:
                    raise NotRepeatable("it uses a tensor that is not among its inputs")
                self._add_constant(buffer, capture.constants[slot])
            picked[slot] = self._index[buffer]
        return picked, places

    def _add_constant(self, buffer: Buffer, data: Tensor) -> None:
        self._index[buffer] = len(self.values)
        self.values.append(buffer.new_tensor())
        self._constants.append((buffer.layout, data))

    def _recipe(self, tensor: Tensor) -> tuple[int, Layout, tuple[Any, ...] | None]:
        buffer, layout = buffer_of(tensor), Layout.of(tensor)
        if layout.dtype is not buffer.layout.dtype or layout.conj or layout.neg:
            raise NotRepeatable("it returns a view that reinterprets its base")
        view = layout.shape, layout.stride, tensor.storage_offset()
        return self.results[buffer], buffer.layout, None if layout is buffer.layout else view

    def _follow_views(self, capture: Capture, picked: dict[int, int]) -> None:
        layouts = {i: Layout.of(self.values[i]) for i in self._picked}
        for each in capture.program.instructions:
            pairs = zip(each.signature.operands, each.slots, strict=True)
            for position, (view, slot) in enumerate(pairs, each.first_number):
                if slot in picked:
                    i = picked[slot]
                    self._positions[i].append(position)
                    start, whole = capture.numbers[position] - self._offsets[i], layouts[i]
                    inside = 0 <= start <= whole.extent - view.extent
                    if not inside or view.dtype.itemsize != whole.dtype.itemsize:
                        self.pinned.add(i)

    def record(
        self, operands: Operands, keep: Kept | None = None, earlier: Kept | None = None
    ) -> None:
        """Put the block on the tape, and extend `operands.tensors` to match `values`."""
        state, ordinal = self.state, self.state.device.index
        if self._constants:
            with bare_kernels(), no_overrides():
                copies = [Buffer(x, state.device, data.clone()) for x, data in self._constants]
                operands.add([buffer.new_tensor() for buffer in copies])
        numbers = self._numbers if operands.offsets == self._offsets else self._moved(operands)
        shells = {}
        for place, layout, view in self._made:
            shells[place] = shell = take(ordinal, layout)
            tensor = shell.tensor.data if view is None else unchecked_view(shell.tensor, *view)
            operands.tensors.append(tensor)
        if self.block.steps:
            buffers = list(map(operands.buffers.__getitem__, self._picked))
            places = list(self._places.values())
            state.tape.append_block(
                self.block, buffers, numbers, self._lines, shells, keep, earlier, places
            )
            _entries.value += 1

    def _moved(self, operands: Operands) -> list[Any]:
        numbers = list(self._numbers)
        for now, then, positions in zip(
            operands.offsets, self._offsets, self._positions, strict=True
        ):
            if now != then:
                for position in positions:
                    numbers[position] += now - then
        return numbers


def _lines_of(capture: Capture) -> source_lines.Lines:
    caller = source_lines.user_line()
    each = [None if line == caller else line for line in capture.lines]
    pairs = zip(capture.program.instructions, each, strict=True)
    return source_lines.Lines(
        each, [(x.first_number, line) for x, line in pairs if x.signature.can_fail]
    )


def placement(tensor: torch.Tensor) -> tuple[Any, int]:
    """Where a tensor lies in its buffer, and how large that is."""
    return tensor.storage_offset(), buffer_of(tensor).layout.nbytes
