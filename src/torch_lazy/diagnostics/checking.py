"""`config.check = "on"`: compare each compiled run with the interpreter's, and blame an op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.backends.registry import get_backend
from torch_lazy.config import config
from torch_lazy.diagnostics import reproducer
from torch_lazy.diagnostics.closeness import mismatch, tolerances
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.runtime import cutting
from torch_lazy.runtime.cache import Entry
from torch_lazy.runtime.compiling import Compiler, obtain
from torch_lazy.runtime.executor import current_executor
from torch_lazy.runtime.interpreter import interpret
from torch_lazy.runtime.jobs import request_for
from torch_lazy.runtime.residence import host_copy
from torch_lazy.trace.op_tables import UNINITIALISED
from torch_lazy.trace.program import Instruction
from torch_lazy.trace.snapshot import Snapshot
from torch_lazy.trace.tape import Tape

_Data = dict[int, torch.Tensor]


class MismatchError(RuntimeError):
    """A compiled graph gave other results than the interpreter."""


def install() -> None:
    cutting.observers.append(_before_run)


def _before_run(entry: Entry, tape: Tape) -> Callable[[bool], None] | None:
    if config.check == "off" or config.backend == "interpreter":
        return None
    return _Check(entry, tape).after_run


class _Check:
    def __init__(self, entry: Entry, tape: Tape) -> None:
        self.entry, self.device = entry, tape.device
        self.numbers, self.buffers = tape.numbers, tape.buffers
        self.layouts = entry.program.layouts
        with bare_kernels(), no_overrides():
            self.inputs = {
                slot: host_copy(x, self.layouts[slot]) for slot, x in tape.values.items()
            }

    def after_run(self, was_compiled: bool) -> None:
        if not was_compiled:
            return
        program = self.entry.program
        live = {slot: buffer for slot in program.changed if (buffer := self.buffers[slot]())}
        # Allocations become inputs, so that both sides of a comparison find the same in them.
        ops = [x for x in program.instructions if x.signature.operator.family not in UNINITIALISED]
        whole = self._snapshot(ops, list(live))
        with bare_kernels(), no_overrides():
            expected = self._interpreted(whole, self.inputs)
            undefined = (
                self._interpreted(whole, self.inputs, 1)
                if len(ops) < len(program.instructions)
                else expected
            )
            actual = {slot: host_copy(buffer.data, buffer.layout) for slot, buffer in live.items()}
            found = _first_difference(actual, expected, undefined, self.inputs)
            if found is None:
                return
            for slot, buffer in live.items():
                buffer.data = expected[slot]
        raise MismatchError(self._narrow(ops, list(live), found))

    def _narrow(self, ops: list[Instruction], outputs: list[int], found: str) -> str:
        def prefix(length: int) -> Snapshot:
            changed = {slot for x in ops[:length] for slot in (*x.results, *x.written)}
            needed = {*outputs, *(slot for x in ops[length:] for slot in x.slots)}
            return self._snapshot(ops[:length], sorted(changed & needed))

        heading = (
            f"backend {config.backend!r} and the interpreter disagree on graph {self.entry.number}"
        )
        guilty, data = prefix(len(ops)), self.inputs
        if (latest := self._difference(guilty, data)) is None:
            where = f"{found}, though not when compiled again; it was cut at {self.entry.cut_site}"
        else:
            good, bad = 0, len(ops)
            while bad - good > 1:
                middle = (good + bad) // 2
                if difference := self._difference(prefix(middle), data):
                    bad, latest = middle, difference
                else:
                    good = middle
            op, guilty = ops[good], prefix(bad)
            line = next(
                y
                for x, y in zip(self.entry.program.instructions, self.entry.lines, strict=True)
                if x is op
            )
            name = op.signature.operator.name
            where = f"the first op that differs is aten::{name}, recorded at {line}: {latest}"
            # The op alone makes the better script, unless the fault needs its neighbours.
            alone = self._snapshot([op], [*op.results, *op.written])
            with bare_kernels(), no_overrides():
                operands = self._interpreted(self._snapshot(ops[:good], alone.inputs), data)
            if self._difference(alone, operands):
                guilty, data = alone, operands
        with bare_kernels(), no_overrides():
            expected = self._interpreted(guilty, data)
            wanted = [tolerances(expected[x], data.get(x)) for x in guilty.outputs]
            path = reproducer.write(guilty, self._data(guilty, data), wanted, f"{heading}: {where}")
        return (
            f"{heading}: {where}\nThe tensors now hold the interpreter's values. "
            f"To reproduce it: python {path}"
        )

    def _snapshot(self, ops: Sequence[Instruction], outputs: Sequence[int]) -> Snapshot:
        return Snapshot(ops, self.layouts, self.numbers, outputs)

    def _data(self, snapshot: Snapshot, data: _Data, fill: int = 0) -> list[torch.Tensor]:
        return [
            host_copy(data[slot], self.layouts[slot])
            if slot in data
            else self.layouts[slot].empty().fill_(fill)
            for slot in snapshot.inputs
        ]

    def _run(
        self, snapshot: Snapshot, data: list[torch.Tensor], run: Callable[[Tape], Any]
    ) -> _Data:
        tape, buffers = snapshot.tape(self.device, data)
        run(tape)
        pairs = zip(snapshot.outputs, buffers, strict=True)
        return {slot: host_copy(buffer.data, buffer.layout) for slot, buffer in pairs}

    def _interpreted(self, snapshot: Snapshot, data: _Data, fill: int = 0) -> _Data:
        def run(tape: Tape) -> None:
            failure = None
            while tape.code:
                with HeldInterrupt() as interrupt:
                    failure = interpret(snapshot.program, tape, interrupt)
            if failure is not None:
                raise MismatchError(
                    f"backend {config.backend!r} missed an error: {failure.message}"
                )

        return self._run(snapshot, self._data(snapshot, data, fill), run)

    def _difference(self, snapshot: Snapshot, data: _Data) -> str | None:
        def run(tape: Tape) -> None:
            executor = current_executor()
            entry = Entry(snapshot.program, tape, "", self.entry.cut_site, 0)
            entry.usage.observe(tape)
            compiler = Compiler(config.backend, get_backend(config.backend), executor)
            compiled = obtain(request_for(entry, compiler.backend), None, compiler)
            compiled.run(tape, executor.execute)

        with bare_kernels(), no_overrides():
            expected = self._interpreted(snapshot, data)
            actual = self._run(snapshot, self._data(snapshot, data), run)
            return _first_difference(actual, expected, expected, data)


def _first_difference(actual: _Data, expected: _Data, refilled: _Data, before: _Data) -> str | None:
    for slot, wanted in expected.items():
        if actual[slot] is None:
            return "a check on an index or a divisor failed"
        if found := mismatch(actual[slot], wanted, refilled[slot], before.get(slot)):
            return found
    return None
