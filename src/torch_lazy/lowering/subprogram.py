"""Some of a tape's ops, as a program of their own that can be shown, or run again on other data."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_lazy.graph import Graph
from torch_lazy.lowering.lower import lower
from torch_lazy.trace.device_state import DeviceState
from torch_lazy.trace.program import Instruction, Program, encode
from torch_lazy.trace.storage.buffer import Buffer
from torch_lazy.trace.storage.layout import Layout


class Subprogram:
    """It is addressed by the original slots. Any that its ops use but do not make is an input."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        layouts: Sequence[Layout],
        numbers: Sequence[Any],
        outputs: Iterable[int],
    ) -> None:
        self.instructions = instructions
        self.layouts = layouts
        self.outputs = list(outputs)
        self.numbers = [x for each in instructions for x in each.numbers_in(numbers)]
        self._code, slots = encode(instructions, layouts, self.outputs)
        self.program = Program(self._code)
        originals = list(slots)
        self.inputs = [originals[slot] for slot in self.program.inputs]
        self.own_outputs = [slots[slot] for slot in self.outputs]

    def graph(self) -> Graph:
        return lower(self.program, self.numbers, (), set(self.own_outputs), (), False).graph

    def recorded(
        self, device: torch.device, data: Sequence[Any], numbers: Sequence[Any] | None = None
    ) -> tuple[DeviceState, list[Buffer]]:
        """A state of its own, which takes over the inputs' data, and a buffer for each output."""
        state, inputs = DeviceState(device.index), dict(zip(self.program.inputs, data, strict=True))
        buffers = {slot: Buffer(self.program.layouts[slot], device) for slot in self.own_outputs}
        state.tape.load(self._code, self.numbers if numbers is None else numbers, inputs, buffers)
        return state, [buffers[slot] for slot in self.own_outputs]
