"""Counters of what was recorded, cut, compiled and run."""

__all__ = ["counter_names", "counter_value", "metrics_report", "reset"]


class Counter:
    """A count that hot paths hold on to, so that counting needs no lookup."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0


_counters: dict[str, Counter] = {}


def counter(name: str) -> Counter:
    """The counter of that name, made on first use."""
    return _counters.get(name) or _counters.setdefault(name, Counter())


def reset() -> None:
    """Set every counter back to untouched. Caches are kept."""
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
    """Every touched counter, as text."""
    return "".join(f"Counter: {name}\n  Value: {counter_value(name)}\n" for name in counter_names())
