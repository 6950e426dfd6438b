"""Once an error has been raised, removing the training state that eager would never have made."""

import gc
from typing import Any

import torch

from torch_lazy._torch.modes import no_overrides
from torch_lazy.trace.run import IN_FLIGHT
from torch_lazy.trace.storage.buffer import Failure, buffer_of, is_lazy


def drop_poisoned_state() -> None:
    """A poisoned gradient or momentum would spoil every later step, so remove them.

    Nothing leads from a buffer to the tensors on it. Errors are rare, so search the heap.
    """
    with no_overrides():
        for each in gc.get_objects():
            kind = type(each)  # `isinstance` would wake proxies and lazy modules.
            if issubclass(kind, torch.Tensor) and each.is_leaf and _is_poisoned(each.grad):
                each.grad = None
            elif issubclass(kind, torch.optim.Optimizer):
                states = vars(each).get("state", {})
                for key, state in list(states.items()):
                    if isinstance(state, dict) and any(map(_is_poisoned, state.values())):
                        del states[key]


def _is_poisoned(value: Any) -> bool:
    if type(value) is not torch.Tensor or not is_lazy(value):
        return False
    try:
        return isinstance(data := buffer_of(value).data, Failure) and data is not IN_FLIGHT
    except RuntimeError:  # A wrapper of `torch.func` has no storage.
        return False
