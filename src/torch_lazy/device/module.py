"""`torch.lazy`: the usual functions of a device module, and the step functions."""

import contextlib
from collections.abc import Iterable
from typing import TypeAlias

import torch

from torch_lazy.runtime.executor import executor
from torch_lazy.trace.recorder import check_ordinal

__all__ = [
    "current_device", "device", "device_count", "get_rng_state", "is_available", "manual_seed",
    "manual_seed_all", "mark_step", "set_device", "set_rng_state", "synchronize", "wait_device_ops",
]  # fmt: skip

_Device: TypeAlias = torch.device | str | int | None


def _check(device: _Device) -> None:
    if device is None or device == "":
        return
    named = torch.device("lazy", device) if isinstance(device, int) else torch.device(device)
    if named.type != "lazy":
        raise ValueError(f"expected a lazy device, such as 'lazy', but got {str(named)!r}")
    check_ordinal(named)


def mark_step(device: _Device = "", wait: bool = False) -> None:
    """Run what has been recorded, and end the step. Results never depend on where this is called.

    With `wait`, an op that failed on its data raises here instead of at the next read.
    """
    _check(device)
    executor.mark_step(wait)


def wait_device_ops(devices: Iterable[_Device] | None = None) -> None:
    """Wait for the graphs that have been cut, and raise if one failed. Does not cut."""
    for each in [devices] if isinstance(devices, str) else devices or ():
        _check(each)
    executor.wait()


def synchronize(device: _Device = None) -> None:
    """Run what has been recorded and wait for it, without ending the step."""
    _check(device)
    executor.cut()
    executor.wait()


def is_available() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: _Device) -> None:
    _check(device)


def device(device: _Device) -> contextlib.AbstractContextManager[None]:
    """Make a lazy device the current one, within a `with` block."""
    _check(device)
    return contextlib.nullcontext()


def get_rng_state(device: _Device = "lazy") -> torch.Tensor:
    """The state of the CPU's generator, which the lazy device draws from."""
    _check(device)
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = "lazy") -> None:
    _check(device)
    torch.set_rng_state(new_state.cpu())


def manual_seed(seed: int) -> None:
    """Seed the CPU's generator, which the lazy device draws from."""
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed
