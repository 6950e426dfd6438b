"""Defining ops, and adding kernels to those that others have defined."""

from typing import Any

import torch

from torch_lazy._torch.dispatch import Kernel, Op, op_named

# One library for each registration, since only a whole library can be taken back.
_libraries: dict[tuple[str, str], torch.library.Library] = {}
_own = torch.library.Library("torch_lazy", "FRAGMENT")


def overload_of(op: Any) -> Op:
    """The overload that a name, a packet or a `custom_op` stands for."""
    try:
        found = op_named(op) if isinstance(op, str) else getattr(op, "_opoverload", op)
        found = found.default if isinstance(found, torch._ops.OpOverloadPacket) else found
    except AttributeError as error:
        raise ValueError(f"{op!r} does not name one overload of an op: {error}") from None
    if not isinstance(found, Op):
        raise TypeError(f"expected an op, such as torch.ops.mylib.scale.default, but got {op!r}")
    return found


def define(schema: str, kernel: Kernel, like: Kernel, key: str = "CPU") -> Op:
    """An op of our own, with its kernel for that dispatch key, and its fake one."""
    name = _own.define(schema)
    _own.impl(name, kernel, key)
    torch.library.register_fake(f"torch_lazy::{name}", like, lib=_own)
    return op_named(f"torch_lazy::{name}")


def set_kernel(op: Op, key: str, kernel: Kernel) -> None:
    _new_library(op, key).impl(op.name(), kernel, key)


def set_fake_kernel(op: Op, kernel: Kernel) -> None:
    torch.library.register_fake(op, kernel, lib=_new_library(op, "Meta"), allow_override=True)


def _new_library(op: Op, key: str) -> torch.library.Library:
    if old := _libraries.get((op.name(), key)):
        old._destroy()
    _libraries[op.name(), key] = library = torch.library.Library(op.namespace, "FRAGMENT")
    return library
