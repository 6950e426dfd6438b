"""What a report holds, for its text and for its page."""

from dataclasses import dataclass

from torch_lazy.runtime import events
from torch_lazy.runtime.cache.graphs import Entry


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    site: str
    summary: str
    details: tuple[str, ...]
    seconds: float
    fix: str
    planned: bool = False


@dataclass(frozen=True, slots=True, repr=False)
class Summary:
    verdict: str
    """Whether the program is running well."""
    headline: str
    times: dict[str, float]
    findings: list[Finding]
    """Worst first. Those that are `planned` cost nothing that the user could save."""
    graphs: list[Entry]
    spans: list[events.Span]


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
