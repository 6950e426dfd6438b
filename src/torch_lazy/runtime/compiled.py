"""One compiled form of a program: when it applies to a tape, and running it."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_lazy.backends.base import Executable
from torch_lazy.graph.text import type_text
from torch_lazy.trace.buffer import Failure
from torch_lazy.trace.layout import HARDWARE
from torch_lazy.trace.lowering.lower import Lowered
from torch_lazy.trace.program import Program
from torch_lazy.trace.tape import DEAD, Tape


def same_number(a: Any, b: Any) -> bool:
    """Equal as a constant in compiled code: NaN is itself, and -0.0 is not 0.0."""
    return bool(a == b) if isinstance(a, int) else repr(a) == repr(b)


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda numbers: [numbers[i] for i in positions]


class Compiled:
    def __init__(
        self, name: str, executable: Executable, lowered: Lowered, program: Program, tape: Tape
    ) -> None:
        self._name = name
        self._executable = executable
        self._input_slots = lowered.input_slots
        self._vectors = [(dtype, _picker(positions)) for dtype, positions in lowered.vectors]
        self._outputs = [(slot, program.layouts[slot]) for slot in lowered.output_slots]
        self._output_count = len(lowered.graph.outputs)
        self._has_flag = lowered.has_flag
        self._borrowed = lowered.borrowed
        donations = lowered.graph.donations
        self._updated = [o for o, donor in donations.items() if donor not in lowered.borrowed]
        self._donates = bool(donations)
        # A result that was dead in every tape so far, and so is not an output.
        self._pick_omitted = _picker(sorted(set(program.changed) - set(lowered.output_slots)))
        self._changed = program.changed

        numbers = tape.numbers
        # `==` is right for all but a few values, and compares the whole tuple in one call.
        special = {i for i in lowered.guarded if _is_special(numbers[i])}
        self._special = [(i, numbers[i]) for i in special]
        self._pick_constants = _picker([i for i in lowered.guarded if i not in special])
        self._constants = self._pick_constants(numbers)

    def fits(self, tape: Tape) -> bool:
        """Whether the tape has this form's constants, and needs no result that it omits."""
        numbers, buffers = tape.numbers, tape.buffers
        if self._pick_constants(numbers) != self._constants:
            return False
        omitted = self._pick_omitted(buffers)
        if omitted.count(DEAD) < len(omitted) and any(buffer() for buffer in omitted):
            return False
        return all(same_number(numbers[i], value) for i, value in self._special)

    def run(self, tape: Tape) -> bool:
        """Run and settle the tape. False if a check failed: the tape is then still pending."""
        values = tape.values
        inputs = [values[slot] for slot in self._input_slots]
        for i in self._borrowed:
            if tape.buffers[self._input_slots[i]]() is not None:
                inputs[i] = inputs[i].clone()
        for dtype, pick in self._vectors:
            inputs.append(torch.tensor(pick(tape.numbers), dtype=dtype, device=HARDWARE))

        try:
            returned = self._executable(*inputs)
            results = self._checked(returned)
        except Exception as error:
            if self._donates:
                self._poison(tape, error)
            raise
        if self._has_flag and not returned[-1]:
            for i in self._updated:
                values[self._outputs[i][0]] = results[i]
            return False
        for (slot, _), result in zip(self._outputs, results, strict=True):
            values[slot] = result
        tape.settle()
        return True

    def _checked(self, returned: Any) -> list[torch.Tensor]:
        if not isinstance(returned, (tuple, list)) or len(returned) != self._output_count:
            got = len(returned) if isinstance(returned, (tuple, list)) else type(returned).__name__
            raise WrongResults(
                f"backend {self._name!r} must return a sequence of {self._output_count} results "
                f"for this graph, but returned {got}"
            )
        results: list[torch.Tensor] = []
        for (_, layout), result in zip(self._outputs, returned, strict=False):
            is_tensor = isinstance(result, torch.Tensor)
            if not is_tensor or result.dtype is not layout.dtype or result.shape != layout.shape:
                got = type_text(result) if is_tensor else type(result).__name__
                raise WrongResults(
                    f"backend {self._name!r} returned {got} for output {len(results)}, "
                    f"which is {type_text(layout)}"
                )
            results.append(layout.conform(result))
        return results

    def _poison(self, tape: Tape, error: Exception) -> None:
        """The run stopped after overwriting inputs, so the tape cannot be run again."""
        failure = Failure(RuntimeError, f"backend {self._name!r} failed in mid-run: {error}")
        tape.values.update(dict.fromkeys(self._changed, failure))
        tape.settle()


class WrongResults(RuntimeError):
    """A backend broke its contract."""


def _is_special(number: Any) -> bool:
    return isinstance(number, complex) or (
        isinstance(number, float) and (number == 0 or math.isnan(number))
    )
