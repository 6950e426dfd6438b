"""`explain()`: what made new graphs, cuts and fallbacks, and where the time went."""

import collections
import itertools

import torch

from torch_lazy import metrics
from torch_lazy.backends.base import unapplied_patches
from torch_lazy.backends.registry import INTERPRETER
from torch_lazy.config import config
from torch_lazy.diagnostics import page
from torch_lazy.diagnostics.difference import describe_new
from torch_lazy.diagnostics.places import costly_places
from torch_lazy.diagnostics.summary import Finding, Summary, counted, duration
from torch_lazy.runtime import cuts, events
from torch_lazy.runtime.cache.compile_state import CompileState
from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.runtime.compile import jobs, queue
from torch_lazy.trace.storage.buffer import bytes_held
from torch_lazy.trace.tape import lock

_REGIONS = "Nothing: each region is compiled once, however often it is called."
_UNTUNED = "Nothing: the results are right, but the code or its compile may be slower."


class Report(Summary):
    """`str()` of it is the text, `html()` a self-contained page, and a notebook renders it."""

    def __str__(self) -> str:
        total = sum(self.times.values()) or 1
        split = (f"{name} {duration(x)} ({x / total:.0%})" for name, x in self.times.items())
        lines = [self.verdict, self.headline, f"Time: {', '.join(split)}"]
        for rank, each in enumerate(self.findings, 1):
            lines += [
                "",
                f"{rank}. {each.summary} ({duration(each.seconds)})",
                f"   at {each.site}",
            ]
            lines += [f"   {detail}" for detail in each.details]
            lines += [f"   Fix: {each.fix}"]
        return "\n".join(lines)

    __repr__ = __str__

    def html(self) -> str:
        return page.whole_page(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)


def explain() -> Report:
    """Report on everything since the start, or since `metrics.reset()`. It needs no setting."""
    with lock:
        queue.finish_ended()
        now, entries = events.current, cuts.cache.entries()
        places, spans, seconds = dict(now.places), list(now.spans), now.seconds.copy()
        new_graphs = events.next_graph - now.first_graph
        running = queue.running()
        recent = list(now.recent)
        ran = {span.graph for span in spans}
        graphs = [x for x in entries if x.number >= now.first_graph or x.number in ran]
        regions = _regions(graphs, running)

    findings = _new_graphs(entries, now.first_graph) + regions + costly_places(places)
    findings += [
        Finding("untuned", f"torch {torch.__version__}", f"no {name} patch", (why,), 0.0, _UNTUNED)
        for name, why in unapplied_patches.items()
    ]
    findings.sort(key=lambda each: (each.planned, -each.seconds))
    cut_count = sum(metrics.counter_value(x) or 0 for x in ("CachedCompile", "UncachedCompile"))
    names = (name for name in metrics.counter_names() if name.startswith("aten::"))
    fallbacks = sum(metrics.counter_value(name) or 0 for name in names)
    headline = (
        f"{counted(now.steps, 'step')}, {counted(cut_count, 'cut')}, "
        f"{counted(metrics.counter_value('BackendCompile') or 0, 'compile')}, "
        f"{counted(fallbacks, 'fallback')}, {counted(bytes_held(), 'byte')} on the device"
    )
    dropped = new_graphs - sum(entry.number >= now.first_graph for entry in entries)
    if dropped:
        headline += f"; the cache has dropped {dropped:,} of the graphs, which are not shown"
    times = {
        "recording": seconds["recording"],
        "compiling": seconds["compiling"] + sum(running.values()),
        "running": seconds["compiled"] + seconds["interpreted"] + seconds["fallback"],
        "checking": seconds["checking"],
        "waiting": seconds["waiting"],
    }
    verdict = _verdict(recent, [x for x in findings if x.kind in ("cut", "backend fallback")])
    return Report(verdict, headline, times, findings, graphs, spans)


