"""The tables for `speed.py`'s results. A row is one workload: each system's figures, by name."""

import itertools
import statistics
from collections.abc import Iterable

from catalogue import GROUPS, MEMORY_ONLY
from turns import spread

BEST = "the best of PyTorch's"
"""In each row, whichever of eager and `torch.compile` is fastest, with any settings."""


def rows(results: dict, workloads: Iterable[str]) -> dict[str, dict]:
    return {name: results["workloads"][name] for name in workloads if name in results["workloads"]}


def groups(results: dict) -> dict[str, dict[str, dict]]:
    return {group: table for group, names in GROUPS.items() if (table := rows(results, names))}


def systems_in(table: dict[str, dict]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(table.values())))


def fault(figures: dict | None) -> str | None:
    """Why these figures do not count."""
    if figures is None:
        return "not run"
    if "failure" in figures:
        return figures["failure"]
    difference = figures["difference"] or 0
    return f"differs by {difference:.0e}" if difference > figures["tolerance"] else None


def step_times(figures: dict) -> list[float]:
    return list(itertools.chain.from_iterable(figures["bursts_ms"]))


def speed_ups(row: dict, system: str, other: str) -> list[float]:
    """How many times as fast as `other` it was in each round. Empty if either has a fault."""
    if other == BEST:
        peers = (speed_ups(row, system, x) for x in row if x.startswith(("eager", "compile")))
        return min(filter(None, peers), key=statistics.median, default=[])
    if fault(row.get(system)) or fault(row.get(other)):
        return []
    rounds = zip(row[system]["bursts_ms"], row[other]["bursts_ms"], strict=True)
    return [statistics.median(theirs) / statistics.median(own) for own, theirs in rounds]


def median_speed_ups(table: dict[str, dict], system: str, other: str) -> dict[str, float]:
    ratios = {name: speed_ups(row, system, other) for name, row in table.items()}
    return {name: statistics.median(each) for name, each in ratios.items() if each}


def progress(row: dict) -> str:
    return ", ".join(
        f"{name} {fault(each) or format(statistics.median(step_times(each)), '.1f') + ' ms'}"
        for name, each in row.items()
    )


def markdown(results: dict) -> str:
    timed, setting = rows(results, itertools.chain(*GROUPS.values())), results["setting"]
    systems = systems_in(timed)
    real = [name for name in systems if name != "floor"]
    peers = [name for name in real if name != "eager"]

    def each_system(cell, columns, table=timed):
        lines = [
            [name, *(fault(row.get(system)) or cell(row, system) for system in columns)]
            for name, row in table.items()
        ]
        return [["Workload", *columns], *lines]

    def speed_up(row, system):
        ratios = speed_ups(row, system, "eager")
        return spread(ratios) if ratios else "no eager run"

    def start(row, system):
        return f"{row[system]['first_seconds']:.2f}, then {row[system]['warm_up_seconds']:.0f}"

    def megabytes(row, system):
        return f"{row[system]['megabytes']:.0f}"

    def difference(row, system):
        found = row[system]["difference"]
        return "not comparable" if found is None else f"{found:.0e}"

    ranked = [name for name in systems if name != "eager"]
    speeds = {
        f"{group}: speed over eager, as the median round and the quartiles": [
            *each_system(speed_up, ranked, table),
            ["Geometric mean", *(mean(median_speed_ups(table, x, "eager"), table) for x in ranked)],
        ]
        for group, table in groups(results).items()
    }
    memory_only = rows(results, MEMORY_ONLY)
    sections = {
        "The speed of torch_lazy over each peer": comparisons(results),
        **speeds,
        "A step in milliseconds: the median, and the quartiles": each_system(
            lambda row, system: spread(step_times(row[system]), 1), systems
        ),
        "Seconds to the first result, then to warm up and finish compiling": each_system(
            start, real
        ),
        "Peak megabytes in the timed steps, over the process before it had a model": each_system(
            megabytes, real
        ),
        "Peak megabytes without and with activation checkpointing": each_system(
            megabytes, systems_in(memory_only), memory_only
        ),
        "The largest relative difference from eager's results": each_system(difference, peers),
        "Graph runs in the timed steps: compiled, interpreted, and ops that fell back": each_system(
            graph_runs, [name for name in real if name.startswith(("torch_lazy", "bridge"))]
        ),
    }
    heading = (
        f"On {setting['hardware']}, in {setting['dtype']}, at scale {setting['scale']:g}, "
        f"with compile caches {setting['caches']}.\n"
    )
    filled = {title: lines for title, lines in sections.items() if lines[1:] and lines[0][1:]}
    return heading + "".join(f"\n### {title}\n\n{table(lines)}" for title, lines in filled.items())


def graph_runs(row: dict, system: str) -> str:
    counters = row[system]["counters"]
    fallbacks = sum(n for name, n in counters.items() if name.startswith("aten::"))
    compiled, interpreted = (counters.get(f"Execute{x}", 0) for x in ("Compiled", "Interpreted"))
    return f"{compiled}, {interpreted}, {fallbacks}"


def mean(ratios: dict[str, float], among: dict) -> str:
    if not ratios:
        return "none ran"
    missing = f" ({len(ratios)} of {len(among)})" if len(ratios) < len(among) else ""
    return f"{statistics.geometric_mean(ratios.values()):.2f}{missing}"


def comparisons(results: dict) -> list[list[str]]:
    lines = [["Workloads", "Peer", "Geometric mean", "Lowest"]]
    for group, timed in groups(results).items():
        for peer in (*systems_in(timed), BEST):
            if peer != "torch_lazy" and (ratios := median_speed_ups(timed, "torch_lazy", peer)):
                worst = min(ratios, key=ratios.get)
                lowest = f"{ratios[worst]:.2f} ({worst})"
                lines.append([group, peer, mean(ratios, GROUPS[group]), lowest])
    return lines


def table(lines: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(line)} |\n" for line in lines)
    return header + "|---" * len(lines[0]) + "|\n" + "".join(body)
