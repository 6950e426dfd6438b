"""A cut: look the tape's graph up, then interpret it or run it compiled."""

from __future__ import annotations

import atexit
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch_lazy import metrics
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.backends.base import Backend, BackendUnavailable
from torch_lazy.backends.registry import current_backend
from torch_lazy.config import config
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.runtime import flights, journal, policy
from torch_lazy.runtime.cache import Entry, GraphCache
from torch_lazy.runtime.compiled import Compiled, InputsLost
from torch_lazy.runtime.healing import drop_poisoned_state
from torch_lazy.runtime.interpreter import interpret
from torch_lazy.runtime.residence import evict
from torch_lazy.trace.buffer import Failure
from torch_lazy.trace.sites import user_line
from torch_lazy.trace.tape import Tape, lock, tapes

if TYPE_CHECKING:
    from torch_lazy.runtime.executor import GraphExecutor

cache = GraphCache()

observers: list[Callable[[Entry, Tape], Callable[[bool], None] | None]] = []
"""Each sees a tape before it runs. What it returns is then told whether that run was compiled."""

_interpreted_runs = metrics.counter("ExecuteInterpreted")
_compiled_runs = metrics.counter("ExecuteCompiled")
_seed = 0
_seeded: weakref.WeakSet[Backend] | None = None
"""The backends that have the user's latest seed, or None if there has been no seed."""


def offer_seed(seed: int) -> None:
    global _seed, _seeded
    _seed, _seeded = seed, weakref.WeakSet()


def cut(tape: Tape, executor: GraphExecutor, cause: str, site: str | None = None) -> None:
    """Run everything pending on a tape."""
    with lock:
        # It repeats if a signal's handler returns, or one or a finalizer records meanwhile.
        while tape.code:
            if tape.arrivals:
                flights.land_inputs(tape)
            site = site or user_line()
            start = time.perf_counter()
            journal.current.seconds["recording"] += start - (tape.started or start)
            tape.started = 0.0
            backend = current_backend()
            executor_key = executor.graph_key(tape.device)
            with HeldInterrupt():
                tape.release_shells()
                entry = cache.entry_for(tape, executor_key, site)
            afterwards = [observer(entry, tape) for observer in observers]
            was_compiled = _run_somehow(entry, tape, backend, executor)
            _report(entry, cause, site, time.perf_counter() - start, was_compiled)
            for finish in filter(None, afterwards):
                finish(was_compiled)
            _announce(entry, cause, site, was_compiled)


def raise_failure(tape: Tape) -> None:
    """Raise, once, the first error among this thread's ops, or an ended thread's, on a device."""
    if not tape.unraised:
        return
    with lock:
        me = threading.current_thread()
        threads = [each for each in tape.unraised if each is me or not each.is_alive()]
        if not threads:
            return
        failure = tape.unraised.pop(threads[0])
        if not tape.unraised:
            tape.stale.clear()
        drop_poisoned_state()
    raise failure.error()


def _run_somehow(
    entry: Entry, tape: Tape, backend: Backend | None, executor: GraphExecutor
) -> bool:
    """Gives whether compiled code produced the results."""
    try:
        compiled = backend and policy.compiled_form(entry, tape, backend, executor)
        if backend and compiled and _run(compiled, entry, tape, backend, executor):
            return True
    except Exception as error:
        _recover(error, entry, tape, backend)
    else:
        _interpret(entry, tape)
    return False


def _run(
    compiled: Compiled, entry: Entry, tape: Tape, backend: Backend, executor: GraphExecutor
) -> bool:
    if _seeded is not None and backend not in _seeded:
        backend.set_seed(_seed)
        _seeded.add(backend)
    with journal.span("compiled", entry.number), HeldInterrupt(), bare_kernels(), no_overrides():
        if not entry.describes(tape):
            return False
        _compiled_runs.value += 1
        return compiled.run(tape, executor.execute)


def _interpret(entry: Entry, tape: Tape) -> Failure | None:
    with (
        journal.span("interpreted", entry.number),
        HeldInterrupt() as interrupt,
        bare_kernels(),
        no_overrides(),
    ):
        if not entry.describes(tape):
            return None
        _interpreted_runs.value += 1
        evict(tape.values, entry.program.layouts)
        return interpret(entry.program, tape, interrupt)


def _recover(error: Exception, entry: Entry, tape: Tape, backend: Backend | None) -> None:
    """Compiling or running raised. Get the results from the interpreter, and then report it."""
    if isinstance(error, InputsLost):
        entry.compiled, entry.compiles_left = None, 0
        raise error
    if not entry.describes(tape):
        return  # A handler changed the tape under us, and the cut starts again.
    failure = _interpret(entry, tape)
    if failure is not None and entry.compiled is not None:
        return  # The data was at fault, not the backend.
    entry.compiled, entry.compiles_left = None, 0
    reason = f"{type(error).__name__}: {error}"
    summary = reason.partition("\n")[0]
    journal.note("not compiled", f"graph {entry.number}: {summary}", entry.cut_site)
    if isinstance(error, BackendUnavailable) and backend is not None:
        policy.unavailable.add(backend)
        warnings.warn(f"torch_lazy will interpret every graph: {error}", stacklevel=1)
    elif config.compile == "blocking":
        raise error
    else:
        message = (
            f"backend {config.backend!r} failed on a graph, which will be interpreted: {reason}"
        )
        warnings.warn(message, stacklevel=1)


def _report(entry: Entry, cause: str, site: str, seconds: float, was_compiled: bool) -> None:
    ops = len(entry.program.instructions)
    how = "compiled" if was_compiled else "interpreted"
    journal.logger.debug(
        "graph %d (%d ops) ran %s, cut by %s at %s", entry.number, ops, how, cause, site
    )
    metrics.sample("GraphSize", ops, unit="")
    journal.note("cut", cause, site, seconds)
    if not was_compiled:
        entry.seconds += seconds
    for name, line in _backend_fallbacks(entry, was_compiled):
        journal.note("backend fallback", name, line)


def _announce(entry: Entry, cause: str, site: str, was_compiled: bool) -> None:
    misfit, entry.misfit = entry.misfit, None
    if journal.listeners:
        journal.announce("cut", cause, site)
        if entry.sightings == 1:
            journal.announce("new graph", str(entry.number), site)
        if misfit:
            journal.announce("recompile", *misfit)
        for name, line in _backend_fallbacks(entry, was_compiled):
            journal.announce("fallback", name, line)


def _backend_fallbacks(entry: Entry, was_compiled: bool) -> list[tuple[str, str]]:
    return entry.backend_fallbacks if was_compiled else []


@atexit.register
def _report_unraised() -> None:
    for tape in tapes.values():
        for failure in tape.unraised.values():
            message = f"an op failed, and nothing was read afterwards: {failure.message}"
            warnings.warn(message, stacklevel=1)
