"""PyTorch's global flags that change what a kernel computes, and a hook on their setters.

Reading them all would cost more than recording an op, so they are read when one is set.
"""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

_C: Any = torch._C

# Each is read by `_get_<name>` and set by `_set_<name>`. The older switches for precision come
# first, since setting one also sets some of `_PRECISIONS`.
_SWITCHES = {
    "cpu": [
        "float32_matmul_precision", "mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled",
        "cpu_allow_fp16_reduced_precision_reduction", "deterministic_algorithms",
        "deterministic_fill_uninitialized_memory",
    ],
    "cuda": [
        "cublas_allow_tf32", "cudnn_allow_tf32", "cudnn_enabled", "cudnn_benchmark",
        "cudnn_deterministic", "cublas_allow_fp16_accumulation",
        "cublas_allow_fp16_reduced_precision_reduction",
        "cublas_allow_bf16_reduced_precision_reduction",
    ],
}  # fmt: skip
_PRECISIONS = {"cpu": "mkldnn", "cuda": "cuda"}
_EPSILONS = {"ieee": 2.0**-23, "tf32": 2.0**-10, "bf16": 2.0**-7}

_hardware = ["cpu"]
"""A GPU's flags count only where there is one: libraries switch cuDNN off round single ops."""


class Flags:
    """The flags' values at one time. Equal ones are one object, which hashes by identity."""

    def __init__(self, items: tuple[tuple[Any, Any], ...]) -> None:
        self.values = dict(items)
        self.digest = hashlib.sha256(repr(items).encode()).hexdigest()[:12]

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (tuple(self.values.items()),)

    def __repr__(self) -> str:
        return f"Flags({self.values})"

    @functools.cached_property
    def matmul_epsilon(self) -> float:
        """Of the coarsest format in which float32 matmuls may be computed."""
        return max(_EPSILONS[x] for name, x in self.values.items() if isinstance(name, tuple))

    @functools.cached_property
    def is_full_precision(self) -> bool:
        return self.matmul_epsilon == _EPSILONS["ieee"]

    def apply(self) -> None:
        """For a worker's process. In the user's it would lose which precisions are inherited."""
        for name, value in self.values.items():
            if isinstance(name, tuple):
                _C._set_fp32_precision_setter(*name, value)
            elif name == "flush_denormal":
                torch.set_flush_denormal(*value)
            elif name == "deterministic_algorithms":
                torch.use_deterministic_algorithms(value[0], warn_only=value[1])
            elif None not in value:
                getattr(_C, f"_set_{name}")(*value)
        refresh()


@functools.cache
def _interned(items: tuple[tuple[Any, Any], ...]) -> Flags:
    return Flags(items)


def _switch(name: str) -> tuple[Any, ...]:
    """The arguments that would set it as it is."""
    if name == "flush_denormal":  # There is no getter, but Python's floats obey it too.
        return (sys.float_info.min / 2 == 0,)
    if name == "deterministic_algorithms":
        return _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()
    try:
        value = getattr(_C, f"_get_{name}")()
    except RuntimeError:  # An older switch for precision, which a newer one contradicts.
        value = None
    return value if isinstance(value, tuple) else (value,)


def _read() -> Flags:
    names = ["flush_denormal", *(name for each in _hardware for name in _SWITCHES[each])]
    items: list[tuple[Any, Any]] = [(name, _switch(name)) for name in names]
    for backend in map(_PRECISIONS.get, _hardware):
        for op in ("matmul", "conv", "rnn"):
            precision = _C._get_fp32_precision_getter(backend, op)
            items.append(((backend, op), "ieee" if precision == "none" else precision))
    return _interned(tuple(items))


current = _read()


def refresh() -> None:
    global current
    current = _read()


def include_gpu() -> None:
    _hardware.append("cuda")
    refresh()


def around_changes(guard: Callable[[], AbstractContextManager[Any]]) -> None:
    """From now on, a call that may change a flag is made inside `guard()`."""
    hooked = {}

    def hook(owner: Any, attribute: str, changes: Callable[..., bool]) -> None:
        original = getattr(owner, attribute)

        @functools.wraps(original)
        def setter(*args: Any, **kwargs: Any) -> Any:
            with guard() if changes(*args, *kwargs.values()) else contextlib.nullcontext():
                result = original(*args, **kwargs)
                refresh()
            return result

        setattr(owner, attribute, setter)
        hooked[original] = setter

    for name in (name for names in _SWITCHES.values() for name in names):
        hook(_C, f"_set_{name}", functools.partial(_changes_switch, name))
    hook(torch, "set_flush_denormal", functools.partial(_changes_switch, "flush_denormal"))
    hook(_C, "_set_fp32_precision_setter", _changes_precision)
    # These attributes took their setters when torch was imported.
    for module in (torch.backends.mkldnn, torch.backends.cudnn):
        for each in vars(type(module)).values():
            if isinstance(each, torch.backends.ContextProp):
                each.setter = hooked.get(each.setter, each.setter)


def _changes_switch(name: str, *given: Any) -> bool:
    return name in current.values and given != _switch(name)[: len(given)]


def _changes_precision(backend: str, op: str, value: str) -> bool:
    counts = backend != "cuda" or "cuda" in _hardware
    return counts and value != _C._get_fp32_precision_getter(backend, op)