def _new_graphs(entries: list[Entry], first: int) -> list[Finding]:
    """One finding for all the graphs that arose in the same way on the same line.

    It leaves out the first, and those that found an executable: such as a decoder's new lengths.
    """
    groups: dict[tuple[str, str], list[tuple[Entry, str]]] = collections.defaultdict(list)
    for i, entry in enumerate(entries):
        if entry.number >= first and i and entry.seconds and not _is_served(entry):
            difference = describe_new(entry, entries[:i])
            groups[difference.site, difference.fix].append((entry, difference.text))
    return [
        Finding(
            "new graph",
            site,
            counted(len(members), "new graph"),
            tuple(
                f"graph {x.number} ({counted(len(x.lines), 'op')}, "
                f"{counted(x.sightings, 'run')}): {text}"
                for x, text in members
            ),
            sum(entry.seconds for entry, _ in members),
            fix,
        )
        for (site, fix), members in groups.items()
    ]


def _is_served(entry: Entry) -> bool:
    """Whether its family now has code for many sizes."""
    parts = entry.schedule.regions if entry.schedule else ()
    is_shared = (each.family.compile_state.compiled for each in (entry, *parts))
    return any(is_shared)


def _regions(graphs: list[Entry], running: dict[queue.Job, float]) -> list[Finding]:
    """For the latest graph of each family that has repeated in regions."""
    compiling = {x.compile_state: t for x, t in running.items() if isinstance(x, jobs.Job)}
    latest = {x.family: x for x in sorted(graphs, key=lambda x: x.last_used) if x.schedule}
    findings = []
    for entry in (x for x in latest.values() if x.sightings > 1 or len(x.family.examples) > 1):
        regions = entry.schedule.regions
        details = [
            f"{counted(len(x.lines), 'op')} from {x.lines[0]}, {counted(len(calls), 'call')}: "
            f"{_state_of(x, compiling)}"
            for x, calls in regions.items()
        ]
        details.append(f"the whole graph: {_state_of(entry, compiling)}")
        summary = f"graph {entry.number} has {counted(len(regions), 'region')}"
        seconds = sum(x.seconds for x in regions)
        findings.append(
            Finding("regions", entry.cut_site, summary, tuple(details), seconds, _REGIONS, True)
        )
    return findings


def _state_of(entry: Entry, compiling: dict[CompileState, float]) -> str:
    for each in (entry.compile_state, entry.family.compile_state):
        if each in compiling:
            return f"compiling for {duration(compiling[each])}"
        if each.is_queued:
            return "queued"
    for code in entry.executables():
        if not (code.verdict.is_wrong or code.speed_check.is_too_slow):
            return f"compiled in {duration(code.seconds)}" if code.seconds else "loaded from disk"
    return "not compiled"


def _verdict(recent: list[tuple[bool, str]], costly: list[Finding]) -> str:
    if not recent:
        return "torch_lazy: nothing has run yet."
    compiled = sum(is_compiled for is_compiled, _ in recent)
    # What came before the latest interpreted cut was warming up.
    streak = [*itertools.takewhile(lambda each: each[0], reversed(recent))]
    sites = {site for _, site in streak}
    if len(streak) * 2 >= len(recent):
        ran = f"the last {counted(len(streak), 'cut')} ran compiled"
        if any(each.kind == "backend fallback" or each.site in sites for each in costly):
            return f"torch_lazy is running compiled, but in pieces: {ran}. See the list below."
        return f"torch_lazy is running well: {ran}."
    ran = f"{compiled} of the last {counted(len(recent), 'cut')} ran compiled"
    if config.backend == INTERPRETER:
        return "torch_lazy is interpreting every graph, as config.backend asks."
    if waiting := queue.length():
        return f"torch_lazy is warming up: {ran}, with {counted(waiting, 'compile')} to go."
    return f"torch_lazy is mostly interpreting: {ran}. A graph must repeat to earn its compile."
