"""A cut: look the tape's graph up, then interpret it or run it compiled."""

import atexit
import collections
import functools
import itertools
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable

from torch_lazy import metrics
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.backends.base import Backend, BackendUnavailable
from torch_lazy.backends.registry import current_backend
from torch_lazy.config import config
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.lowering.placement import digest_of
from torch_lazy.memory import allocator, graph_pool
from torch_lazy.runtime import events, regions, sharding
from torch_lazy.runtime.cache.graphs import Entry, GraphCache
from torch_lazy.runtime.check import first_run
from torch_lazy.runtime.compile import jobs, policy, selection, threads
from torch_lazy.runtime.execute import futures
from torch_lazy.runtime.execute.backend_data import evict
from torch_lazy.runtime.execute.cleanup import drop_poisoned_state
from torch_lazy.runtime.execute.interpreter import interpret
from torch_lazy.runtime.execute.out_of_memory import is_out_of_memory
from torch_lazy.runtime.execute.runner import Compiled, InputsLost
from torch_lazy.runtime.hooks import Hooks
from torch_lazy.trace.device_state import DeviceState, states
from torch_lazy.trace.ops.operator import operator_for
from torch_lazy.trace.run import Run
from torch_lazy.trace.source_lines import user_line
from torch_lazy.trace.storage.buffer import BackendData, Buffer, Failure
from torch_lazy.trace.tape import lock

_Calls = list[tuple[Entry, Compiled]]
"""The executables that produced a run's results, each with its graph or region."""

OUT_OF_MEMORY = "its executable ran out of memory, so that run was interpreted"

_NEEDS_NO_RESULT = frozenset({events.MARK_STEP, events.OPTIMIZER, events.LONG_TAPE})

cache = GraphCache()

observers: list[Callable[[Entry, Run], Callable[[bool], None] | None]] = []
"""Each sees a run before it starts. What it returns is then told whether that was compiled."""

depth = 0
"""How many tapes are being compiled or run, by the thread that holds their lock."""

_interpreted_runs = metrics.counter("ExecuteInterpreted")
_compiled_runs = metrics.counter("ExecuteCompiled")
_mixed_runs = metrics.counter("ExecuteMixed")
_last_cut = 0.0
"""Its seconds."""
_seed = 0
_seeded: weakref.WeakSet[Backend] | None = None
"""The backends that have the user's latest seed, or None if there has been no seed."""


def offer_seed(seed: int) -> None:
    global _seed, _seeded
    _seed, _seeded = seed, weakref.WeakSet()


def cut(state: DeviceState, executor: Hooks, cause: str, site: str | None = None) -> None:
    """Run everything pending on a device. At the end of a step, the last run may stay in flight."""
    global depth
    may_leave = cause in _NEEDS_NO_RESULT
    with lock:
        if state.is_exporting and (may_leave or cause == events.SYNCHRONIZE):
            return
        # It repeats if a signal's handler returns, or one or a finalizer records meanwhile.
        while state.has_pending_ops:
            if state.unfinished and state.unfinished.in_flight:
                if may_leave and not state.tape.length:
                    return
                wait_for_run(state)
                continue
            if state.pending_writes and not state.unfinished:
                futures.wait_for_inputs(state)
            site = site or user_line()
            start = time.perf_counter()
            backend = current_backend()
            executor_key = executor.graph_key(state.device)
            with HeldInterrupt():
                run = state.seal()
                placement = sharding.placement_of_run(run, backend) if sharding.is_in_use else None
                executor_key += digest_of(placement) if placement else ""
                entry = cache.entry_for(run.tape, executor_key, site)
                entry.placement = placement
            events.current.seconds["recording"] += start - (run.tape.started or start)
            run.tape.started = 0.0
            afterwards = [observer(entry, run) for observer in observers]
            depth += 1
            try:
                calls = _run_somehow(entry, run, backend, executor)
            finally:
                depth -= 1
            _report(entry, cause, site, time.perf_counter() - start, calls)
            for finish in filter(None, afterwards):
                finish(bool(calls))
            for each in (entry, *(entry.schedule.entries() if entry.schedule else ())):
                if each.trial is not None and backend is not None:
                    first_run.follow_up(each, backend, executor)
            _announce(entry, cause, site, calls)


def wait_for_run(state: DeviceState) -> None:
    """Wait for the run that is in flight, if one is, and finish it. Later ops stay pending."""
    global depth
    if state.unfinished:
        with lock:
            if (run := state.unfinished) and run.in_flight:
                depth += 1
                try:
                    run.in_flight()
                finally:
                    depth -= 1


