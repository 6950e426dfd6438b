"""Data that lives in a backend."""

from collections.abc import Iterable
from typing import Any

import torch

from torch_lazy.backends.base import Backend
from torch_lazy.backends.results import WrongResults, check_type
from torch_lazy.backends.transfer import download
from torch_lazy.trace.storage.buffer import BackendData
from torch_lazy.trace.storage.layout import Layout


def fetch(held: Any, layout: Layout) -> torch.Tensor:
    """A buffer's data as a tensor, to be read at once: it may still be a backend's memory."""
    if not isinstance(held, BackendData):
        return held
    tensor = download(held.backend, held.data)
    if not isinstance(tensor, torch.Tensor):
        raise WrongResults(f"backend {held.name!r} downloaded a {type(tensor).__name__}")
    check_type(held.name, None, (tensor.dtype, tensor.shape), layout)
    return layout.conform(tensor)


def copy_to_host(held: Any, layout: Layout) -> torch.Tensor:
    """The data on the host, in memory of our own."""
    return layout.empty().copy_(fetch(held, layout))


def host_copy(data: Any, layout: Layout) -> Any:
    """A copy of what a buffer holds, wherever that is. A failure stays one."""
    return copy_to_host(data, layout) if isinstance(data, torch.Tensor | BackendData) else data


def evict(
    values: dict[int, Any],
    layouts: list[Layout],
    keep: Backend | None = None,
    only: Iterable[int] | None = None,
) -> None:
    """Bring a run's values to the host, but for those in the backend to `keep`."""
    if only is None and BackendData not in map(type, values.values()):
        return
    for slot in values if only is None else only:
        if (value := values[slot]).__class__ is BackendData and value.backend is not keep:
            values[slot] = copy_to_host(value, layouts[slot])
