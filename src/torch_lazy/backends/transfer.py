"""Moving data into and out of a backend, counted."""

from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy.backends.base import Backend
from torch_lazy.graph import Device

_uploads = metrics.counter("BackendUpload")
_downloads = metrics.counter("BackendDownload")


def upload(backend: Backend, tensor: torch.Tensor, device: Device) -> Any:
    _uploads.value += backend.owns_data
    return backend.upload(tensor, device)


def download(backend: Backend, data: Any) -> torch.Tensor:
    _downloads.value += backend.owns_data
    return backend.download(data)
