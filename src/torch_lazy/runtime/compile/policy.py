"""When a graph is compiled, compiled again, or left to the interpreter."""

from collections.abc import Iterable, Iterator, Mapping

import torch

from torch_lazy.backends.base import Backend
from torch_lazy.config import config
from torch_lazy.runtime import events
from torch_lazy.runtime.cache import disk
from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.runtime.compile import jobs, queue, threads
from torch_lazy.runtime.compile.build import Compiler
from torch_lazy.runtime.compile.jobs import Job
from torch_lazy.runtime.compile.selection import compiler_for, setting_for, suits_symbols, switch_to
from torch_lazy.runtime.hooks import Hooks

SECONDS_PER_GRAPH = 1.0
SECONDS_PER_OP = 5e-3
"""What interpreting must have cost before a compile: up to a tenth of what Inductor will take."""

NEIGHBOURS_SHARE, NEIGHBOURS_SECONDS = 0.1, 0.01
"""A run counts for this share of the cut before it, up to a limit: small graphs follow large."""

LEAST_SHARE = 0.25
"""This much counts of a run that does little but read its inputs."""

SECONDS_PER_CALL = 1.25e-4
REGIONS_LOSS = 0.04
"""Against one executable, regions are taken to lose this share of a run, or their calls' cost."""

MANY_OPS = 1000
"""Inductor takes about half a minute for this many."""

MAX_WHOLE_OPS = 8000
"""A larger graph stays in its regions."""

PATIENCE = 10
"""A cut waits for a compile only when the runs have cost this many times the usual."""

_SECONDS_PER_WORK = 2e-10
"""For decisions that must not depend on a clock."""

_STORED_SECONDS = 0.25


def after_run(
    entry: Entry, seconds: float, last_cut: float, backend: Backend, executor: Hooks
) -> None:
    """Count what the run has cost, and queue a compile once that justifies one."""
    if torch.are_deterministic_algorithms_enabled():
        return _wait_if_earned(entry, backend, executor)
    _check_speed(entry, seconds)
    if entry.is_candidate:
        price, shared = _price(len(entry.program.instructions)), entry.family.compile_state
        is_first = not (shared.static_compiles or shared.compiled)
        least = min(last_cut * NEIGHBOURS_SHARE, NEIGHBOURS_SECONDS)
        cost = max(seconds * _counted_share(entry), least)
        is_earned = _has_spent(entry, cost, price) and shared.remembered > 0 and is_first
        _add_cost(entry, seconds, cost)
        _queue_if_earned(entry, is_earned, backend, executor)


def after_regions(
    entry: Entry, seconds: Mapping[Entry, float], backend: Backend, executor: Hooks
) -> None:
    """The graph earns all its regions' compiles, and later, by what they lose, one of its own."""
    if torch.are_deterministic_algorithms_enabled():
        return _wait_if_earned(entry, backend, executor)
    schedule, total = entry.schedule, sum(seconds.values())
    share = _counted_share(entry)
    is_earned = _has_spent(entry, total * share, _price(schedule.distinct_ops))
    for region, calls in schedule.regions.items():
        _check_speed(region, seconds[region] / len(calls))
        if region.is_candidate:
            _add_cost(region, seconds[region] / len(calls), seconds[region] * share)
    if entry.sightings == 1 and len(entry.family.examples) < 2:
        return None
    # All costs are in before the first job starts.
    for region in sorted(schedule.regions, key=lambda x: -jobs.priority_of(x, x.compile_state)):
        if region.is_candidate:
            _queue_if_earned(region, is_earned, backend, executor)
    _check_speed(entry, total)
    if entry.is_candidate:
        _add_cost(entry, total, max(total * REGIONS_LOSS, SECONDS_PER_CALL * len(schedule.calls)))
        if len(entry.program.instructions) <= MAX_WHOLE_OPS:
            _queue_if_earned(entry, False, backend, executor)


def _counted_share(entry: Entry) -> float:
    """No compiler saves the time to read weights, and a compile slows such a run down the most."""
    return min(1.0, LEAST_SHARE + entry.reducible_share)


def _price(ops: int) -> float:
    return SECONDS_PER_GRAPH + SECONDS_PER_OP * ops


def _check_speed(entry: Entry, seconds: float) -> None:
    # Contention makes the check unfair: only the interpreter can do with a thread fewer.
    if (speed_check := entry.speed_check) is not None and not threads.is_contended():
        speed_check.enter(seconds, entry.work)
        if speed_check.is_too_slow:
            ratio = (
                f"{speed_check.compiled / speed_check.interpreted:.1f} times the interpreter's time"
            )
            cause = f"graph {entry.number}: its executable was slower, at {ratio}"
            events.note("not compiled", cause, entry.cut_site)


