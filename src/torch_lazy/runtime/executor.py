"""Cutting the tape: look its graph up, then interpret it or run it compiled."""

import atexit
import warnings

import torch

from torch_lazy import metrics
from torch_lazy._torch.modes import bare_kernels, no_user_modes
from torch_lazy.backends.base import Backend
from torch_lazy.backends.registry import backend_named
from torch_lazy.config import config
from torch_lazy.runtime.cache import Entry, GraphCache
from torch_lazy.runtime.compiled import Compiled
from torch_lazy.runtime.interpreter import interpret
from torch_lazy.runtime.interrupts import HeldInterrupt
from torch_lazy.trace.buffer import Buffer, Failure
from torch_lazy.trace.lowering.lower import lower
from torch_lazy.trace.tape import tape

MAX_COMPILES_PER_GRAPH = 8

_steps = metrics.counter("MarkStep")
_compiles = metrics.counter("BackendCompile")
_interpreted_runs = metrics.counter("ExecuteInterpreted")
_compiled_runs = metrics.counter("ExecuteCompiled")


class Executor:
    def __init__(self) -> None:
        self.cache = GraphCache()
        self._unraised: Failure | None = None

    def mark_step(self, wait: bool) -> None:
        with tape.lock:
            _steps.value += 1
            self.cut()
            if wait:
                self.wait()

    def wait(self) -> None:
        """Raise, once, the first error of the graphs that have run. Runs end within their cut."""
        with tape.lock:
            failure, self._unraised = self._unraised, None
        if failure is not None:
            raise failure.error()

    def read(self, buffer: Buffer) -> torch.Tensor:
        """The buffer's data, up to date. Call with the lock held, and hold it while using that."""
        if buffer.data is None:
            self.cut()
        self.wait()
        if isinstance(buffer.data, Failure):
            raise buffer.data.error()
        assert buffer.data is not None
        return buffer.data

    def cut(self) -> None:
        """Run everything pending."""
        with tape.lock:
            # It repeats only if an interrupt's handler returns instead of raising.
            while tape.code:
                tape.release_shells()
                entry = self.cache.entry_for(tape)
                try:
                    if self._run_compiled(entry):
                        continue
                except Exception as error:
                    entry.compiled, entry.compiles_left = None, 0
                    self._interpret(entry)
                    if config.compile == "blocking":
                        raise
                    warnings.warn(
                        f"backend {config.backend!r} failed on a graph, which will be interpreted: "
                        f"{type(error).__name__}: {error}",
                        stacklevel=2,
                    )
                else:
                    self._interpret(entry)

    def _run_compiled(self, entry: Entry) -> bool:
        compiled = self._compiled_form(entry)
        if compiled is None:
            return False
        with HeldInterrupt(), bare_kernels():
            _compiled_runs.value += 1
            return compiled.run(tape)

    def _interpret(self, entry: Entry) -> None:
        if tape.code:
            with HeldInterrupt() as interrupt, bare_kernels():
                _interpreted_runs.value += 1
                failure = interpret(entry.program, tape, interrupt)
                self._unraised = self._unraised or failure

    def _compiled_form(self, entry: Entry) -> Compiled | None:
        """The compiled form for the present tape, compiling one if that is due."""
        blocking = config.compile == "blocking"
        if config.backend == "interpreter":
            return None
        if entry.sightings == 1 and not blocking:
            entry.observe(tape)
            return None
        backend = backend_named(config.backend)
        if backend is None or tape.done or tape.has_poisoned_input():
            return None
        if entry.program.default_dtypes != {torch.get_default_dtype()}:
            return None
        if entry.backend is not backend:
            entry.backend, entry.compiled = backend, None
            entry.compiles_left = MAX_COMPILES_PER_GRAPH
        if entry.compiled is not None and entry.compiled.fits(tape):
            return entry.compiled
        worthwhile = entry.observe(tape) or entry.compiled is None
        if blocking or (worthwhile and entry.compiles_left > 0):
            entry.compiled = self._compile(entry, backend)
            entry.compiles_left -= 1
            return entry.compiled
        return None

    def _compile(self, entry: Entry, backend: Backend) -> Compiled:
        with no_user_modes():
            lowered = lower(
                entry.program,
                tape.numbers,
                entry.varying,
                entry.outputs,
                entry.dead_inputs,
                backend.accepts_donations,
            )
            _compiles.value += 1
            executable = backend.compile(lowered.graph)
        return Compiled(config.backend, executable, lowered, entry.program, tape)

    def _report_at_exit(self) -> None:
        if self._unraised is not None:
            message = f"an op failed, and nothing was read afterwards: {self._unraised.message}"
            warnings.warn(message, stacklevel=1)


executor = Executor()
atexit.register(executor._report_at_exit)
