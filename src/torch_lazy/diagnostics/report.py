"""`explain()`: what made new graphs, cuts and fallbacks, and where the time went."""

import collections

import torch

from torch_lazy.backends.base import unapplied_patches
from torch_lazy.diagnostics import page
from torch_lazy.diagnostics.difference import describe_new
from torch_lazy.diagnostics.summary import Finding, Summary, counted, duration
from torch_lazy.runtime import cuts, events
from torch_lazy.runtime.cache.compile_state import CompileState
from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.runtime.compile import jobs, queue
from torch_lazy.trace.storage.buffer import bytes_held
from torch_lazy.trace.tape import lock

_FIXES_BY_CAUSE = {
    events.READ: "Read the value after the step, with add_step_closure, or keep it on the device.",
    events.LONG_TAPE: "Call mark_step() once in each iteration, for a smaller graph.",
    events.FLAG: "Ops run under the flags of their call. Set each flag once, before the loop.",
}
_FIXES = {
    "cut": "This op needs its operands' values. Move it to the start or the end of the step.",
    "fallback": (
        "Use an op whose result's shape does not depend on data, such as torch.where for a mask. "
        "For a custom op, call register_shape_function."
    ),
    "backend fallback": "Use ops that the backend has: see python -m torch_lazy ops.",
    "recompile": "Nothing, if it happens once. Otherwise keep that the same in every step.",
    "not compiled": "It was interpreted. Keep that value fixed, or mend the compiler's error.",
    "mismatch": "Nothing: the results are right. Send the script to the compiler's makers.",
    "not checked": "Make room, in memory or in config.cache_dir's file system.",
}
_REGIONS = "Nothing: each region is compiled once, however often it is called."
_UNTUNED = "Nothing: the results are right, but the code or its compile may be slower."


class Report(Summary):
    """`str()` of it is the text, `html()` a self-contained page, and a notebook renders it."""

    def __str__(self) -> str:
        total = sum(self.times.values()) or 1
        split = (f"{name} {duration(x)} ({x / total:.0%})" for name, x in self.times.items())
        lines = [self.headline, f"Time: {', '.join(split)}"]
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
        ran = {span.graph for span in spans}
        graphs = [x for x in entries if x.number >= now.first_graph or x.number in ran]
        regions = _regions(graphs, running)

    def total(*kinds: str) -> int:
        return sum(tally.count for (kind, _, _), tally in places.items() if kind in kinds)

    findings = _new_graphs(entries, now.first_graph) + regions
    findings += [_place(*key, tally) for key, tally in places.items()]
    findings += [
        Finding("untuned", f"torch {torch.__version__}", f"no {name} patch", (why,), 0.0, _UNTUNED)
        for name, why in unapplied_patches.items()
    ]
    findings.sort(key=lambda each: (each.planned, -each.seconds))
    headline = (
        f"torch_lazy: {counted(now.steps, 'step')}, {counted(total('cut'), 'cut')}, "
        f"{counted(new_graphs, 'new graph')}, "
        f"{counted(total('fallback', 'backend fallback'), 'fallback')}, "
        f"{counted(bytes_held(), 'byte')} on the device"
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
    return Report(headline, times, findings, graphs, spans)


def _new_graphs(entries: list[Entry], first: int) -> list[Finding]:
    """One finding for all the graphs that arose in the same way on the same line."""
    groups: dict[tuple[str, str], list[tuple[Entry, str]]] = collections.defaultdict(list)
    for i, entry in enumerate(entries):
        if entry.number >= first:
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


def _place(kind: str, cause: str, site: str, tally: events.Tally) -> Finding:
    planned = kind == "cut" and cause in events.PLANNED
    fix = "Nothing: this cut is planned." if planned else _FIXES_BY_CAUSE.get(cause, _FIXES[kind])
    cause, *details = cause.split("\n")
    summary = {
        "cut": f"{counted(tally.count, 'cut')} by {cause}",
        "fallback": f"{counted(tally.count, 'fallback')} of {cause}",
        "backend fallback": f"{counted(tally.count, 'fallback')} of {cause}, out of the backend",
        "recompile": f"{counted(tally.count, 'recompile')} of {cause}",
        "not compiled": f"{counted(tally.count, 'missed compile')} of {cause}",
        "mismatch": f"a mismatch in {cause}",
        "not checked": f"no check of {cause}",
    }[kind]
    return Finding(kind, site, summary, tuple(details), tally.seconds, fix, planned)
