"""Copies to and from the device, and reads of single values."""

from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy._torch.dispatch import Kernel, Op, aten, composite_kernel
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.backends import topology
from torch_lazy.device.kernels import hand_written, recorder_for, serves, twins
from torch_lazy.memory import hardware
from torch_lazy.runtime.fallback import hardware_view
from torch_lazy.runtime.peek import peek
from torch_lazy.trace.device_state import states
from torch_lazy.trace.storage.buffer import adopt, is_lazy
from torch_lazy.trace.storage.layout import HOST, Layout
from torch_lazy.trace.tape import lock

_record_to_copy = recorder_for(aten._to_copy.default)
_record_copy = recorder_for(aten.copy_.default)
twins.update({"aten::_to_copy": "recording", "aten::copy_": "recording"})


@serves(aten._to_copy.default)
def _to_copy(
    source: torch.Tensor,
    *,
    device: torch.device | None = None,
    non_blocking: bool = False,
    **options: Any,
) -> Any:
    target = source.device if device is None else _spelled_out(device)
    if target == source.device:
        options.pop("pin_memory", None)
        if options.get("layout") is torch.strided:
            del options["layout"]
        return _record_to_copy(source, **options)
    options["non_blocking"] = non_blocking
    with lock, bare_kernels(), no_overrides():
        if is_lazy(source):
            source = Layout.of(source).empty() if target.type == "meta" else hardware_view(source)
        if target.type != "lazy":
            with metrics.timed("TransferFromDeviceTime"):
                return aten._to_copy.default(source, device=target, **options)
        topology.claim(target)  # The first claim decides where the hardware is.
        with metrics.timed("TransferToDeviceTime"):
            data = aten._to_copy.default(source, device=hardware.device, **options)
            uploaded = adopt(data, target)
        states[target.index].note_upload(uploaded.nbytes)
        return uploaded


@serves(aten.copy_.default)
def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not is_lazy(target):
        with lock, bare_kernels(), no_overrides():
            return target.copy_(hardware_view(source), non_blocking)
    if not isinstance(source, torch.Tensor):
        source = torch.tensor(source, dtype=target.dtype, device=HOST)
    device = target.device
    if source.device != device:
        source = _to_copy(source, device=device, non_blocking=non_blocking)
    _record_copy(target, source)
    return target


@serves(aten._local_scalar_dense.default)
def _item(tensor: torch.Tensor) -> Any:
    with lock, bare_kernels(), no_overrides():
        peeked = peek(tensor)
        return aten._local_scalar_dense.default(hardware_view(tensor) if peeked is None else peeked)


@serves(aten._has_compatible_shallow_copy_type.default)
def _can_swap_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Lets `Module.to` assign `.data`, which keeps each parameter's identity."""
    pair = tensor, other
    return all(x.layout is torch.strided and (x.is_cpu or x.is_cuda or is_lazy(x)) for x in pair)


def _spelled_out(value: Any) -> Any:
    is_bare = isinstance(value, torch.device) and value.type == "lazy" and value.index is None
    return topology.claim(value) if is_bare else value


def _with_ordinal(op: Op) -> Kernel:
    """`x.to("lazy")` must be `x` if that is on "lazy:0", but PyTorch cannot name our default."""
    composite = composite_kernel(op)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        keywords = {name: _spelled_out(value) for name, value in kwargs.items()}
        return composite(*map(_spelled_out, args), **keywords)

    return kernel


hand_written.update({op.name(): _with_ordinal(op) for op in (aten.to.device, aten.to.dtype_layout)})
twins.update({"aten::to.device": "stock", "aten::to.dtype_layout": "stock"})
