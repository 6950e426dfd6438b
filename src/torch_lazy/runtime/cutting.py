"""A cut: look the tape's graph up, then interpret it or run it compiled."""

from __future__ import annotations

import atexit
import gc
import warnings
import weakref
from typing import TYPE_CHECKING

import torch

from torch_lazy import metrics
from torch_lazy._torch.modes import bare_kernels
from torch_lazy.backends.base import Backend, BackendUnavailable
from torch_lazy.backends.registry import current_backend
from torch_lazy.config import config
from torch_lazy.runtime.cache import Entry, GraphCache
from torch_lazy.runtime.compiled import Compiled
from torch_lazy.runtime.compiling import compile_entry
from torch_lazy.runtime.interpreter import interpret
from torch_lazy.runtime.interrupts import HeldInterrupt
from torch_lazy.runtime.residence import evict
from torch_lazy.trace.buffer import Failure
from torch_lazy.trace.tape import Tape, lock, tapes

if TYPE_CHECKING:
    from torch_lazy.runtime.executor import GraphExecutor

MAX_COMPILES_PER_GRAPH = 8

cache = GraphCache()

_interpreted_runs = metrics.counter("ExecuteInterpreted")
_compiled_runs = metrics.counter("ExecuteCompiled")
_unavailable: weakref.WeakSet[Backend] = weakref.WeakSet()
_seed = 0
_seeded: weakref.WeakSet[Backend] | None = None
"""The backends that have the user's latest seed, or None if there has been no seed."""


def offer_seed(seed: int) -> None:
    global _seed, _seeded
    _seed, _seeded = seed, weakref.WeakSet()


def cut(tape: Tape, executor: GraphExecutor) -> None:
    """Run everything pending on a tape."""
    with lock:
        # It repeats if an interrupt's handler returns, or a finalizer records during a compile.
        while tape.code:
            backend = current_backend()
            tape.release_shells()
            entry = cache.entry_for(tape, executor.graph_key(tape.device))
            try:
                compiled = backend and _compiled_form(entry, tape, backend, executor)
                if not entry.describes(tape):
                    continue
                if backend and compiled and _run(compiled, tape, backend, executor):
                    continue
            except Exception as error:
                _recover(error, entry, tape, backend)
            else:
                _interpret(entry, tape)


def raise_failure(tape: Tape) -> None:
    """Raise, once, the first error of the graphs that have run on a tape's device."""
    with lock:
        failure, tape.unraised = tape.unraised, None
    if failure is not None:
        raise failure.error()


def _run(compiled: Compiled, tape: Tape, backend: Backend, executor: GraphExecutor) -> bool:
    if _seeded is not None and backend not in _seeded:
        backend.set_seed(_seed)
        _seeded.add(backend)
    with HeldInterrupt(), bare_kernels():
        _compiled_runs.value += 1
        return compiled.run(tape, executor.execute)


def _interpret(entry: Entry, tape: Tape) -> Failure | None:
    with HeldInterrupt() as interrupt, bare_kernels():
        _interpreted_runs.value += 1
        evict(tape.values, entry.program.layouts)
        failure = interpret(entry.program, tape, interrupt)
        tape.unraised = tape.unraised or failure
    return failure


def _recover(error: Exception, entry: Entry, tape: Tape, backend: Backend | None) -> None:
    """Compiling or running raised. Get the results from the interpreter, and then report it."""
    failure = _interpret(entry, tape) if entry.describes(tape) else None
    if failure is not None and entry.compiled is not None:
        return  # The data was at fault, not the backend.
    entry.compiled, entry.compiles_left = None, 0
    if isinstance(error, BackendUnavailable) and backend is not None:
        _unavailable.add(backend)
        warnings.warn(f"torch_lazy will interpret every graph: {error}", stacklevel=1)
    elif config.compile == "blocking":
        raise error
    else:
        warnings.warn(
            f"backend {config.backend!r} failed on a graph, which will be interpreted: "
            f"{type(error).__name__}: {error}",
            stacklevel=1,
        )


def _compiled_form(
    entry: Entry, tape: Tape, backend: Backend, executor: GraphExecutor
) -> Compiled | None:
    """The compiled form for this tape, compiling one if that is due. None means: interpret."""
    if backend in _unavailable or tape.done or tape.has_poisoned_input():
        return None
    if entry.program.default_dtypes != {torch.get_default_dtype()}:
        return None
    if entry.backend is not backend:
        entry.backend, entry.compiled = backend, None
        entry.compiles_left = MAX_COMPILES_PER_GRAPH
    if entry.compiled is not None and entry.compiled.fits(tape):
        return entry.compiled
    at_first_sight = config.compile == "blocking" or not backend.may_interpret
    if entry.sightings == 1 and not at_first_sight:
        return None
    # It has failed, or it changes too often, which is no reason to download a model.
    given_up = entry.compiles_left <= 0 and (entry.compiled is None or backend.may_interpret)
    if given_up and config.compile != "blocking":
        return None

    # Results that only young garbage holds must not become outputs, or what is compiled would
    # depend on when the collector last ran.
    gc.collect(1)
    if not entry.describes(tape):
        return None
    if entry.compiled is not None and entry.compiled.fits(tape):
        return entry.compiled
    if not (entry.observe(tape) or entry.compiled is None or at_first_sight):
        return None  # Only a constant that cannot become an input differs.
    entry.compiled = None
    entry.compiled = compile_entry(entry, tape, backend, executor)
    entry.compiles_left -= 1
    return entry.compiled


@atexit.register
def _report_unraised() -> None:
    for tape in tapes.values():
        if tape.unraised is not None:
            message = f"an op failed, and nothing was read afterwards: {tape.unraised.message}"
            warnings.warn(message, stacklevel=1)
