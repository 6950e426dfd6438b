"""A guard for users' tests: steady steps must stay steady."""

import contextlib
from collections.abc import Collection, Iterator

from torch_lazy.device.hooks import cut_full_tape
from torch_lazy.diagnostics.difference import describe_new
from torch_lazy.runtime import cuts, events
from torch_lazy.trace.device_state import states

_KINDS = ("new graph", "recompile", "fallback", "cut")


class StrictError(AssertionError):
    """Something happened under `strict()` that makes steps slow."""


@contextlib.contextmanager
def strict(allow: Collection[str] = ()) -> Iterator[None]:
    """Raise StrictError on a "new graph", "recompile", "fallback" or unplanned "cut" not allowed.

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
        if kind == "recompile":
            raise StrictError(f"the executable no longer fits, at {site}: {cause}")
        if kind == "new graph":
            *earlier, entry = cuts.cache.entries()
            difference = describe_new(entry, earlier)
            raise StrictError(f"new graph at {difference.site}: {difference.text}")
        if cause.startswith("aten::"):
            if "fallback" not in allow:
                raise StrictError(f"unplanned cut at {site}, for a fallback or a draw: {cause}")
        elif cause not in events.PLANNED:
            raise StrictError(f"unplanned cut by {cause} at {site}")

    _cut_finished_steps()
    events.listeners.append(listen)
    try:
        yield
        _cut_finished_steps()
    finally:
        events.listeners.remove(listen)


def _cut_finished_steps() -> None:
    """The cut after `optimizer.step()` waits for the next op, which may be outside the block."""
    for state in list(states.values()):
        if state.tape.hints.step_site:
            cut_full_tape(state)
