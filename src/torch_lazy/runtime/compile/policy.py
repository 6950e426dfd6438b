"""When a graph is compiled, compiled again, or left to the interpreter."""

import gc
import itertools
from collections.abc import Iterable
from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy._torch import flags
from torch_lazy.backends.base import Backend, BackendUnavailable, serializes
from torch_lazy.backends.registry import factory_named
from torch_lazy.config import config
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.runtime import events
from torch_lazy.runtime.cache.compile_state import CompileState
from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.runtime.compile import build, jobs, queue, threads
from torch_lazy.runtime.compile.build import Compiler
from torch_lazy.runtime.compile.jobs import Job
from torch_lazy.runtime.execute.runner import Compiled
from torch_lazy.runtime.hooks import Hooks
from torch_lazy.trace.run import Run

MAX_COMPILES_PER_GRAPH = 8
MAX_COMPILES_PER_FAMILY = 4

MEMBERS_TO_FIT = 3
"""Two examples fit any line, and so cannot tell a size from its square."""

SECONDS_PER_GRAPH = 1.0
SECONDS_PER_OP = 5e-3
"""What interpreting must have cost before a compile: up to a tenth of what Inductor will take."""

DETERMINISTIC = "deterministic algorithms are on, so a compile must not end at a chance moment"


def executable_for(entry: Entry, run: Run, backend: Backend, executor: Hooks) -> Compiled | None:
    """The executable for this tape. None means: interpret."""
    entry.speed_check, entry.is_candidate = None, False
    if backend in jobs.unavailable or run.done or run.has_poisoned_input():
        return None
    program = entry.program
    if program.default_dtypes != {torch.get_default_dtype()} or program.flags != {flags.current}:
        return None
    waits = config.compile == "blocking" or not backend.may_interpret
    if not waits and torch.are_deterministic_algorithms_enabled():
        if entry.sightings > 1:
            events.note("not compiled", DETERMINISTIC, entry.cut_site)
        return None
    setting = _setting(backend)
    if entry.compile_state.setting != setting or entry.family.compile_state.setting != setting:
        _switch_to(setting, entry, compiler_for(backend, executor))
    if queue.ended:
        queue.finish_ended()

    compiled = _at_hand(entry, run, waits)
    if compiled is not None and _is_rejected(compiled):
        return None
    if compiled is None and waits:
        return _compile_now(entry, run, compiler_for(backend, executor))
    if compiled is None:
        entry.is_candidate = _learn(entry, run)
        if entry.misfit and not entry.is_candidate:
            events.note("not compiled", *entry.misfit)
            entry.misfit = None
    elif compiled.speed_check.is_open and not waits:
        entry.speed_check = compiled.speed_check
        return None if compiled.speed_check.wants_interpreter else compiled
    return compiled


def after_run(entry: Entry, seconds: float, backend: Backend, executor: Hooks) -> None:
    """Count what the run has cost, and queue a compile once that justifies one."""
    # Contention makes the check unfair: only the interpreter can do with a thread fewer.
    if (speed_check := entry.speed_check) is not None and not threads.is_contended():
        speed_check.enter(seconds, entry.work)
        if speed_check.is_too_slow:
            ratio = (
                f"{speed_check.compiled / speed_check.interpreted:.1f} times the interpreter's time"
            )
            cause = f"graph {entry.number}: its executable was slower, at {ratio}"
            events.note("not compiled", cause, entry.cut_site)
    if not entry.is_candidate:
        return
    own, shared = entry.compile_state, entry.family.compile_state
    for compile_state in (own, shared):
        compile_state.cost += seconds
        compile_state.rates.append(seconds / entry.work)
    price = SECONDS_PER_GRAPH + SECONDS_PER_OP * len(entry.program.instructions)
    # One shape that takes nearly all the time deserves code of its own.
    dominates = entry.sightings > 2 and own.cost > 0.75 * shared.cost
    if shared.cost >= price and not dominates and _suits_symbols(entry, backend):
        _queue(entry, compiler_for(backend, executor), symbolic=True)
    # Each further shape must cost more, so that many shapes make no storm of compiles.
    elif entry.sightings > 1 and own.cost >= price * (1 + shared.static_compiles):
        _queue(entry, compiler_for(backend, executor), symbolic=False)


