"""Autocast for a device that PyTorch's C++ has no autocast state for.

"lazy" borrows the state and the dispatch key of "ipu", which stock PyTorch leaves unused. The
functions that take a device type are wrapped to translate the name.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_lazy._torch.tensors import names_lazy

_C: Any = torch._C

KEY = "AutocastIPU"
_SLOT = "ipu"
_key = _C._dispatch_key_parse(KEY)
_keys = _C.DispatchKeySet(_key)


class _State(threading.local):
    def __init__(self) -> None:
        self.dtype = torch.bfloat16
        """Kept here because the slot starts as float16 in each thread, and the CPU as bfloat16."""
        self.casts: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        """Weights and their casts, kept until the outermost autocast block ends."""


state = _State()


class no_autocast:
    """For an autocast kernel's own calls. `__torch_function__` has seen the op already."""

    def __enter__(self) -> None:
        self._guards = _C._ExcludeDispatchKeyGuard(_keys), _C.DisableTorchFunction()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def install(before_enabling: Callable[[], None]) -> None:
    """Make `torch.autocast` and the functions under it accept "lazy"."""
    is_enabled, set_enabled = torch.is_autocast_enabled, torch.set_autocast_enabled
    set_dtype, clear_cache = torch.set_autocast_dtype, torch.clear_autocast_cache

    def set_lazy_enabled(enabled: bool) -> None:
        if enabled:
            before_enabling()
        set_enabled(_SLOT, enabled)
        # Other devices' tensors carry their autocast key. For ours, the thread does.
        _C._dispatch_tls_set_dispatch_key_included(_key, enabled)

    def set_lazy_dtype(dtype: torch.dtype) -> None:
        set_dtype(_SLOT, dtype)  # Dynamo guards on the slot.
        state.dtype = dtype

    @functools.wraps(clear_cache)
    def clear_both_caches() -> None:
        state.casts.clear()
        clear_cache()

    _replace("clear_autocast_cache", clear_both_caches)
    _accept_lazy("_is_autocast_available", lambda: True)
    _accept_lazy("is_autocast_enabled", lambda: is_enabled(_SLOT))
    _accept_lazy("set_autocast_enabled", set_lazy_enabled)
    _accept_lazy("get_autocast_dtype", lambda: state.dtype)
    _accept_lazy("set_autocast_dtype", set_lazy_dtype)


def _accept_lazy(name: str, for_lazy: Callable[..., Any]) -> None:
    original = getattr(_C, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        device_type = args[0] if args else kwargs.get("device_type")
        if not isinstance(device_type, str) or not names_lazy(device_type):
            return original(*args, **kwargs)
        kwargs.pop("device_type", None)
        return for_lazy(*args[1:], **kwargs)

    _replace(name, wrapper)


def _replace(name: str, wrapper: Callable[..., Any]) -> None:
    """Put a wrapper in a builtin's place, and in the tables that know the builtin by identity."""
    original = getattr(_C, name)
    if builtin := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, builtin)
    # If Dynamo is imported later, it builds its tables from these names and finds the wrappers.
    if "torch._dynamo" in sys.modules:
        variables = sys.modules["torch._dynamo.variables.torch"]
        for table in (
            sys.modules["torch._dynamo.trace_rules"].get_torch_obj_rule_map(),
            variables.constant_fold_functions,
            variables.TorchInGraphFunctionVariable._get_handlers(),
        ):
            if original in table:
                table[wrapper] = table[original]
    for module in (_C, torch):
        if hasattr(module, name):
            setattr(module, name, wrapper)
