"""Copies to and from the device, and reads of single values."""

from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy._torch.dispatch import Kernel, Op, aten, composite_kernel
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.backends import topology
from torch_lazy.device.kernels import hand_written, recorder_for, serves, twins
from torch_lazy.memory import hardware, mirrors, staging
from torch_lazy.runtime.fallback import hardware_view
from torch_lazy.runtime.peek import peek, peek_on_host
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
            is_meta = target.type == "meta"
            source = Layout.of(source).empty() if is_meta else _source(source, target, non_blocking)
        if target.type != "lazy":
            with metrics.timed("TransferFromDeviceTime"):
                return aten._to_copy.default(source, device=target, **options)
        topology.claim(target)  # The first claim decides where the hardware is.
        with metrics.timed("TransferToDeviceTime"):
            uploaded = adopt(_on_hardware(source, options), target)
        states[target.index].note_upload(uploaded.nbytes)
        return uploaded


def _source(tensor: torch.Tensor, target: torch.device, non_blocking: bool) -> torch.Tensor:
    data = hardware_view(tensor, may_be_mirror=target.type == "cpu" and not non_blocking)
    if non_blocking:
        mirrors.note_non_blocking_transfer()
    return data


def _on_hardware(source: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    is_upload = hardware.on_gpu and source.is_cpu and source.layout is torch.strided
    is_plain = (
        is_upload and not (source.is_nested or source.is_quantized) and Layout.of(source).plain
    )
    if not is_plain or (staged := staging.pinned_copy(source)) is None:
        if options["non_blocking"]:
            mirrors.note_non_blocking_transfer()
        return aten._to_copy.default(source, device=hardware.device, **options)
    data = aten._to_copy.default(staged, device=hardware.device, **options | {"non_blocking": True})
    mirrors.note_upload(data, staged)
    return data


@serves(aten.copy_.default)
def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not is_lazy(target):
        with lock, bare_kernels(), no_overrides():
            return target.copy_(_source(source, target.device, non_blocking), non_blocking)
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
        data = peek_on_host(tensor) if hardware.on_gpu else None
        if data is None and (data := peek(tensor)) is None:
            data = hardware_view(tensor, may_be_mirror=True)
        return aten._local_scalar_dense.default(data)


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