def queue_repeated(entries: Iterable[Entry], backend: Backend, executor: Hooks) -> None:
    """Queue what has repeated and has nothing compiled, whatever it has cost."""
    compiler = compiler_for(backend, executor)
    for entry in sorted(entries, key=lambda each: -each.last_used):
        # A graph's flags are its own, and need not be today's.
        is_current = (entry.compile_state.setting or ())[:2] == _setting(backend)[:2]
        if not (is_current and entry.is_candidate) or backend in jobs.unavailable:
            continue
        _switch_to(entry.compile_state.setting, entry, compiler)
        request = jobs.request_for(entry, backend)
        if any(each.serves(request) for each in entry.executables()):
            continue
        if _suits_symbols(entry, backend):
            _queue(entry, compiler, symbolic=True)
        elif entry.sightings > 1:
            _queue(entry, compiler, symbolic=False)


def compile_again(entry: Entry, compiler: Compiler) -> None:
    """After a mismatch. Where cuts wait for the compiler, the next one does it."""
    if config.compile != "blocking" and entry.compile_state.setting[0] is compiler.backend:
        _queue(entry, compiler, symbolic=False)


def _is_rejected(compiled: Compiled) -> bool:
    return compiled.verdict.is_wrong and config.check != "on"


def compiler_for(backend: Backend, executor: Hooks) -> Compiler:
    factory = factory_named(config.backend)
    is_portable = (
        serializes(backend)
        and "__main__" not in (type(backend).__module__, getattr(factory, "__module__", None))
        and not executor._overrides("compile")
        and not config.print_passes  # Nobody sees what a worker prints.
    )
    return Compiler(config.backend, backend, executor, factory if is_portable else None)


def _setting(backend: Backend) -> tuple[Any, ...]:
    return backend, torch.get_num_threads(), flags.current, config.skip_passes


def _switch_to(setting: object, entry: Entry, compiler: Compiler) -> None:
    """A new compile state starts with whatever an earlier process has left on the disk."""
    family = entry.family
    is_new = setting not in family.compile_states
    family.compile_state = family.compile_states.setdefault(
        setting, CompileState(setting, MAX_COMPILES_PER_FAMILY)
    )
    if is_new and compiler.backend.accepts_sizes:
        stored = (_stored(entry, compiler, variant) for variant in range(jobs.STORED_VARIANTS))
        found = [*filter(None, itertools.takewhile(bool, stored))]
        family.compile_state.compiled = [each for each in found if not each.verdict.is_wrong]
        if len(family.compile_state.compiled) < len(found):
            family.compile_state.compiles_left = 0
    is_new = setting not in entry.compile_states
    entry.compile_state = entry.compile_states.setdefault(
        setting, CompileState(setting, MAX_COMPILES_PER_GRAPH)
    )
    if is_new and (own := _stored(entry, compiler, None)):
        entry.compile_state.compiled = [] if own.verdict.to_leave else [own]
        family.compile_state.left |= own.plan.left | own.verdict.to_leave
        if own.verdict.is_wrong and not own.verdict.to_leave:
            cause = f"graph {entry.number}: its executable gave wrong results in an earlier process"
            events.note("not compiled", cause, entry.cut_site)


def _stored(entry: Entry, compiler: Compiler, variant: int | None) -> Compiled | None:
    key = jobs.disk_key(entry, compiler, variant)
    compiled = None if key is None else build.load(key, entry.program, compiler)
    if compiled is not None:
        metrics.increment("DiskCacheHit", len(compiled.plan.graphs))
        # Its successor must serve the other process too, or the two would take turns to compile.
        profile = entry.profile if variant is None else entry.family.profile
        profile.outputs.update(compiled.plan.lowered.output_slots)
        profile.unlike_compiled |= compiled.plan.varying
    return compiled


