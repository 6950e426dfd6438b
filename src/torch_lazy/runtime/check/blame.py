"""After a mismatch: find the op, tell the user, and compile again without it."""

import atexit
import contextlib
import contextvars
import time
import warnings
from collections.abc import Callable

import torch

from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.config import config
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.lowering.subprogram import Subprogram
from torch_lazy.runtime import events, faults
from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.runtime.check import reproducer
from torch_lazy.runtime.check.closeness import tolerances
from torch_lazy.runtime.check.replay import replay
from torch_lazy.runtime.check.trial import Trial
from torch_lazy.runtime.compile import bisection, build, jobs, policy, queue
from torch_lazy.runtime.compile.bisection import Culprit, Positions
from torch_lazy.runtime.compile.build import Compiler
from torch_lazy.runtime.execute.backend_data import host_copy
from torch_lazy.runtime.execute.runner import Compiled

PATIENCE_SECONDS = 1.0
"""How long the cut waits for the search, so that a quick compiler's fault is named at once."""

_unfinished: set["Inquiry"] = set()


class Inquiry:
    """A background job for each run of ops that is tried: compiled there, and run between cuts."""

    priority = float("inf")
    is_parallel = False

    def __init__(self, entry: Entry, compiled: Compiled, trial: Trial, compiler: Compiler) -> None:
        self.entry, self.compiled, self.trial, self.compiler = entry, compiled, trial, compiler
        self.is_symbolic = compiled.plan.fit is not None
        self.compile_state = entry.family.compile_state if self.is_symbolic else entry.compile_state
        self.request = jobs.request_like(compiled, entry, trial.numbers, trial.outputs)
        self.finding = trial.mismatch
        self._context = contextvars.copy_context()
        self._steps = self._search()
        self._positions: Positions = ()
        self._probe: Compiled | None = None

    def start(self) -> None:
        if config.check == "on":
            culprit = bisection.complete(self._steps, self._try_now)
            raise faults.MismatchError(
                self._report(culprit, "The tensors now hold the interpreter's values.")
            )
        self.compiled.verdict.is_wrong = True
        _unfinished.add(self)
        if config.compile == "blocking":
            return self._conclude(bisection.complete(self._steps, self._try_now))
        self._advance(lambda: next(self._steps))
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self in _unfinished and (seconds := deadline - time.monotonic()) > 0:
            queue.wait(seconds)
            queue.finish_ended()

    def run(self) -> None:
        with events.span("compiling", self.entry.number):
            request = bisection.part_of(self.request, self._positions)[1]
            self._probe = self._context.run(build.obtain, request, None, self.compiler)

    def abandon(self) -> None:
        _unfinished.discard(self)

    def finish(self, error: BaseException | None) -> None:
        shows_fault = error is None and self._shows_fault()
        self._advance(lambda: self._steps.send(shows_fault))

    def _search(self) -> bisection.Search:
        """First among the ops behind one wrong result, which are fewer and need less memory."""
        program, slot = self.entry.program, self.trial.wrong_slot
        behind = set() if slot is None else set(map(id, program.producers([slot])))
        suspects = [i for i, each in enumerate(program.instructions) if id(each) in behind]
        culprit = yield from bisection.search(program, suspects)
        if culprit is None and len(suspects) < len(program.instructions):
            culprit = yield from bisection.search(program, range(len(program.instructions)))
        return culprit

    def _advance(self, step: Callable[[], Positions]) -> None:
        try:
            self._positions = step()
        except StopIteration as stop:
            culprit = stop.value
        else:
            return queue.submit(self)
        self._conclude(culprit)

    def _try_now(self, positions: Positions) -> bool:
        self._positions = positions
        try:
            self.run()
        except Exception:
            return False  # That is another fault than the one we are after.
        return self._shows_fault()

    def _shows_fault(self) -> bool:
        subprogram = bisection.part_of(self.request, self._positions)[0]
        probe, self._probe = self._probe, None
        assert probe is not None
        with HeldInterrupt(), bare_kernels(), no_overrides(), contextlib.suppress(Exception):
            operands = self._operands(subprogram, self._positions)
            state, _outputs = subprogram.recorded(self.trial.device, operands)
            trial = Trial(subprogram.program, run := state.seal())
            trial.compare(probe, run, self.compiler.executor.execute)
            if trial.mismatch is not None:
                self.finding = trial.mismatch
                return True
        return False

    def _operands(self, subprogram: Subprogram, positions: Positions) -> list[torch.Tensor]:
        """The interpreter's values of what these ops read."""
        program, trial = self.entry.program, self.trial
        earlier = program.producers(subprogram.inputs, before=positions[0])
        values = dict(replay(earlier, trial.load, trial.step, set(subprogram.inputs)))
        return [values[slot] for slot in subprogram.inputs]

    def _conclude(self, culprit: Culprit | None) -> None:
        _unfinished.discard(self)
        entry, compile_state, verdict = self.entry, self.compile_state, self.compiled.verdict
        can_mend = culprit is not None and not culprit.is_general
        if culprit is not None and can_mend:
            can_mend = culprit.position not in self.request.left
            jobs.leave_to_pytorch(entry, self.compiler.backend, culprit)
        can_mend &= self.is_symbolic or compile_state.compiles_left > 0
        if self.is_symbolic:  # Its members are compiled one by one from now on.
            compile_state.compiles_left = 0
        if can_mend:
            verdict.to_leave = jobs.left_in(entry, self.compiler.backend)
        build.store_verdict(self.compiled)
        if self.is_symbolic or can_mend:
            compile_state.compiled = [x for x in compile_state.compiled if x.verdict is not verdict]
            policy.compile_again(entry, self.compiler)
        outcome = (
            "That op is left to PyTorch from now on."
            if can_mend
            else "The graph is compiled again for fixed sizes."
            if self.is_symbolic
            else "The graph is interpreted from now on."
        )
        message = self._report(culprit, f"The program saw only the interpreter's values. {outcome}")
        warnings.warn(message, faults.MismatchWarning, stacklevel=1)

    def heading(self) -> str:
        name, number = self.compiler.name, self.entry.number
        return f"backend {name!r} and the interpreter disagree on graph {number}"

    def _report(self, culprit: Culprit | None, outcome: str) -> str:
        """Write a reproducer, and note the mismatch for `explain()`."""
        entry = self.entry
        if culprit is None:
            positions: Positions = range(len(entry.program.instructions))
            line = entry.cut_site
            where = f"{self.trial.mismatch}, though not when compiled again; it was cut at {line}"
        else:
            positions, line = culprit.positions, entry.lines[culprit.position]
            name = entry.program.instructions[culprit.position].signature.operator.name
            where = f"the first op that differs is aten::{name}, recorded at {line}: {self.finding}"
        try:
            script = f"To reproduce it: python {self._write_script(positions, where)}"
        except Exception as error:
            script = f"No script to reproduce it could be written: {error}"
        events.note("mismatch", f"graph {entry.number}: {where}\n{script}", line)
        return f"{self.heading()}: {where}\n{outcome} {script}"

    def _write_script(self, positions: Positions, where: str) -> str:
        subprogram = bisection.part_of(self.request, positions)[0]
        layouts = self.entry.program.layouts
        with bare_kernels(), no_overrides():
            data = dict(zip(subprogram.inputs, self._operands(subprogram, positions), strict=True))
            allowed = dict.fromkeys(subprogram.outputs, (0.0, 0.0))
            with contextlib.suppress(Exception):  # The error may be what the backend missed.
                for slot, wanted in replay(
                    subprogram.instructions,
                    lambda slot: host_copy(data[slot], layouts[slot]),
                    self.trial.step,
                    set(subprogram.outputs),
                ):
                    allowed[slot] = tolerances(wanted, data.get(slot))
            description = f"{self.heading()}: {where}"
            inputs = [*data.values()]
            return reproducer.write(
                subprogram, inputs, allowed.values(), description, self.compiler
            )


@atexit.register
def _report_unfinished() -> None:
    for each in _unfinished:
        message = (
            f"{each.heading()}, cut at {each.entry.cut_site}: {each.trial.mismatch}\nThe program "
            "saw only the interpreter's values. It ended before the op at fault was found."
        )
        warnings.warn(message, faults.MismatchWarning, stacklevel=1)