def raise_failure(state: DeviceState) -> None:
    """Raise, once, the first error among this thread's ops, or an ended thread's, on a device."""
    if not state.errors.unraised:
        return
    with lock:
        me, unraised = threading.current_thread(), state.errors.unraised
        ours = [each for each in unraised if each is me or not each.is_alive()]
        if not ours:
            return
        failure = unraised.pop(ours[0])
        if not unraised:
            state.errors.stale.clear()
        drop_poisoned_state()
    raise failure.error()


def raise_lack_of_memory(state: DeviceState) -> None:
    """It does not wait for a read, since a program may want to try the step again, smaller."""
    failure = state.errors.unraised.get(threading.current_thread())
    if failure is not None and is_out_of_memory(failure.error()):
        raise_failure(state)


def _run_somehow(entry: Entry, run: Run, backend: Backend | None, executor: Hooks) -> _Calls:
    if backend is None or (sharding.is_in_use and _is_set_up(entry, run)):
        _interpret(entry, run)
        return []
    compiled = None
    in_regions: regions.RunInRegions | None = None
    try:
        if entry.placement and regions.schedule_for(entry, run, backend):
            in_regions = regions.ShardedRunInRegions(entry, run, backend, executor)
        else:
            compiled = selection.executable_for(entry, run, backend, executor)
            if compiled is None and regions.schedule_for(entry, run, backend):
                in_regions = regions.RunInRegions(entry, run, backend, executor)
        start = time.perf_counter()
        has_run = compiled is not None and _run(compiled, entry, run, backend, executor)
    except Warning:
        raise  # The user has made warnings errors. The run is still to be done.
    except Exception as error:
        _recover(error, entry, run, backend, compiled)
        return []
    if in_regions is not None:
        return _run_in_regions(in_regions, entry, backend)
    if not has_run:
        _interpret(entry, run)
    calls = [(entry, compiled)] if compiled and has_run else []
    if entry.trial is not None:  # Its time says nothing about either side.
        return calls if entry.trial[0].mismatch is None else []
    is_one_whole_run = run.is_settled and (has_run or compiled is None)
    if is_one_whole_run and (entry.speed_check or entry.is_candidate):
        policy.after_run(entry, time.perf_counter() - start, _last_cut, backend, executor)
    return calls


def _is_set_up(entry: Entry, run: Run) -> bool:
    """Whether it may be making weights that are yet to be marked. One device must not get those."""
    is_on_host = BackendData not in map(type, run.values.values())
    return entry.placement is None and entry.sightings == 1 and is_on_host


def _recover(
    error: Exception, entry: Entry, run: Run, backend: Backend, compiled: Compiled | None
) -> None:
    if run.is_settled and not isinstance(error, InputsLost):
        return  # By a handler's cut.
    if is_out_of_memory(error):
        traceback.clear_frames(error.__traceback__)  # They hold the run's memory.
    failure = None if run.is_settled else _interpret(entry, run)
    _report_fault(error, entry, backend, compiled, failure)


def _run_in_regions(run: regions.RunInRegions, entry: Entry, backend: Backend) -> _Calls:
    _pass_seed_to(backend)
    if not run.run():
        return []
    calls = run.compiled_calls
    is_all = len(calls) == len(entry.schedule.calls)
    (_compiled_runs if is_all else _mixed_runs if calls else _interpreted_runs).value += 1
    if fault := run.fault:
        _report_fault(fault.error, fault.region, backend, fault.compiled, run.failure)
    run.note_costs()
    return calls


def _pass_seed_to(backend: Backend) -> None:
    if _seeded is not None and backend not in _seeded:
        backend.set_seed(_seed)
        _seeded.add(backend)


def _run(compiled: Compiled, entry: Entry, run: Run, backend: Backend, executor: Hooks) -> bool:
    _pass_seed_to(backend)
    is_checked = first_run.is_due(compiled, backend)
    span = events.span("checking" if is_checked else "compiled", entry.number)
    with span, HeldInterrupt(), bare_kernels(), no_overrides():
        if run.is_settled or run.done or run.in_flight:  # By a handler's cut.
            return False
        _compiled_runs.value += 1
        if is_checked:
            return first_run.run_checked(compiled, entry, run, executor)
        finish = compiled.start(run, executor.execute)
        if not _may_stay_in_flight(compiled, entry):
            return finish()
        run.leave_in_flight(
            functools.partial(_finish_in_flight, finish, entry, run, backend, compiled)
        )
        return True


