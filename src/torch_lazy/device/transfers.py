"""Copies to and from the device, and reads of single values."""

from typing import Any

import torch

from torch_lazy._torch.dispatch import Kernel, Op, aten, composite_kernel
from torch_lazy._torch.modes import bare_kernels
from torch_lazy._torch.tensors import LAZY
from torch_lazy.device.kernels import kernel_in, recorder_for
from torch_lazy.runtime.fallback import hardware_view
from torch_lazy.trace.buffer import adopt, is_lazy
from torch_lazy.trace.layout import HARDWARE, Layout
from torch_lazy.trace.recorder import check_ordinal
from torch_lazy.trace.tape import tape

KERNELS: dict[str, Kernel] = {}

_record_to_copy = recorder_for(aten._to_copy.default)
_record_copy = recorder_for(aten.copy_.default)


@kernel_in(KERNELS, aten._to_copy.default)
def _to_copy(
    source: torch.Tensor,
    *,
    device: torch.device | None = None,
    non_blocking: bool = False,
    **options: Any,
) -> Any:
    if device is None or device.type == "lazy":
        if device is not None:
            check_ordinal(device)
        if is_lazy(source):
            options.pop("pin_memory", None)
            if options.get("layout") is torch.strided:
                del options["layout"]
            return _record_to_copy(source, **options)
        with bare_kernels():
            return adopt(aten._to_copy.default(source, device=HARDWARE, **options))
    with tape.lock, bare_kernels():
        real = Layout.of(source).empty() if device.type == "meta" else hardware_view(source)
        return aten._to_copy.default(real, device=device, **options)


@kernel_in(KERNELS, aten.copy_.default)
def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not is_lazy(target):
        with tape.lock, bare_kernels():
            return target.copy_(hardware_view(source))
    if not isinstance(source, torch.Tensor):
        return target.copy_(torch.tensor(source, dtype=target.dtype, device=HARDWARE))
    _record_copy(target, source if is_lazy(source) else _to_copy(source, device=LAZY))
    return target


@kernel_in(KERNELS, aten._local_scalar_dense.default)
def _item(tensor: torch.Tensor) -> Any:
    with tape.lock, bare_kernels():
        return aten._local_scalar_dense.default(hardware_view(tensor))


@kernel_in(KERNELS, aten._has_compatible_shallow_copy_type.default)
def _can_swap_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Lets `Module.to` assign `.data`, which keeps each parameter's identity."""
    return all(x.layout is torch.strided and (x.is_cpu or is_lazy(x)) for x in (tensor, other))


def _with_ordinal(op: Op) -> Kernel:
    """`x.to("lazy")` must be `x` if that is on "lazy:0", but PyTorch cannot name our default."""
    composite = composite_kernel(op)

    def spelled_out(value: Any) -> Any:
        is_bare = isinstance(value, torch.device) and value.type == "lazy" and value.index is None
        return LAZY if is_bare else value

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return composite(*map(spelled_out, args), **{k: spelled_out(v) for k, v in kwargs.items()})

    return kernel


KERNELS.update({op.name(): _with_ordinal(op) for op in (aten.to.device, aten.to.dtype_layout)})