def _at_hand(entry: Entry, run: Run, waits: bool) -> Compiled | None:
    for compiled in entry.executables():
        if compiled.fits(run) and (waits or not compiled.speed_check.is_too_slow):
            return compiled
    return None


def _learn(entry: Entry, run: Run) -> bool:
    """Learn from a tape that nothing compiled will run. Gives whether a compile would help."""
    entry.profile.observe(run)
    helps, change = True, None
    for compiled in entry.executables():
        positions, slots = compiled.misfits(run)
        entry.profile.unlike_compiled |= positions
        change = change or _change(entry, positions, slots)
        if compiled.speed_check.is_too_slow or (
            compiled.plan.fit is None and _is_rejected(compiled)
        ):
            return False
        stuck = positions & compiled.plan.varying  # Constants that cannot become inputs.
        helps &= stuck.isdisjoint(entry.profile.varying)
        if stuck and compiled.plan.fit:
            entry.family.compile_state.compiles_left = 0
    entry.family.observe(entry)
    entry.misfit = change
    return helps


def _suits_symbols(entry: Entry, backend: Backend) -> bool:
    family = entry.family
    enough = len(family.examples) >= MEMBERS_TO_FIT
    is_whole = not jobs.left_in(entry, backend)  # Stages take no symbols.
    return backend.accepts_sizes and enough and family.compile_state.compiles_left > 0 and is_whole


def _queue(entry: Entry, compiler: Compiler, symbolic: bool) -> None:
    shared = entry.family.compile_state
    compile_state = shared if symbolic else entry.compile_state
    if compile_state.is_queued or shared.is_queued or compile_state.compiles_left <= 0:
        return
    compile_state.is_queued = True
    if not symbolic and not compile_state.compiled:
        shared.static_compiles += 1
        shared.cost = max(shared.cost - compile_state.cost, 0.0)
    queue.submit(Job(entry, compiler, symbolic))


def _compile_now(entry: Entry, run: Run, compiler: Compiler) -> Compiled | None:
    compile_state = entry.compile_state
    # It has failed. One that only changes too often is no reason to download a model.
    if (
        config.compile != "blocking"
        and compile_state.compiles_left <= 0
        and not compile_state.compiled
    ):
        return None
    # Results that only young garbage holds must not become outputs, or what is compiled would
    # depend on when the collector last ran.
    gc.collect(1)
    with HeldInterrupt():
        run.drop_dead()
    if run.is_settled:
        return None
    if compiled := _at_hand(entry, run, waits=True):
        return compiled
    if _learn(entry, run) and _suits_symbols(entry, compiler.backend):
        job = Job(entry, compiler, symbolic=True)
        try:
            job.run()
        except BackendUnavailable:
            raise
        except Exception as error:
            job.finish(error)
        else:
            job.finish(None)
        if not run.is_settled and (compiled := _at_hand(entry, run, waits=True)):
            return compiled
    job = Job(entry, compiler, symbolic=False)
    job.run()
    job.finish(None)
    return compile_state.compiled[0]


def _change(entry: Entry, positions: set[int], slots: set[int]) -> tuple[str, str] | None:
    """Why an executable does not fit, and the line to blame."""
    if not positions and not slots:
        return None
    for each, line in zip(entry.program.instructions, entry.lines, strict=True):
        name = f"aten::{each.signature.operator.name}"
        for i, slot in enumerate(each.slots):
            if each.first_number + i in positions:
                what = "a scalar" if slot is None else "the offset of an operand"
                return f"graph {entry.number}: {what} of {name} changed", line
        if not slots.isdisjoint([*each.results, *each.written]):
            return f"graph {entry.number}: the result of {name} is now kept", line
    return None
