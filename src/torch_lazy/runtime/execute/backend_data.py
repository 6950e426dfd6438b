"""Data that lives in a backend."""

from typing import Any

import torch

from torch_lazy.backends.base import Backend
from torch_lazy.backends.results import WrongResults, check_type
from torch_lazy.backends.transfer import download
from torch_lazy.trace.storage.buffer import Resident
from torch_lazy.trace.storage.layout import Layout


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
