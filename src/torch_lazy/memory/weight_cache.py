"""Packed or cast weights, kept for as long as nothing writes the tensor that they come from.

Whatever writes a buffer's data gets it from `for_write`, which calls `forget`. Any other tensor may
change unseen, so nothing is kept for it. The tape's lock guards all of this.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from torch_lazy._torch.inductor.runtime import bytes_of

MAX_BYTES = 1 << 30
MAX_GROWTH = 2
"""Padding can make a filter with few channels 64 times as large."""
RUNS_AFTER_A_WRITE = 64
"""A weight that is trained would only take twice the memory, even if a step runs it many times."""

_inputs: Sequence[Any] = ()
_runs = 0
_bytes_kept = 0


class _Cached:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.watch = weakref.ref(tensor, functools.partial(_on_death, id(tensor)))
        self.due = _runs + 1
        """The run from which it counts as unchanging."""
        self.by_key: dict[Hashable, torch.Tensor | None] = {}
        """None for one that proved too large, or could not be made."""
        self.nbytes = 0

    def clear(self) -> None:
        global _bytes_kept
        _bytes_kept -= self.nbytes
        self.by_key, self.nbytes = {}, 0


_known: dict[int, _Cached] = {}
"""By the tensor's `id`."""


def _on_death(identity: int, _: Any, known: dict[int, _Cached] = _known) -> None:
    if cached := known.pop(identity, None):
        cached.clear()


def count_run() -> None:
    global _runs
    _runs += 1


def run_on(inputs: Sequence[Any], function: Callable[..., Any], *args: Any) -> Any:
    """Call a function, and vouch meanwhile that these tensors are buffers' data."""
    global _inputs
    before, _inputs = _inputs, inputs
    try:
        return function(*args)
    finally:
        _inputs = before


def packed(
    tensor: torch.Tensor, key: Hashable, make: Callable[..., torch.Tensor | None], *args: Any
) -> torch.Tensor | None:
    """What `make` gives, or None unless the tensor has been unchanged since an earlier run."""
    global _bytes_kept
    cached = _known.get(id(tensor))
    if cached is None and id(tensor) in map(id, _inputs):
        _known[id(tensor)] = _Cached(tensor)
    if cached is None or _runs < cached.due:
        return None
    if key not in cached.by_key and _bytes_kept + tensor.nbytes <= MAX_BYTES:
        if (made := make(*args)) is tensor:  # Keeping that would keep it alive.
            return made
        cached.by_key[key] = None
        room = min(MAX_GROWTH * tensor.nbytes, MAX_BYTES - _bytes_kept)
        if made is not None and (nbytes := bytes_of(made)) <= room:
            cached.by_key[key] = made
            cached.nbytes += nbytes
            _bytes_kept += nbytes
    return cached.by_key.get(key)


def bytes_kept() -> int:
    return _bytes_kept


def forget(tensors: Iterable[Any]) -> None:
    """These are about to be written."""
    if _known:
        for cached in filter(None, map(_known.get, map(id, tensors))):
            cached.due = _runs + RUNS_AFTER_A_WRITE
            if cached.by_key:
                cached.clear()


def forget_all() -> None:
    while _known:
        _known.popitem()[1].clear()
