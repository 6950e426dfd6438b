"""Making plain tensors on the Lazy dispatch key, which no public function does."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_lazy._torch.dispatch import aten, kernel_for

_C: Any = torch._C

_storage_at = _C._construct_storage_from_data_pointer
# `as_strided` without the dispatcher, and without a check that the view is inside the storage.
unchecked_view: Callable[..., torch.Tensor] = _C._dynamo.guards._reinterpret_tensor
# From a function and nested lists, tuples and dicts.
map_tensors = functools.partial(tree_map_only, torch.Tensor)

# How many tensors hold a storage, given its `storage_identity`.
storage_use_count = _C._storage_Use_Count
_in_inference_mode = torch.is_inference_mode_enabled
# The CPU's `set_` and `view` touch only metadata, so they serve any device.
set_view = kernel_for(aten.set_.source_Storage_storage_offset, "CPU")
_view = kernel_for(aten.view.default, "CPU")

# An address is never read. safetensors finds shared tensors by it, so ranges must not overlap;
# they lie outside any real address space, so a stray read cannot see another object's memory.
_next_address = 1 << 60


class _Seed(torch.Tensor):
    """Only a wrapper subclass can be made on a device that has no allocator."""

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **keywords: Any) -> Any:
        return NotImplemented


class _Templates(dict[tuple[torch.device, torch.dtype], torch.Tensor]):
    """One empty lazy tensor per device and dtype.

    A view of a `_Seed` has its keys but not its class.
    """

    def __missing__(self, key: tuple[torch.device, torch.dtype]) -> torch.Tensor:
        device, dtype = key
        with _C.DisableTorchFunction():
            seed = torch.Tensor._make_wrapper_subclass(_Seed, (0,), dtype=dtype, device=device)
            template: torch.Tensor = _view(seed, (0,))
        self[key] = template
        return template


# Inference tensors have other dispatch keys, so that mode has its own templates.
_templates = (_Templates(), _Templates())


def new_storage(nbytes: int, device: torch.device) -> Any:
    """A storage on the lazy device with no memory behind it."""
    global _next_address
    address = _next_address
    _next_address = address + (nbytes | 63) + 1
    return _storage_at(address, device, nbytes)


def new_tensor(
    storage: Any, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...], offset: int
) -> torch.Tensor:
    """A lazy tensor that is a view on `storage`."""
    tensor = _templates[_in_inference_mode()][storage.device, dtype].data
    set_view(tensor, storage, offset, shape, stride)
    return tensor


def resized_storage(storage: Any, nbytes: int) -> Any:
    """The same lazy storage with another size; on torch 2.11, which cannot do that, a new one."""
    if not hasattr(storage, "_swap_data_ptr_"):
        return new_storage(nbytes, storage.device)
    # A storage without an allocator cannot be resized, but it can swap with an empty one.
    storage._swap_data_ptr_(new_storage(0, storage.device))
    storage._swap_data_ptr_(new_storage(nbytes, storage.device))
    return storage


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    """Set the bits that make a tensor read as its conjugate or its negative."""
    _C._set_conj(tensor, conj)
    _C._set_neg(tensor, neg)
    return tensor


def examples(sizes: Any) -> list[int]:
    """Under a compiler a size may be a symbol; `int` would tie the graph to its value."""
    return [n if type(n) is int else 2 if n.node.hint is None else n.node.hint for n in sizes]


def storage_identity(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, even an empty or a fake one."""
    return tensor.untyped_storage()._cdata


def names_lazy(device: object) -> bool:
    """For a device or its name, and any other value. `torch.device` would raise for some."""
    return str(device).partition(":")[0] == "lazy"


def format_of(x: torch.Tensor) -> torch.memory_format:
    """As the kernels decide it. Unlike `is_contiguous`, they count the strides of unit sizes.

    PyTorch's `suggest_memory_format` would import sympy.
    """
    if x.dim() not in (4, 5) or x.stride(1) == 0:
        return torch.contiguous_format
    least = x.stride(1)
    for dim in (1, *reversed(range(2, x.dim())), 0):
        if x.shape[dim] == 0 or x.stride(dim) < least or (dim == 0 and least == x.stride(1)):
            return torch.contiguous_format
        least = x.stride(dim) * x.shape[dim]
    return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
