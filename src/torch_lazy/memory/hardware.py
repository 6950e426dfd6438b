"""The PyTorch device that holds lazy tensors' data, and whose kernels the interpreter runs.

It is the CPU, or the process's own GPU. A backend that owns its data leaves it on the CPU.
"""

import os
from collections.abc import Callable

import torch

from torch_lazy.graph import Device, types

device = torch.device("cpu")
on_gpu = False
"""Both change at most once, before the first lazy tensor exists. Read them through the module."""

before_gpu_use: list[Callable[[], None]] = []


def devices() -> list[Device]:
    """What a backend that computes with PyTorch's tensors can offer. It does not start CUDA."""
    if on_gpu:
        return [Device("cpu", 0), Device("cuda", device.index)]
    count = torch.cuda.device_count()
    if not count:
        return [Device("cpu", 0)]
    # `torch.cuda.set_device` starts CUDA, so until then the script has not chosen.
    own = torch.cuda.current_device() if torch.cuda.is_initialized() else local_rank() % count
    return [Device("cpu", 0), Device("cuda", own)]


def local_rank() -> int:
    """Set by torchrun. Some launchers give -1 for none."""
    return max(0, int(os.environ.get("LOCAL_RANK") or 0))


def why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build"
    return "PyTorch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"


def use_gpu(index: int) -> None:
    global device, on_gpu
    torch.cuda.set_device(index)
    device, on_gpu = torch.device("cuda", index), True
    types.device = device
    for prepare in before_gpu_use:
        prepare()


def send(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor of ours, on the GPU. From pinned memory the copy waits for no earlier work."""
    return tensor.pin_memory().to(device, non_blocking=True)


def synchronize() -> None:
    """Hold the tape's lock: this would break the capture of a CUDA graph on another thread."""
    if on_gpu:
        torch.cuda.synchronize(device)
