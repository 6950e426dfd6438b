"""Checking what a backend returns, so that a fault is reported by its name."""

from collections.abc import Sequence
from typing import Any

from torch_lazy.backends.base import Backend
from torch_lazy.graph.text import type_text


class WrongResults(RuntimeError):
    """A backend broke its contract."""


class NotStarted(RuntimeError):
    """An executable failed before it had written anything."""


def check_results(name: str, backend: Backend, returned: Any, wanted: Sequence[Any]) -> None:
    """`wanted` has a dtype and a shape for each output, or None where any will do."""
    if not isinstance(returned, (tuple, list)) or len(returned) != len(wanted):
        got = len(returned) if isinstance(returned, (tuple, list)) else type(returned).__name__
        raise WrongResults(
            f"backend {name!r} must return a sequence of {len(wanted)} results for this graph, "
            f"but returned {got}"
        )
    for i, (data, each) in enumerate(zip(returned, wanted, strict=True)):
        found = backend.type_of(data)
        if found is None and not backend.owns_data:
            raise WrongResults(f"backend {name!r} returned a {type(data).__name__}, not a tensor")
        if found is not None and each is not None:
            check_type(name, i, found, each)


def check_type(name: str, output: int | None, found: Any, wanted: Any) -> None:
    """Raise unless `found`, a dtype and a shape, is as wanted. No output means a download."""
    dtype, shape = found
    if dtype is not wanted.dtype or tuple(shape) != wanted.shape:
        what = "a download" if output is None else f"output {output}"
        raise WrongResults(
            f"backend {name!r} returned {str(dtype).removeprefix('torch.')}{list(shape)} for "
            f"{what}, which is {type_text(wanted)}"
        )