def _may_stay_in_flight(compiled: Compiled, entry: Entry) -> bool:
    """Not if it is being timed, a collective may write its inputs, or an executor counts memory."""
    is_watched = entry.speed_check or states[entry.ordinal].pending_writes or Buffer.watcher
    return compiled.would_wait and not is_watched


def _finish_in_flight(
    finish: Callable[[], bool], entry: Entry, run: Run, backend: Backend, compiled: Compiled
) -> None:
    try:
        with events.span("waiting"), HeldInterrupt(), bare_kernels(), no_overrides():
            if run.in_flight is None:  # A handler has read meanwhile.
                return
            run.in_flight = None
            has_passed = finish()
    except Exception as error:
        return _recover(error, entry, run, backend, compiled)
    if not has_passed:
        _interpret(entry, run)


def _interpret(entry: Entry, run: Run) -> Failure | None:
    with (
        events.span("interpreted", entry.number),
        HeldInterrupt() as interrupt,
        threads.sharing_cores(),
        bare_kernels(),
        no_overrides(),
    ):
        if run.is_settled or run.in_flight:
            return None
        _interpreted_runs.value += 1
        allocator.release(entry.program.nbytes)
        graph_pool.make_room(entry.program.nbytes)
        evict(run.values, entry.program.layouts)
        return interpret(run.reordered or entry.program, run, interrupt)


def _report_fault(
    error: Exception,
    entry: Entry,
    backend: Backend,
    compiled: Compiled | None,
    failure: Failure | None,
) -> None:
    """Compiling or running raised. The interpreter has since finished, with that `failure`."""
    is_shared = compiled is not None and compiled.plan.fit is not None
    compile_state = entry.family.compile_state if is_shared else entry.compile_state
    if isinstance(error, InputsLost):
        compile_state.give_up()
        raise error
    if is_short := compiled is not None and is_out_of_memory(error):
        events.note("not compiled", f"graph {entry.number}: {OUT_OF_MEMORY}", entry.cut_site)
    if is_short or (failure is not None and compiled is not None):
        return  # The machine or the data was at fault, not the backend.
    compile_state.give_up()
    jobs.note_failure(entry, error)
    if config.compile == "blocking" and not isinstance(error, BackendUnavailable):
        raise error
    jobs.warn_of_failure(error, entry, config.backend, backend)


def _report(entry: Entry, cause: str, site: str, seconds: float, calls: _Calls) -> None:
    global _last_cut
    _last_cut, ops = seconds, len(entry.program.instructions)
    how = "compiled" if calls else "interpreted"
    events.logger.debug(
        "graph %d (%d ops) ran %s, cut by %s at %s", entry.number, ops, how, cause, site
    )
    metrics.sample("GraphSize", ops, unit="")
    events.note("cut", cause, site, seconds)
    is_whole = any(each is entry for each, _ in calls) or (
        entry.schedule is not None and len(calls) == len(entry.schedule.calls)
    )
    events.current.recent.append((is_whole, site))
    if not calls:
        entry.seconds += seconds
    for name, line in _backend_fallbacks(calls):
        events.note("backend fallback", name, line)


def _announce(entry: Entry, cause: str, site: str, calls: _Calls) -> None:
    misfit, entry.misfit = entry.misfit, None
    if events.listeners:
        events.announce("cut", cause, site)
        if entry.sightings == 1:
            events.announce("new graph", str(entry.number), site)
        if misfit:
            events.announce("recompile", *misfit)
        for name, line in _backend_fallbacks(calls):
            events.announce("fallback", name, line)


def _backend_fallbacks(calls: _Calls) -> list[tuple[str, str]]:
    return [x for entry, each in calls if each.left_over for x in _left_over(entry, each)]


def _left_over(entry: Entry, compiled: Compiled) -> list[tuple[str, str]]:
    """The name of each op left to PyTorch, with a line that recorded one of its family."""
    if compiled.left_over_lines is None:
        lines = collections.defaultdict(list)
        for each, line in zip(entry.program.instructions, entry.lines, strict=True):
            lines[each.signature.operator.family].append(line)
        turns = {family: itertools.cycle(found) for family, found in lines.items()}
        compiled.left_over_lines = [
            (f"aten::{x.name}", next(turns[x.family]) if x.family in turns else entry.cut_site)
            for x in map(operator_for, compiled.left_over)
        ]
    return compiled.left_over_lines


@atexit.register
def _report_unraised() -> None:
    for state in states.values():
        wait_for_run(state)
        for failure in state.errors.unraised.values():
            message = f"an op failed, and nothing was read afterwards: {failure.message}"
            warnings.warn(message, stacklevel=1)
