"""Moving data into and out of a backend, counted."""

from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy._torch.profiler import profiler_span
from torch_lazy.backends.base import Backend
from torch_lazy.graph import Device
from torch_lazy.graph.sharding import Sharding

_uploads = metrics.counter("BackendUpload")
_downloads = metrics.counter("BackendDownload")


def upload(backend: Backend, tensor: torch.Tensor, device: Device) -> Any:
    if not backend.owns_data:
        return tensor
    _uploads.value += 1
    with metrics.timed("BackendUploadTime"), profiler_span("torch_lazy::upload"):
        return backend.upload(tensor, device)


def shard(backend: Backend, data: Any, sharding: Sharding) -> Any:
    """From a tensor or from the backend's data, which may be divided so already."""
    if not isinstance(data, torch.Tensor) and backend.sharding_of(data) == sharding:
        return data
    _uploads.value += 1
    with metrics.timed("BackendUploadTime"), profiler_span("torch_lazy::upload"):
        return backend.shard(data, sharding)


def download(backend: Backend, data: Any) -> torch.Tensor:
    if not backend.owns_data:
        return data
    _downloads.value += 1
    with metrics.timed("BackendDownloadTime"), profiler_span("torch_lazy::download"):
        return backend.download(data)
