"""Which of a backend's devices each `lazy:N` stands for."""

from collections.abc import Callable
from typing import Any

import torch

from torch_lazy.backends.base import Backend, BackendUnavailable
from torch_lazy.backends.registry import current_backend
from torch_lazy.config import chosen_settings, config, require_choice, set_check
from torch_lazy.graph import Device
from torch_lazy.memory import hardware

_HOST = Device("cpu", 0)

_default: Device | None = None
"""Set when the first lazy tensor is made, and never again."""
_in_use: set[int] = set()

before_first_use: list[Callable[[], None]] = []


def _offered() -> list[Device]:
    backend = current_backend()
    return [Device(*each) for each in backend.devices()] if backend else hardware.devices()


def default_device() -> Device:
    if _default is not None:
        return _default
    backend = current_backend()
    preferred = Device(*backend.default_device()) if backend else _HOST
    if preferred not in _offered():
        raise RuntimeError(f"backend {config.backend!r} does not list its default, {preferred}")
    if "device_type" not in chosen_settings or config.device_type == preferred.type:
        return preferred
    _check_type(config.device_type)
    return next(each for each in _offered() if each.type == config.device_type)


def gpu_index() -> int | None:
    """The GPU on which PyTorch holds the data, or will once there is some. None for the CPU."""
    if _default is not None:
        return hardware.device.index
    backend = current_backend()
    if backend and backend.owns_data:
        return None
    kind, ordinal = default_device()
    return ordinal if kind == "cuda" else None


def ordinals() -> list[int]:
    """Each N for which there is a `lazy:N`. One that holds tensors outlasts a change of backend."""
    kind, default = default_device()
    return sorted({default, *_in_use, *(each.ordinal for each in _offered() if each.type == kind)})


def check_ordinal(device: torch.device) -> int:
    """The ordinal of a lazy device that exists."""
    ordinal = default_device().ordinal if device.index is None else device.index
    if ordinal not in _in_use and ordinal not in ordinals():
        known = ", ".join(f"lazy:{each}" for each in ordinals())
        advice = "; each rank has one lazy device, so write 'lazy'" * (hardware.local_rank() > 0)
        raise RuntimeError(
            f"there is no device {device}; backend {config.backend!r} has {known}{advice}"
        )
    return ordinal


def claim(device: torch.device) -> torch.device:
    """A lazy device that is about to hold a tensor, with its ordinal spelled out."""
    global _default
    ordinal = check_ordinal(device)
    if _default is None:
        default, gpu = default_device(), gpu_index()
        for prepare in before_first_use:
            prepare()
        if gpu is not None:
            hardware.use_gpu(gpu)
        _default = default
        config.device_type = default.type
    _in_use.add(ordinal)
    return torch.device("lazy", ordinal)


def hardware_for(backend: Backend, ordinal: int) -> Device:
    """Where this backend runs `lazy:N`: on its default device if it has none of that name."""
    wanted = Device(default_device().type, ordinal)
    offered = wanted in backend.devices()
    if hardware.on_gpu and (backend.owns_data or not offered):
        raise BackendUnavailable(
            f"the tensors are PyTorch's on {hardware.device}, and backend {config.backend!r} "
            f"does not take those; choose it before the first lazy tensor is made"
        )
    # Only a backend that owns its data can reach a GPU while PyTorch holds the rest on the CPU.
    if wanted.type == "cuda" and not (hardware.on_gpu or backend.owns_data):
        offered = False
    return wanted if offered else Device(*backend.default_device())


def _check_type(kind: Any) -> None:
    if _default is None:
        kinds = dict.fromkeys(each.type for each in _offered())
        hint = f", which backend {config.backend!r} offers"
        if kind == "cuda" and config.backend == "xla":
            hint += "; JAX finds no GPU: install jax[cuda13], and check JAX_PLATFORMS"
        elif kind == "cuda" and not torch.cuda.device_count():
            hint += f"; {hardware.why_no_gpu()}"
        require_choice("device_type", kind, kinds, hint)
    elif kind != _default.type:
        raise ValueError(
            f"device_type cannot become {kind!r}: it was fixed at {_default.type!r} by the "
            f"first lazy tensor or autocast block"
        )


set_check("device_type", _check_type)
