"""A guard for users' tests: steady steps must stay steady."""

import contextlib
from collections.abc import Collection, Iterator

from torch_lazy.diagnostics.difference import describe_new
from torch_lazy.runtime import cutting, journal

_KINDS = ("new graph", "fallback", "cut")


class StrictError(AssertionError):
    """Something happened under `strict()` that makes steps slow."""


@contextlib.contextmanager
def strict(allow: Collection[str] = ()) -> Iterator[None]:
    """Raise StrictError on a "new graph", a "fallback" or an unplanned "cut", unless allowed.

    It watches every thread, and raises once the op or the cut is done, so no value is lost.
    """
    allow = [allow] if isinstance(allow, str) else list(allow)
    for kind in allow:
        if kind not in _KINDS:
            raise ValueError(
                f"strict() cannot allow {kind!r}; choose from {', '.join(map(repr, _KINDS))}"
            )

    def listen(kind: str, cause: str, site: str) -> None:
        if kind in allow:
            return
        if kind == "fallback":
            raise StrictError(f"fallback of {cause} at {site}")
        if kind == "new graph":
            *earlier, entry = cutting.cache.entries()
            difference = describe_new(entry, earlier)
            raise StrictError(f"new graph at {difference.site}: {difference.text}")
        if cause.startswith("aten::"):
            if "fallback" not in allow:
                raise StrictError(f"unplanned cut at {site}, for a fallback or a draw: {cause}")
        elif cause not in journal.PLANNED:
            raise StrictError(f"unplanned cut by {cause} at {site}")

    journal.listeners.append(listen)
    try:
        yield
    finally:
        journal.listeners.remove(listen)
