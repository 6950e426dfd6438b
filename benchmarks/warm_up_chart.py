"""Total time against steps, as an SVG chart with one panel for each model."""

from speed_chart import COMPILE, OTHERS, OURS, line, text

PANEL, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 380, 270, 48, 16, 48, 36
CURVES = {"eager": OTHERS, "compile": COMPILE, "torch_lazy": OURS}
NAMES = {"compile": "torch.compile"}
TICKS = 6


def panel(model: str, runs: dict[str, list[float]], seconds: float, left: float) -> list[str]:
    """`runs` has, for each system, when each step ended. Those after `seconds` are left out."""
    runs = {system: [x for x in ends if x <= seconds] for system, ends in runs.items()}
    tick = -(-max(map(len, runs.values())) // (5 * TICKS)) * 5
    width, floor = PANEL - LEFT - RIGHT, HEIGHT - BOTTOM

    def x(step: float) -> float:
        return left + LEFT + step / (tick * TICKS) * width

    def y(time: float) -> float:
        return floor - time / seconds * (floor - TOP)

    parts = [text(x(0), TOP - 10, model, weight="bold")]
    parts.append(text(x(tick * TICKS / 2), HEIGHT - 6, "steps", "middle"))
    for i in range(TICKS + 1):
        time = seconds * i / TICKS
        parts.append(line(x(0), y(time), x(tick * TICKS), y(time), "#ddd" if i else "black"))
        parts.append(text(x(0) - 6, y(time) + 4, f"{time:.0f} s", "end"))
        parts.append(text(x(i * tick), floor + 14, str(i * tick), "middle"))
    for system, ends in runs.items():
        corners = [*enumerate(ends), *([(0.5, seconds)] if len(ends) == 1 else [])]
        points = " ".join(f"{x(step):.1f},{y(end):.1f}" for step, end in corners)
        style = f'fill="none" stroke="{CURVES[system]}" stroke-width="2"'
        parts.append(f'<polyline points="{points}" {style}/>')
    return parts


def svg(charts: dict[str, dict[str, list[float]]], seconds: float) -> str:
    width = PANEL * len(charts)
    parts = [f'<rect width="{width}" height="{HEIGHT}" fill="white"/>']
    for i, (system, colour) in enumerate(CURVES.items()):
        parts.append(f'<rect x="{LEFT + 110 * i}" y="10" width="18" height="3" fill="{colour}"/>')
        parts.append(text(LEFT + 110 * i + 23, 15, NAMES.get(system, system)))
    for i, (model, runs) in enumerate(charts.items()):
        parts += panel(model, runs, seconds, i * PANEL)
    root = f'xmlns="http://www.w3.org/2000/svg" width="{width}" height="{HEIGHT}"'
    return "\n".join([f'<svg {root} font-family="sans-serif" font-size="11">', *parts, "</svg>\n"])
