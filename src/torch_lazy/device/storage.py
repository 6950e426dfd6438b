"""Ops that change which memory a tensor has: `resize_` and `set_`."""

from typing import Any

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy._torch.tensors import set_view
from torch_lazy.device.kernels import serves
from torch_lazy.trace.device_state import states
from torch_lazy.trace.storage.buffer import buffer_of, buffer_of_storage, view_on
from torch_lazy.trace.storage.layout import Layout
from torch_lazy.trace.tape import lock


def resize_buffer(storage: Any, nbytes: int, dtype: torch.dtype = torch.uint8) -> None:
    """Change the size of the buffer behind a storage, keeping the bytes that fit."""
    with lock, bare_kernels(), no_overrides():
        buffer = buffer_of_storage(storage)
        whole = Layout.flat(nbytes, dtype)
        fresh = torch.empty(whole.shape, dtype=whole.dtype, device=storage.device)
        kept = Layout.flat(min(nbytes, buffer.layout.nbytes), dtype)
        if kept.numel:
            old = view_on(buffer.fitted(storage), kept, 0)
            view_on(fresh.untyped_storage(), kept, 0).copy_(old)
        states[buffer.ordinal].exchange(buffer, buffer_of(fresh))


def take_dtype_from_first_tensor(storage: Any) -> Any:
    """Mark a storage that `torch.load` made, which is bytes until a tensor is set on it.

    Left as bytes, it would be reinterpreted in every graph that reads or writes the tensor.
    """
    storage.awaits_dtype = True
    return storage


def _retype(storage: Any, layout: Layout, offset: int) -> None:
    covers = layout.plain and not offset and layout.nbytes == storage.nbytes()
    whole = layout if covers else Layout.flat(storage.nbytes(), layout.dtype)
    with lock, bare_kernels(), no_overrides():
        buffer = buffer_of_storage(storage)
        typed = view_on(storage, whole, 0).clone()
        states[buffer.ordinal].exchange(buffer, buffer_of(typed))


def _place(
    tensor: torch.Tensor, storage: Any, offset: int, shape: Any, stride: Any
) -> torch.Tensor:
    if storage.device != tensor.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage '
            f'on different device "{storage.device}"; the devices must match'
        )
    buffer = buffer_of_storage(storage)
    layout = Layout.of(torch.empty_strided(shape, stride, dtype=tensor.dtype, device="meta"))
    needed = offset * tensor.element_size() + layout.nbytes
    if layout.numel and needed > buffer.layout.nbytes:
        resize_buffer(storage, needed, tensor.dtype)
    elif tensor.dtype is not torch.uint8 and vars(storage).pop("awaits_dtype", False):
        _retype(storage, layout, offset)
    set_view(tensor, buffer.fitted(storage), offset, shape, stride)
    return tensor


@serves(aten.resize_.default)
def _resize(tensor: torch.Tensor, size: list[int], *, memory_format: Any = None) -> torch.Tensor:
    if memory_format is None and list(tensor.shape) == size:
        return tensor
    stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _place(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), size, stride)


@serves(aten.set_.source_Storage_storage_offset)
def _set_view(tensor: torch.Tensor, storage: Any, offset: int, size: Any, stride: Any = ()) -> Any:
    stride = stride or torch.empty(size, device="meta").stride()
    return _place(tensor, storage, offset, size, stride)


@serves(aten.set_.source_Storage)
def _set_storage(tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    return _place(tensor, storage, 0, (storage.nbytes() // tensor.element_size(),), (1,))


@serves(aten.set_.source_Tensor)
def _set_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if source.dtype is not tensor.dtype:
        raise RuntimeError(
            f"Could not set tensor of type {source.dtype} to a tensor of type {tensor.dtype}"
        )
    offset = int(source.storage_offset())
    return _place(tensor, source.untyped_storage(), offset, source.shape, source.stride())


@serves(aten.set_.default)
def _set_nothing(tensor: torch.Tensor) -> torch.Tensor:
    return _set_tensor(tensor, torch.empty(0, dtype=tensor.dtype, device=tensor.device))


@serves(aten._efficientzerotensor.default)
def _real_zeros(size: list[int], **options: Any) -> torch.Tensor:
    """A zero tensor has no storage, and so no buffer."""
    return torch.zeros(size, **options)
