"""`speed.py`'s results as an SVG chart: each system's speed over eager, on a logarithmic axis."""

import math
import statistics
from html import escape

from speed_report import fault, groups, median_speed_ups, speed_ups, systems_in
from turns import quartiles

WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 760, 230, 60, 56, 13, 12
OURS, COMPILE, OTHERS = "#0072b2", "#e69f00", "#999999"


def colour(system: str) -> str:
    if system.startswith(("torch_lazy", "bridge")):
        return OURS
    return COMPILE if system.startswith(("compile", "reduce-overhead")) else OTHERS


def bars(results: dict) -> dict[str, dict[str, list[float] | str]]:
    """By workload and system: the quartiles of the speed over eager, or why there are none.

    Only the first group that ran is drawn.
    """
    timed = next(iter(groups(results).values()), {})
    systems = [name for name in systems_in(timed) if name not in ("eager", "floor")]
    found = {
        name: {
            system: quartiles(speed_ups(row, system, "eager")) or fault(row[system]) or ""
            for system in systems
            if system in row
        }
        for name, row in timed.items()
    }
    medians = {system: median_speed_ups(timed, system, "eager") for system in systems}
    found["geometric mean"] = {
        system: [statistics.geometric_mean(ratios.values())] * 3
        if len(ratios) == len(timed)
        else f"ran {len(ratios)} of {len(timed)}"
        for system, ratios in medians.items()
    }
    return found


def text(x: float, y: float, content: str, anchor: str = "start", weight: str = "normal") -> str:
    style = f'text-anchor="{anchor}" font-weight="{weight}"'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, stroke: str) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{stroke}"/>'


def svg(results: dict) -> str:
    by_workload = bars(results)
    drawn = [
        bar for group in by_workload.values() for bar in group.values() if isinstance(bar, list)
    ]
    powers = [0, 1, *(math.log2(value) for bar in drawn for value in bar)]
    lowest, highest = math.floor(min(powers)), math.ceil(max(powers))
    height = TOP + sum(len(group) * BAR + GAP for group in by_workload.values())

    def place(ratio: float) -> float:
        return LEFT + (math.log2(ratio) - lowest) / (highest - lowest) * (WIDTH - LEFT - RIGHT)

    title = f"Speed over eager on {results['setting']['hardware']}: medians, with the quartiles"
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>', text(8, 20, title)]
    for power in range(lowest, highest + 1):
        x, label = place(2**power), f"1/{2**-power}" if power < 0 else str(2**power)
        parts.append(line(x, TOP - 6, x, height, "#ddd" if power else "black"))
        parts.append(text(x, TOP - 10, label, "middle"))
    y = TOP
    for workload, group in by_workload.items():
        parts.append(text(8, y + 10, workload, weight="bold"))
        for system, bar in group.items():
            parts.append(text(LEFT - 8, y + 10, system, "end"))
            if isinstance(bar, str):
                parts.append(text(place(1) + 4, y + 10, bar))
            else:
                low, median, high = map(place, bar)
                start, end = sorted((place(1), median))
                size = f'width="{end - start:.1f}" height="{BAR - 2}"'
                parts.append(f'<rect x="{start:.1f}" y="{y + 1}" {size} fill="{colour(system)}"/>')
                parts.append(line(low, y + BAR / 2, high, y + BAR / 2, "black"))
                parts.append(text(max(high, place(1)) + 4, y + 10, f"{bar[1]:.2f}"))
            y += BAR
        y += GAP
    root = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
    return "\n".join([f'<svg {root} font-family="sans-serif" font-size="11">', *parts, "</svg>\n"])
