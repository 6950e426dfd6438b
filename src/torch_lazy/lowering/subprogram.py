"""Some of a tape's ops, as a program of their own that can be shown, or run again on other data."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import ref

import torch

from torch_lazy.graph import Graph
from torch_lazy.lowering.lower import lower
from torch_lazy.trace.program import Instruction, Program
from torch_lazy.trace.storage.buffer import Buffer
from torch_lazy.trace.storage.layout import Layout
from torch_lazy.trace.tape import DEAD, Tape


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
        self.inputs: list[int] = []
        self.numbers: list[Any] = []
        self._code: list[Any] = []
        self._slots: dict[int, int] = {}
        for each in instructions:
            operands = [self._slot(slot) for slot in each.slots if slot is not None]
            self._code += [each.signature, *operands]
            self.numbers += each.numbers_in(numbers)
            for slot in each.results:
                self._slots[slot] = len(self._slots)
        self.own_outputs = [self._slot(slot) for slot in self.outputs]
        self.program = Program(self._code)

    def _slot(self, original: int) -> int:
        if original not in self._slots:
            self._slots[original] = len(self._slots)
            self._code.append(self.layouts[original])
            self.inputs.append(original)
        return self._slots[original]

    def graph(self) -> Graph:
        return lower(self.program, self.numbers, (), set(self.own_outputs), (), False).graph

    def tape(
        self, device: torch.device, data: Sequence[Any], numbers: Sequence[Any] | None = None
    ) -> tuple[Tape, list[Buffer]]:
        """A tape of its own, which takes over the inputs' data, and a buffer for each output."""
        tape = Tape(device.index)
        tape.code = list(self._code)
        tape.numbers = list(self.numbers if numbers is None else numbers)
        tape.values = dict(zip(self.program.inputs, data, strict=True))
        buffers = {slot: Buffer(self.program.layouts[slot], device) for slot in self.own_outputs}
        slots = range(len(self._slots))
        tape.buffers = [ref(buffers[slot]) if slot in buffers else DEAD for slot in slots]
        return tape, [buffers[slot] for slot in self.own_outputs]
