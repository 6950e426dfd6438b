"""`torch.save`, `torch.load`, pickle and `deepcopy`. All keep tensors that alias aliased."""

import copy
from typing import Any

import torch
from torch import UntypedStorage

from torch_lazy._torch import storages
from torch_lazy._torch.tensors import names_lazy
from torch_lazy.device.storage import take_dtype_from_first_tensor
from torch_lazy.device.storage_methods import upload

# PyTorch sorts its devices' handlers by this, and fails on a tie.
_PRIORITY = 47

_stock_deepcopy = torch.Tensor.__deepcopy__


def _tag(storage: Any) -> str | None:
    return str(storage.device) if storage.device.type == "lazy" else None


def _restore(storage: Any, location: str) -> UntypedStorage | None:
    if not names_lazy(location):
        return None
    return take_dtype_from_first_tensor(upload(storage, location))


def _deepcopy(tensor: torch.Tensor, memo: dict[Any, Any]) -> torch.Tensor:
    """PyTorch clones each lazy tensor on its own, so move the clone onto the storage's copy."""
    is_copied = id(tensor) in memo
    result: torch.Tensor = _stock_deepcopy(tensor, memo)
    # The CPU resolves conjugate and negative views into new memory too.
    is_resolved = tensor.is_conj() or tensor.is_neg()
    if not (is_copied or is_resolved or storages.is_wrapper_subclass(tensor)):
        storage = copy.deepcopy(tensor.untyped_storage(), memo)
        with torch.no_grad():
            result.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return result


def install() -> None:
    torch.serialization.register_package(_PRIORITY, _tag, _restore)
    storages.override(torch.Tensor, "__deepcopy__", _deepcopy)
