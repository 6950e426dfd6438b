"""What has happened since the last `metrics.reset()`, kept so that it can be explained afterwards.

It is written once for each cut or fallback, never for a recorded op, and all of it is bounded.
"""

import collections
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torch_lazy import metrics
from torch_lazy._torch.modes import is_in_backward
from torch_lazy._torch.profiler import is_profiling, profiler_span

MAX_PLACES = 2000
MAX_SPANS = 5000
RECENT_CUTS = 20

# The causes of a cut. Any other is the name of an op that had to run at once.
MARK_STEP = "mark_step"
OPTIMIZER = "optimizer.step()"
SYNCHRONIZE = "synchronize"
COLLECTIVE = "a collective"
READ = "a read"
VALIDATION = "a distribution's check of its arguments"
FLAG = "a change of one of PyTorch's flags"
LONG_TAPE = "the limit on pending ops and uploads"
PLANNED = frozenset({MARK_STEP, OPTIMIZER, SYNCHRONIZE, COLLECTIVE})

logger = logging.getLogger("torch_lazy")

_METRICS = {
    "compiling": "CompileTime",
    "interpreted": "InterpretTime",
    "compiled": "ExecuteTime",
    "checking": "CheckTime",
    "fallback": "FallbackTime",
    "waiting": "WaitTime",
}


@dataclass(slots=True)
class Tally:
    count: int = 0
    seconds: float = 0.0
    is_in_backward: bool = False


@dataclass(slots=True)
class Span:
    kind: str
    graph: int | None
    step: int
    start: float
    seconds: float


@dataclass(slots=True)
class EventLog:
    first_graph: int
    """Graphs are numbered as they are met; those from this one on are new."""
    steps: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    """By kind of span, and for "recording"."""
    spans: collections.deque[Span] = field(
        default_factory=lambda: collections.deque(maxlen=MAX_SPANS)
    )
    recent: collections.deque[tuple[bool, str]] = field(
        default_factory=lambda: collections.deque(maxlen=RECENT_CUTS)
    )
    """For the latest cuts: whether each ran wholly compiled, and its line."""
    places: dict[tuple[str, str, str], Tally] = field(default_factory=dict)
    """By kind, such as "cut", "fallback" or "recompile"; by cause; and by the user's line."""


next_graph = 1
current = EventLog(next_graph)

listeners: list[Callable[[str, str, str], None]] = []
"""Told the kind, cause and line of each event once it is over. They may raise."""


@metrics.on_reset
def _start_anew() -> None:
    global current
    current = EventLog(next_graph)


def number_graph() -> int:
    global next_graph
    next_graph += 1
    return next_graph - 1


def note(kind: str, cause: str, site: str, seconds: float = 0.0) -> None:
    places = current.places
    tally = places.get((kind, cause, site))
    if tally is None:
        logger.info("%s at %s: %s", kind, site, cause)
        tally = Tally(is_in_backward=is_in_backward())
        if len(places) < MAX_PLACES:
            places[kind, cause, site] = tally
    tally.count += 1
    tally.seconds += seconds


def announce(kind: str, cause: str, site: str) -> None:
    for listener in listeners:
        listener(kind, cause, site)


class span:
    """Time a block, for the timeline, the timed metrics and `torch.profiler`."""

    __slots__ = ("_graph", "_kind", "_profiled", "_start")

    def __init__(self, kind: str, graph: int | None = None) -> None:
        self._kind = kind
        self._graph = graph

    def __enter__(self) -> None:
        self._profiled = profiler_span(f"torch_lazy::{self._kind}") if is_profiling() else None
        if self._profiled is not None:
            self._profiled.__enter__()
        self._start = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        kind, seconds = self._kind, time.perf_counter() - self._start
        if self._profiled is not None:
            self._profiled.__exit__(*error)
        current.seconds[kind] += seconds
        current.spans.append(Span(kind, self._graph, current.steps + 1, self._start, seconds))
        metrics.sample(_METRICS[kind], seconds * 1e3)
