"""Overriding methods of storages and tensors for the lazy device alone."""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from torch_lazy._torch.tensors import names_lazy

_C: Any = torch._C

# On torch 2.11 a storage without an allocator can never change its size.
CAN_RESIZE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")

# C++ reads or writes the storage's memory in these: the first two serve pickle and the legacy file
# format, and the third `byteswap` and files from machines of the other byte order.
READS_MEMORY = ("_write_file",)
WRITES_MEMORY = ("_set_from_file", "_byteswap")
# `torch.multiprocessing` calls these to send a storage to another process.
SHARES_MEMORY = ("share_memory_", "_share_fd_cpu_", "_share_filename_cpu_")


def _is_lazy(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        # Asking for its device would show in a subclass's `__torch_function__`.
        return bool(_C._dispatch_keys(value).has(_C.DispatchKey.Lazy))
    return bool(value.device.type == "lazy")


def override(owner: type, name: str, method: Callable[..., Any]) -> None:
    """Call `method` in place of `owner.name` when the tensor or storage is a lazy one."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (method if _is_lazy(self) else original)(self, *args, **kwargs)

    setattr(owner, name, wrapper)


def mark_weakly_held() -> None:
    """C++ counts a `StorageWeakRef` where Python cannot see it, so it leaves an attribute."""
    original = torch.UntypedStorage._weak_ref

    def weak_ref(storage: Any) -> Any:
        storage.is_weakly_held = True
        return original(storage)

    override(torch.UntypedStorage, "_weak_ref", weak_ref)


def fail_on_arrival(refuse: Callable[..., Any]) -> None:
    """Have a lazy storage that a loader's worker sends call `refuse` in the process that gets it.

    The worker pickles on a thread whose errors nobody hears of, and the loader would wait for ever.
    """

    def reduce(storage: Any) -> Any:
        if _is_lazy(storage) and torch.utils.data.get_worker_info() is not None:
            return refuse, ()
        return reductions.reduce_storage(storage)

    def new_shared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
        return refuse() if names_lazy(device) else stock(cls, size, device=device)

    ForkingPickler.register(torch.UntypedStorage, reduce)
    # The default collation asks for one.
    stock = torch.UntypedStorage._new_shared.__func__  # type: ignore[attr-defined]
    torch.UntypedStorage._new_shared = classmethod(new_shared)  # type: ignore[assignment,method-assign]


def override_constructor(construct: Callable[..., Any]) -> None:
    """Call `construct` for `UntypedStorage(..., device="lazy")`, for which C++ has no allocator."""
    original: Any = torch.UntypedStorage.__new__

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if names_lazy(kwargs.get("device")):
            return construct(*args, **kwargs)
        return original(cls, *args, **kwargs)

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[method-assign]


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class keeps the data in other tensors, and its storage holds none."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))
