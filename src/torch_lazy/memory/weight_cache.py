"""Packed or cast weights, kept for as long as nothing writes the tensor that they come from.

Whatever writes a buffer's data gets it from `for_write`, which calls `forget`. Any other tensor may
change unseen, so nothing is kept for it. The tape's lock guards all of this.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from torch_lazy._torch.inductor.runtime import bytes_of

MAX_BYTES = 1 << 30
MAX_GROWTH = 2
"""Padding can make a filter with few channels 64 times as large."""

_inputs: Sequence[Any] = ()
_runs = 0


class _Cached:
    def __init__(self, tensor: torch.Tensor) -> None:
        identity, known = id(tensor), _known
        self.watch = weakref.ref(tensor, lambda _: known.pop(identity, None))
        self.first_run = _runs
        self.by_key: dict[Hashable, torch.Tensor | None] = {}
        """None for one that proved too large."""
        self.nbytes = 0


_known: dict[int, _Cached] = {}
"""By the tensor's `id`."""


def run_on(inputs: Sequence[Any], function: Callable[..., Any], *args: Any) -> Any:
    """Call a function, and vouch meanwhile that these tensors are buffers' data."""
    global _inputs, _runs
    before, _inputs, _runs = _inputs, inputs, _runs + 1
    try:
        return function(*args)
    finally:
        _inputs = before


def packed(
    tensor: torch.Tensor, key: Hashable, make: Callable[[], torch.Tensor]
) -> torch.Tensor | None:
    """What `make` gives, or None unless the tensor has been unchanged since an earlier run."""
    cached = _known.get(id(tensor))
    if cached is None and any(each is tensor for each in _inputs):
        _known[id(tensor)] = _Cached(tensor)
    if cached is None or cached.first_run == _runs:
        return None
    if key not in cached.by_key and bytes_kept() + tensor.nbytes <= MAX_BYTES:
        if (made := make()) is tensor:  # Keeping that would keep it alive.
            return made
        cached.by_key[key] = None
        if bytes_of(made) <= min(MAX_GROWTH * tensor.nbytes, MAX_BYTES - bytes_kept()):
            cached.by_key[key] = made
            cached.nbytes += bytes_of(made)
    return cached.by_key.get(key)


def bytes_kept() -> int:
    return sum(each.nbytes for each in list(_known.values()))


def forget(tensors: Iterable[Any]) -> None:
    """These are about to be written."""
    if _known:
        for each in tensors:
            _known.pop(id(each), None)


def forget_all() -> None:
    _known.clear()
