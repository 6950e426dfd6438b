"""Which executable a run gets: one at hand, one from the disk, or one that it waits for."""

import gc
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy._torch import flags
from torch_lazy.backends.base import Backend, serializes
from torch_lazy.backends.registry import factory_named
from torch_lazy.config import config
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.runtime import events
from torch_lazy.runtime.cache import disk
from torch_lazy.runtime.cache.compile_state import CompileState
from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.runtime.compile import build, jobs, queue
from torch_lazy.runtime.compile.build import Compiler
from torch_lazy.runtime.compile.jobs import Job
from torch_lazy.runtime.execute.runner import Compiled
from torch_lazy.runtime.hooks import Hooks
from torch_lazy.trace.run import Run

MAX_COMPILES_PER_GRAPH = 8
MAX_COMPILES_PER_FAMILY = 4

_PROFILED_RUNS = 11
"""A prime, so that steps which differ in turns are all seen."""

MEMBERS_TO_FIT = 3
"""Two examples fit any line, and so cannot tell a size from its square."""


def waits_for(backend: Backend) -> bool:
    """Whether a cut waits for the compiler."""
    return config.compile == "blocking" or not backend.may_interpret


def may_run_compiled(entry: Entry, run: Run, backend: Backend) -> bool:
    if backend in jobs.unavailable or run.done or run.has_poisoned_input():
        return False
    dtypes, recorded_under = entry.program.default_dtypes, entry.program.flags
    return dtypes == {torch.get_default_dtype()} and recorded_under == {flags.current}


def executable_for(entry: Entry, run: Run, backend: Backend, executor: Hooks) -> Compiled | None:
    """The executable for this whole tape, if there is one."""
    entry.speed_check, entry.is_candidate = None, False
    if not may_run_compiled(entry, run, backend):
        return None
    # The interpreter would bring all of a sharded model to the host.
    waits = waits_for(backend) or entry.placement is not None
    _take_setting(entry, backend, executor)
    if queue.ended:
        queue.finish_ended()
    if not waits:
        return _without_waiting(entry, [run], may_swap(entry))
    if (compiled := _at_hand(entry, [run], waits)) is None:
        return _compile_now(entry, run, compiler_for(backend, executor))
    return None if _is_rejected(compiled) else compiled


def executable_for_region(
    region: Entry, caller: Entry, calls: Sequence[Run], backend: Backend, executor: Hooks
) -> Compiled | None:
    """The one that fits all of a run's calls of the region."""
    region.speed_check, region.is_candidate, region.misfit = None, False, None
    region.sightings += 1
    _take_setting(region, backend, executor)
    return _without_waiting(region, calls, may_swap(caller))


def may_swap(entry: Entry) -> bool:
    """Under deterministic algorithms, not at the chance moment at which a compile ends."""
    return entry.waited_at > 0 or not torch.are_deterministic_algorithms_enabled()


def _without_waiting(entry: Entry, runs: Sequence[Run], swaps: bool) -> Compiled | None:
    compiled = _at_hand(entry, runs, waits=False) if swaps else None
    if compiled is None and _learns_little(entry):
        entry.is_candidate = True
    elif compiled is None:
        entry.is_candidate = _learn(entry, runs)
        if entry.misfit and not entry.is_candidate:
            events.note("not compiled", *entry.misfit)
            entry.misfit = None
    elif _is_rejected(compiled):
        return None
    elif compiled.speed_check.is_open and not torch.are_deterministic_algorithms_enabled():
        entry.speed_check = compiled.speed_check
        return None if compiled.speed_check.wants_interpreter else compiled
    return compiled


def _learns_little(entry: Entry) -> bool:
    """Whether to skip profiling a run by regions. It serves only the whole graph's late compile."""
    is_sampled = entry.sightings < _PROFILED_RUNS or entry.sightings % _PROFILED_RUNS == 0
    return entry.schedule is not None and not is_sampled and not entry.executables()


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


def setting_for(backend: Backend) -> tuple[Any, ...]:
    return backend, torch.get_num_threads(), flags.current, config.skip_passes


def _take_setting(entry: Entry, backend: Backend, executor: Hooks) -> None:
    setting = setting_for(backend)
    if entry.compile_state.setting != setting or entry.family.compile_state.setting != setting:
        switch_to(setting, entry, compiler_for(backend, executor))


def switch_to(setting: object, entry: Entry, compiler: Compiler) -> None:
    """A new compile state starts with whatever an earlier process has left on the disk."""
    family = entry.family
    is_new = setting not in family.compile_states
    family.compile_state = family.compile_states.setdefault(
        setting, CompileState(setting, MAX_COMPILES_PER_FAMILY)
    )
    if is_new and not entry.is_region and jobs.disk_key(entry, compiler, 0):
        shared = family.compile_state
        shared.spent = shared.remembered = disk.load_cost(shared.disk_key or "")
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


def _at_hand(entry: Entry, runs: Sequence[Run], waits: bool) -> Compiled | None:
    for compiled in entry.executables():
        if all(map(compiled.fits, runs)) and (waits or not compiled.speed_check.is_too_slow):
            return compiled
    return None


def _learn(entry: Entry, runs: Sequence[Run]) -> bool:
    """Learn from runs that nothing compiled will run. Gives whether a compile would help."""
    for run in runs:
        entry.profile.observe(run)
    helps, change = True, None
    for compiled, run in itertools.product(entry.executables(), runs):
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


def suits_symbols(entry: Entry, backend: Backend) -> bool:
    family = entry.family
    enough = len(family.examples) >= MEMBERS_TO_FIT
    is_whole = not jobs.left_in(entry, backend)  # Stages take no symbols.
    return backend.accepts_sizes and enough and family.compile_state.compiles_left > 0 and is_whole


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
    if compiled := _at_hand(entry, [run], waits=True):
        return compiled
    if _learn(entry, [run]) and suits_symbols(entry, compiler.backend):
        Job(entry, compiler, symbolic=True).run_here()
        if compiler.backend in jobs.unavailable:
            return None
        if not run.is_settled and (compiled := _at_hand(entry, [run], waits=True)):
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