def _has_spent(entry: Entry, seconds: float, price: float) -> bool:
    """Whether the family has now cost that much, in all processes together."""
    shared = entry.family.compile_state
    before, shared.spent = shared.spent, shared.spent + seconds
    is_news = before // _STORED_SECONDS < shared.spent // _STORED_SECONDS and before < price
    if is_news and shared.disk_key and len(entry.family.examples) + entry.sightings > 2:
        disk.store_cost(shared.disk_key, shared.spent)
    return shared.spent >= price


def _add_cost(entry: Entry, seconds: float, cost: float) -> None:
    """One run of it took `seconds`."""
    for compile_state in (entry.compile_state, entry.family.compile_state):
        compile_state.cost += cost
        compile_state.rates.append(seconds / entry.work)


def _queue_if_earned(entry: Entry, is_earned: bool, backend: Backend, executor: Hooks) -> None:
    """With `is_earned`, other runs than its own have paid for one compile."""
    own, shared = entry.compile_state, entry.family.compile_state
    price = _price(len(entry.program.instructions))
    # One shape that takes nearly all the time deserves code of its own.
    dominates = entry.sightings > 2 and own.cost > 0.75 * shared.cost
    if (is_earned or shared.cost >= price) and not dominates and suits_symbols(entry, backend):
        _queue(entry, compiler_for(backend, executor), symbolic=True)
    # Each further shape must cost more, so that many shapes make no storm of compiles.
    elif entry.sightings > 1 and own.cost >= price * (shared.static_compiles + (not is_earned)):
        _queue(entry, compiler_for(backend, executor), symbolic=False)


def _wait_if_earned(entry: Entry, backend: Backend, executor: Hooks) -> None:
    """Compile here and now, after a number of runs that follows from the graph alone."""
    whole = len(entry.program.instructions)
    ops = entry.schedule.distinct_ops if _prefers_regions(entry) else whole
    is_earned = entry.sightings * entry.work * _SECONDS_PER_WORK >= PATIENCE * _price(ops)
    if is_earned and entry.sightings > 2 * entry.waited_at + 1:
        entry.waited_at = entry.sightings
        for each in _uncompiled([entry], backend, executor):
            if each.compile_state.compiles_left > 0 and not each.compile_state.is_queued:
                Job(each, compiler_for(backend, executor), symbolic=False).run_here()


def queue_repeated(entries: Iterable[Entry], backend: Backend, executor: Hooks) -> None:
    """Queue what has repeated and has nothing compiled, whatever it has cost."""
    compiler, entries = compiler_for(backend, executor), sorted(entries, key=lambda x: -x.last_used)
    for entry in entries:
        entry.waited_at = entry.sightings if entry.sightings > 1 else 0
    for entry in _uncompiled(entries, backend, executor):
        if suits_symbols(entry, backend):
            _queue(entry, compiler, symbolic=True)
        elif entry.sightings > 1:
            _queue(entry, compiler, symbolic=False)


def _uncompiled(graphs: Iterable[Entry], backend: Backend, executor: Hooks) -> Iterator[Entry]:
    """Those of the graphs, or of their regions, that a compile would help."""
    entries: list[Entry] = []
    for graph in graphs:
        if not (backend.accepts_regions and _prefers_regions(graph)):
            entries.append(graph)
        elif graph.is_candidate and (graph.sightings > 1 or suits_symbols(graph, backend)):
            entries += graph.schedule.regions
    for entry in dict.fromkeys(entries):
        # A graph's flags are its own, and need not be today's.
        is_current = (entry.compile_state.setting or ())[:2] == setting_for(backend)[:2]
        if is_current and entry.is_candidate and backend not in jobs.unavailable:
            switch_to(entry.compile_state.setting, entry, compiler_for(backend, executor))
            request = jobs.request_for(entry, backend)
            if not any(each.serves(request) for each in entry.executables()):
                yield entry


def _prefers_regions(entry: Entry) -> bool:
    """For a program that waits: whether they save it half a minute, or much at little loss."""
    if (schedule := entry.schedule) is None:
        return False
    saved = len(entry.program.instructions) - schedule.distinct_ops
    seconds = entry.work * _SECONDS_PER_WORK
    loses_little = SECONDS_PER_CALL * len(schedule.calls) <= seconds * REGIONS_LOSS
    return bool(saved >= MANY_OPS or (saved >= schedule.distinct_ops and loses_little))


def compile_again(entry: Entry, compiler: Compiler) -> None:
    """After a mismatch. Where cuts wait for the compiler, the next one does it."""
    if config.compile != "blocking" and entry.compile_state.setting[0] is compiler.backend:
        _queue(entry, compiler, symbolic=False)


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
