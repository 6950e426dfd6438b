"""Which lazy device a call is on, and which other tensors may take part in it."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.backends import topology
from torch_lazy.trace.ops import op_tables
from torch_lazy.trace.ops.operator import Operator
from torch_lazy.trace.storage.buffer import adopt, buffer_of, is_lazy


def device_of(operator: Operator, arguments: Sequence[Any]) -> torch.device:
    """The device of the first lazy operand or, for a factory, the one that it was given."""
    for _, value in operator.operands(arguments):
        if is_lazy(value):
            return buffer_of(value).device
    named = (x for x in arguments if isinstance(x, torch.device) and x.type == "lazy")
    return topology.claim(next(named, torch.device("lazy")))


def on_lazy_device(operator: Operator, arguments: Sequence[Any]) -> Sequence[Any]:
    """The arguments, with the CPU tensors that may stand beside lazy ones uploaded.

    Gives `arguments` itself if there are none, and raises for any other mix of devices.
    """
    device = device_of(operator, arguments)
    host_arguments = op_tables.HOST_ARGUMENTS.get(operator.family, ())
    uploads = 0

    def move(value: Any, name: str, written: bool) -> Any:
        nonlocal uploads
        if isinstance(value, list):
            return [move(item, name, written) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if is_lazy(value) and buffer_of(value).device == device:
            return value
        if written or not value.is_cpu or (value.dim() and name not in host_arguments):
            fault = "is on another lazy device" if is_lazy(value) else "is not a lazy tensor"
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, "
                f"{device} and {value.device}! Argument '{name}' of aten::{operator.name} {fault}; "
                f"move it with .to('{device}')"
            )
        uploads += 1
        with bare_kernels(), no_overrides():
            return adopt(value.clone(), device)

    pairs = zip(operator.parameters, arguments, strict=True)
    moved = [move(value, each.name, each.written) for each, value in pairs]
    return moved if uploads else arguments
