"""`UntypedStorage` on the lazy device.

C++ would allocate, read or write memory that a lazy storage does not have, so those methods go
through tensor ops instead. The others, and `TypedStorage`, are built on these.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import UntypedStorage

from torch_lazy._torch import storages
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.device.storage import resize_buffer
from torch_lazy.trace.storage.buffer import buffer_of_storage, view_on

_stock_getitem = UntypedStorage.__getitem__


def upload(storage: UntypedStorage, device: torch.device | str) -> UntypedStorage:
    """A lazy copy of a storage."""
    with bare_kernels(), no_overrides():
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return data.to(device, copy=True).untyped_storage()


def _construct(*args: Any, device: torch.device | str, **kwargs: Any) -> UntypedStorage:
    # The CPU's constructor checks the arguments.
    return upload(UntypedStorage(*args, **kwargs), device)


def _clone(storage: UntypedStorage) -> UntypedStorage:
    """Copies in the buffer's own dtype and shape, so that its tensors need no reinterpreting."""
    with bare_kernels(), no_overrides():
        return view_on(storage, buffer_of_storage(storage).layout, 0).clone().untyped_storage()


def _getitem(storage: UntypedStorage, index: Any) -> Any:
    if isinstance(index, slice):
        raise NotImplementedError(
            "a lazy storage cannot be sliced; slice the tensor instead, or storage.cpu()"
        )
    return _stock_getitem(storage, index)


def _refuse_deletion(storage: UntypedStorage, index: Any) -> NoReturn:
    raise TypeError("a storage's bytes cannot be deleted; use resize_() to shorten it")


def _resize(storage: UntypedStorage, nbytes: int) -> UntypedStorage:
    if not storages.CAN_RESIZE:
        raise NotImplementedError(
            f"a lazy storage cannot be resized on torch {torch.__version__}; "
            "resize the tensor instead, with Tensor.resize_()"
        )
    if not isinstance(nbytes, int) or nbytes < 0:
        raise RuntimeError(f"resize_ expects a number of bytes, 0 or more, but got {nbytes!r}")
    buffer = buffer_of_storage(storage)
    resize_buffer(storage, nbytes, buffer.layout.dtype)
    buffer.fitted(storage)
    return storage


def _on_a_cpu_copy(name: str, writes: bool) -> Callable[..., Any]:
    def method(storage: UntypedStorage, *args: Any) -> Any:
        copy = storage.cpu()
        result = getattr(copy, name)(*args)
        if writes:
            storage.copy_(copy)
        return storage if result is copy else result

    return method


def _refuse_sharing(storage: UntypedStorage, *args: Any) -> NoReturn:
    raise NotImplementedError(
        "a lazy tensor cannot be shared with or sent to another process; send tensor.cpu(), and "
        "call .to('lazy') on the other side"
    )


def _refuse_batch() -> NoReturn:
    raise NotImplementedError(
        "a DataLoader's worker cannot send lazy tensors; keep the dataset on the CPU and call "
        ".to('lazy') on each batch, or use num_workers=0"
    )


def install() -> None:
    methods: dict[str, Callable[..., Any]] = {
        "__delitem__": _refuse_deletion,
        "__getitem__": _getitem,
        "__iter__": lambda storage: iter(storage.cpu()),
        "clone": _clone,
        "is_shared": lambda storage: False,
        "new": lambda storage: _construct(device=storage.device),
        "resizable": lambda storage: storages.CAN_RESIZE,
        "resize_": _resize,
        **{name: _on_a_cpu_copy(name, writes=False) for name in storages.READS_MEMORY},
        **{name: _on_a_cpu_copy(name, writes=True) for name in storages.WRITES_MEMORY},
        **dict.fromkeys(storages.SHARES_MEMORY, _refuse_sharing),
    }
    for name, method in methods.items():
        storages.override(UntypedStorage, name, method)
    storages.override_constructor(_construct)
    storages.mark_weakly_held()
    storages.fail_on_arrival(_refuse_batch)
