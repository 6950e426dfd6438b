"""`torch.lazy`: the usual functions of a device module, and the step functions."""

import contextlib
from collections.abc import Iterable
from typing import TypeAlias

import torch

from torch_lazy import metrics, system
from torch_lazy.backends import topology
from torch_lazy.config import config
from torch_lazy.device import native_path, peak_memory
from torch_lazy.device.streams import Event, Stream, current_stream, stream
from torch_lazy.memory import allocator, graph_pool, hardware, weight_cache
from torch_lazy.runtime import closures, cuts, events, executor
from torch_lazy.runtime.closures import add_step_closure
from torch_lazy.trace.device_state import state_for, states
from torch_lazy.trace.storage.buffer import bytes_held
from torch_lazy.trace.tape import lock

__all__ = [
    "Event", "Stream", "add_step_closure", "current_device", "current_stream", "device",
    "device_count", "empty_cache", "get_device_name", "get_rng_state", "is_available",
    "is_initialized", "manual_seed", "manual_seed_all", "mark_step", "max_memory_allocated",
    "memory_allocated", "reset_peak_memory_stats", "set_device", "set_rng_state", "stream",
    "synchronize", "wait_compiles", "wait_device_ops",
]  # fmt: skip

_Device: TypeAlias = torch.device | str | int | None


def named_device(device: _Device) -> torch.device | None:
    """The lazy device that an argument names, or None if it names none."""
    if device is None or device == "":
        return None
    named = torch.device("lazy", device) if isinstance(device, int) else torch.device(device)
    if named.type != "lazy":
        raise ValueError(f"expected a lazy device, such as 'lazy', but got {str(named)!r}")
    return torch.device("lazy", topology.check_ordinal(named))


def mark_step(device: _Device = "", wait: bool = False) -> None:
    """Run what has been recorded on a device, or on all, end the step and run its closures.

    Results never depend on where this is called. With `wait` it returns only when the graph has
    run, and an op that failed on its data raises here instead of at the next read.
    """
    executor.current_executor().mark_step(named_device(device), wait)
    closures.run_step_closures()


def wait_compiles() -> None:
    """Compile every graph that has repeated, and wait for that and for the native path's build.

    It does not cut. A compile that fails leaves its graph on the interpreter, with a warning.
    """
    executor.wait_compiles()
    native_path.wait()


def wait_device_ops(devices: Iterable[_Device] | None = None) -> None:
    """Wait for the graphs that have been cut, and raise if one failed. Does not cut."""
    given = [devices] if isinstance(devices, (str, int, torch.device)) else devices or [None]
    for device in map(named_device, given):
        executor.wait_for([state_for(device)] if device else list(states.values()))


def synchronize(device: _Device = None) -> None:
    """Run what has been recorded and wait for it, without ending the step."""
    state = state_for(named_device(device) or torch.device("lazy"))
    executor.cut(state, events.SYNCHRONIZE)
    executor.wait_for([state])


def _wait_for_runs() -> None:
    for state in list(states.values()):
        cuts.wait_for_run(state)


def memory_allocated(device: _Device = None) -> int:
    """The bytes of the live tensors on a device, or on all, that have been computed or uploaded."""
    _wait_for_runs()
    return bytes_held(named_device(device))


metrics.gauges["DeviceBytes"] = memory_allocated


def max_memory_allocated(device: _Device = None) -> int:
    """The most that tensors have taken since the last reset, counting those within a graph."""
    named = named_device(device) or torch.device("lazy", current_device())
    return peak_memory.update(named.index, memory_allocated(named))


def reset_peak_memory_stats(device: _Device = None) -> None:
    named = named_device(device) or torch.device("lazy", current_device())
    peak_memory.reset(named.index, memory_allocated(named))


def get_device_name(device: _Device = None) -> str:
    """That of the hardware under the device."""
    named, kind = named_device(device), topology.default_device().type
    if (gpu := topology.gpu_index()) is not None:
        return torch.cuda.get_device_name(gpu)
    if kind == "cpu":
        return str(torch.cpu.get_capabilities().get("cpu_name") or kind)
    return f"{kind}:{named.index if named else current_device()}"


def empty_cache() -> None:
    """Give back the memory that is kept for later runs, on the CPU or by CUDA's allocator."""
    with lock:
        _wait_for_runs()
        allocator.release()
        weight_cache.forget_all()
        if hardware.on_gpu:
            graph_pool.release()
    system.trim_heap()


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    """Always, so that a `DeviceMesh` does not try to choose this rank's device."""
    return True


def device_count() -> int:
    return len(topology.ordinals())


def current_device() -> int:
    """The ordinal that plain "lazy" stands for. The backend chooses it, once."""
    return topology.default_device().ordinal


def set_device(device: _Device) -> None:
    """Accepts only the current device, which cannot change: name others in full, as "lazy:1"."""
    named = named_device(device)
    if named is not None and named.index != current_device():
        raise RuntimeError(
            f"the default lazy device is lazy:{current_device()} and cannot change; "
            f"pass '{named}' wherever a device is wanted"
        )


def device(device: _Device) -> contextlib.AbstractContextManager[None]:
    """What PyTorch enters round work on a lazy device. There is no state for it to switch."""
    named_device(device)
    return contextlib.nullcontext()


def get_rng_state(device: _Device = "lazy") -> torch.Tensor:
    """The state of the hardware's generator, which the lazy device draws from."""
    named_device(device)
    gpu = topology.gpu_index()
    return torch.get_rng_state() if gpu is None else torch.cuda.get_rng_state(gpu)


def set_rng_state(new_state: torch.Tensor, device: _Device = "lazy") -> None:
    named_device(device)
    if (gpu := topology.gpu_index()) is None:
        torch.set_rng_state(new_state.cpu())
    else:
        torch.cuda.set_rng_state(new_state.cpu(), gpu)


def manual_seed(seed: int) -> None:
    """Seed the hardware's generator, which the lazy device draws from."""
    if config.device_type == "cuda" and topology.gpu_index() is not None:
        torch.cuda.manual_seed_all(seed)
    else:
        torch.default_generator.manual_seed(seed)
    executor.current_executor().set_seed(int(seed) % 2**64)


manual_seed_all = manual_seed
