"""The report as HTML, with no script and nothing to fetch. All text goes through `escape`."""

import collections
import linecache
import os
from html import escape

from torch_lazy.diagnostics.summary import Summary, counted, duration
from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.runtime.events import Span

_COLOURS = {
    "interpreted": "#e69f00",
    "compiling": "#d55e00",
    "compiled": "#0072b2",
    "fallback": "#cc79a7",
    "checking": "#56b4e9",
    "waiting": "#999999",
}
_STYLE = """
.lazy-report {font: 14px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff;
  max-width: 980px; margin: auto; padding: 12px}
.lazy-report h2 {font-size: 17px; margin: 22px 0 6px}
.lazy-report code, .lazy-report .code {font: 12px ui-monospace, monospace; overflow-wrap: anywhere}
.lazy-report li {margin-bottom: 9px}
.lazy-report .details {max-height: 11em; overflow: auto}
.lazy-report .fix {color: #17613a}
.lazy-report summary {cursor: pointer; margin: 4px 0}
.lazy-report svg {width: 100%; height: auto; font-size: 12px}
.lazy-report .line rect {fill: #f3f6fa; stroke: #b8c4d2}
.lazy-report .line path {fill: none; stroke: #0072b2; stroke-opacity: .35}
.lazy-report .line path.back {stroke: #d55e00}
.lazy-report .line:hover rect {fill: #fff4d6}
.lazy-report .line:hover path {stroke-opacity: 1; stroke-width: 2}
"""
_WIDTH, _ROW, _MARGIN = 960, 44, 120
_OPEN_GRAPHS = 3


def whole_page(report: Summary) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><title>torch_lazy report</title>\n'
        f"{fragment(report)}</html>\n"
    )


def fragment(report: Summary) -> str:
    times = ", ".join(f"{name} {duration(seconds)}" for name, seconds in report.times.items())
    findings = [
        f"<li><b>{escape(x.summary)}</b> ({duration(x.seconds)}) at <code>{escape(x.site)}</code>"
        f'<div class="details">{"<br>".join(map(escape, x.details))}</div>'
        f'<div class="fix">Fix: {escape(x.fix)}</div></li>'
        for x in report.findings
    ]
    busiest = sorted(report.graphs, key=lambda x: -x.sightings * len(x.lines))
    return "\n".join(
        [
            f'<style>{_STYLE}</style><div class="lazy-report">',
            f"<h2>{escape(report.verdict)}</h2><p>{escape(report.headline)}<br>Time: {times}</p>",
            f"<h2>Steps</h2>{_timeline(report.spans)}",
            "<h2>Findings, worst first</h2><ol>",
            *findings,
            "</ol><h2>Graphs, busiest first</h2>",
            "<p>A box is one source line. Arcs on the left carry its results down to later lines, "
            "and those on the right back up, as in a loop. Point at a box to see its own.</p>",
            *(_graph(entry, i < _OPEN_GRAPHS) for i, entry in enumerate(busiest)),
            "</div>",
        ]
    )


