"""Data that lives in a backend."""

from typing import Any

import torch

from torch_lazy.backends.base import Backend
from torch_lazy.backends.transfer import download
from torch_lazy.graph.text import type_text
from torch_lazy.trace.buffer import Resident
from torch_lazy.trace.layout import Layout


class WrongResults(RuntimeError):
    """A backend broke its contract."""


def check_type(name: str, output: int | None, found: Any, layout: Layout) -> None:
    """Raise unless `found`, a dtype and a shape, is the layout's."""
    dtype, shape = found
    if dtype is not layout.dtype or tuple(shape) != layout.shape:
        what = "a download" if output is None else f"output {output}"
        raise WrongResults(
            f"backend {name!r} returned {str(dtype).removeprefix('torch.')}{list(shape)} for "
            f"{what}, which is {type_text(layout)}"
        )


def fetch(resident: Resident, layout: Layout) -> torch.Tensor:
    """The data on the host, to be read at once: it may still be the backend's memory."""
    tensor = download(resident.backend, resident.data)
    if not isinstance(tensor, torch.Tensor):
        raise WrongResults(f"backend {resident.name!r} downloaded a {type(tensor).__name__}")
    check_type(resident.name, None, (tensor.dtype, tensor.shape), layout)
    return layout.conform(tensor)


def bring_home(resident: Resident, layout: Layout) -> torch.Tensor:
    """The data on the host, in memory of our own."""
    return layout.empty().copy_(fetch(resident, layout))


def host_copy(data: Any, layout: Layout) -> Any:
    """A copy of what a buffer holds, wherever that is. A failure stays one."""
    if isinstance(data, Resident):
        return bring_home(data, layout)
    return layout.empty().copy_(data) if isinstance(data, torch.Tensor) else data


def evict(values: dict[int, Any], layouts: list[Layout], keep: Backend | None = None) -> None:
    """Bring a tape's inputs to the host, but for those in the backend to `keep`."""
    if Resident not in map(type, values.values()):
        return
    for slot, value in values.items():
        if value.__class__ is Resident and value.backend is not keep:
            values[slot] = bring_home(value, layouts[slot])
