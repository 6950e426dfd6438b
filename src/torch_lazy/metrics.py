"""Counters and timed metrics: the core's, and any that a backend or a user adds."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator

__all__ = ["counter_names", "counter_value", "increment", "metrics_report", "reset", "timed"]

RECENT_SAMPLES = 1024


class Counter:
    """A count that hot paths hold on to, so that counting needs no lookup."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0


class _Samples:
    """Totals over all samples, and the recent ones for percentiles."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.count = 0
        self.total = 0.0
        self.recent: collections.deque[float] = collections.deque(maxlen=RECENT_SAMPLES)

    def text(self) -> str:
        ordered = sorted(self.recent)
        shown = (
            f"{p}%={ordered[len(ordered) * p // 100]:.6g}{self.unit}" for p in (10, 50, 90, 99)
        )
        return (
            f"  TotalSamples: {self.count}\n  Accumulator: {self.total:.6g}{self.unit}\n"
            f"  Percentiles: {'; '.join(shown)}\n"
        )


_counters: dict[str, Counter] = {}
_samples: dict[str, _Samples] = {}
_resets: list[Callable[[], None]] = []

gauges: dict[str, Callable[[], int]] = {}
"""Amounts that are looked at only for a report."""


def counter(name: str) -> Counter:
    """The counter of that name, made on first use."""
    return _counters.get(name) or _counters.setdefault(name, Counter())


def increment(name: str, by: int = 1) -> None:
    """Add to a counter, which is made on first use."""
    counter(name).value += by


@contextlib.contextmanager
def timed(name: str) -> Iterator[None]:
    """Add the time that a `with` block takes to a timed metric, which is made on first use."""
    start = time.perf_counter()
    try:
        yield
    finally:
        sample(name, (time.perf_counter() - start) * 1e3)


def sample(name: str, value: float, unit: str = "ms") -> None:
    samples = _samples.get(name) or _Samples(unit)
    samples.count += 1
    samples.total += value
    samples.recent.append(value)
    _samples[name] = samples


def on_reset(function: Callable[[], None]) -> Callable[[], None]:
    _resets.append(function)
    return function


def reset() -> None:
    """Make every counter and timed metric untouched, and start `explain` anew. Caches are kept."""
    for function in _resets:
        function()
    _samples.clear()
    for each in list(_counters.values()):
        each.value = 0


def counter_names() -> list[str]:
    """The names of the counters touched since the last reset, sorted."""
    return sorted(name for name, each in list(_counters.items()) if each.value)


def counter_value(name: str) -> int | None:
    """A counter's value, or None if it is untouched."""
    found = _counters.get(name)
    return found.value if found and found.value else None


def metrics_report() -> str:
    """Every touched timed metric and counter, and the bytes on the device, as text."""
    timings = [f"Metric: {name}\n{each.text()}" for name, each in sorted(_samples.items())]
    counters = [f"Counter: {name}\n  Value: {counter_value(name)}\n" for name in counter_names()]
    levels = [
        f"Gauge: {name}\n  Value: {now}\n" for name, read in gauges.items() if (now := read())
    ]
    return "".join(timings + counters + levels)