def _timeline(spans: list[Span]) -> str:
    """A column for each step, and a lane for each kind of work with its own scale.

    On one scale, a compile of a minute would flatten every step.
    """
    if not spans:
        return "<p>Nothing has run.</p>"
    cells: dict[str, dict[int, list[Span]]] = collections.defaultdict(
        lambda: collections.defaultdict(list)
    )
    for span in spans:
        cells[span.kind][span.step].append(span)
    first, last = spans[0].step, spans[-1].step
    column = min((_WIDTH - _MARGIN) / (last - first + 1), 40)
    lanes = [kind for kind in _COLOURS if kind in cells]
    shapes = []
    for lane, kind in enumerate(lanes):
        floor = (lane + 1) * 56
        totals = {step: sum(x.seconds for x in found) for step, found in cells[kind].items()}
        longest = max(totals.values()) or 1
        shapes.append(
            f'<text y="{floor - 22}" font-weight="bold" fill="{_COLOURS[kind]}">{kind}</text>'
            f'<text y="{floor - 6}">up to {duration(longest)}</text>'
            f'<path d="M{_MARGIN} {floor}H{_WIDTH}" stroke="#ccc"/>'
        )
        for step, seconds in totals.items():
            height = max(46 * seconds / longest, 2)
            graphs = sorted({x.graph for x in cells[kind][step] if x.graph})
            shapes.append(
                f'<rect x="{_MARGIN + (step - first) * column:.1f}" y="{floor - height:.1f}" '
                f'width="{max(column * 0.85, 1):.1f}" height="{height:.1f}" '
                f'fill="{_COLOURS[kind]}">'
                f"<title>step {step}: {duration(seconds)}, graphs {graphs}</title></rect>"
            )
    bottom = len(lanes) * 56 + 16
    shapes += [
        f'<text x="{_MARGIN + (step - first) * column:.1f}" y="{bottom}">{step}</text>'
        for step in range(first, last + 1, max(1, round(45 / column)))
    ]
    shapes.append(f'<text y="{bottom}">step</text>')
    return f'<svg viewBox="0 0 {_WIDTH + 30} {bottom + 6}">{"".join(shapes)}</svg>'


def _graph(entry: Entry, is_open: bool) -> str:
    ops: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    feeds: dict[str, set[str]] = collections.defaultdict(set)
    last_change: dict[int, str] = {}
    for each, line in zip(entry.program.instructions, entry.lines, strict=True):
        ops[line][each.signature.operator.name] += 1
        for slot in each.slots:
            if last_change.get(slot, line) != line:
                feeds[last_change[slot]].add(line)
        last_change |= dict.fromkeys([*each.results, *each.written], line)
    rows = {line: row for row, line in enumerate(ops)}
    boxes = [
        _box(line, row, ops[line], sorted(rows[x] for x in feeds[line]))
        for line, row in rows.items()
    ]
    return (
        f"<details{' open' * is_open}><summary><b>Graph {entry.number}</b>: "
        f"{counted(len(entry.lines), 'op')} on {counted(len(rows), 'line')}, "
        f"{counted(entry.sightings, 'run')}, first cut at "
        f"<code>{escape(entry.cut_site)}</code></summary>"
        f'<svg viewBox="0 0 {_WIDTH} {len(rows) * _ROW + 2}">{"".join(boxes)}</svg></details>'
    )


def _box(site: str, row: int, ops: collections.Counter[str], targets: list[int]) -> str:
    file, _, number = site.rpartition(":")
    heading = f"{os.path.basename(file)}:{number}  {linecache.getline(file, int(number)).strip()}"
    listing = ", ".join(f"{count} {name}" for name, count in ops.most_common())
    top, right = row * _ROW + 1, _WIDTH - _MARGIN
    arcs = []
    for target in targets:
        bulge = min(10 + 12 * abs(target - row) ** 0.7, _MARGIN * 1.3)
        x, bend, kind = (
            (_MARGIN, _MARGIN - bulge, "") if target > row else (right, right + bulge, "back")
        )
        start, end = top + 26, target * _ROW + 14
        arcs.append(
            f'<path class="{kind}" d="M{x} {start}C{bend:.0f} {start} {bend:.0f} {end} {x} {end}"/>'
        )
    return (
        f'<g class="line"><title>{escape(site)}: {escape(listing)}</title>{"".join(arcs)}'
        f'<rect x="{_MARGIN}" y="{top}" width="{right - _MARGIN}" height="{_ROW - 6}" rx="4"/>'
        f'<text class="code" x="{_MARGIN + 8}" y="{top + 15}">'
        f"{escape(_clipped(heading, 96))}</text>"
        f'<text x="{_MARGIN + 8}" y="{top + 31}" fill="#555">'
        f"{escape(_clipped(listing, 105))}</text></g>"
    )


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
