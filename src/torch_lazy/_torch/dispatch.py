"""The dispatcher: listing operators, registering kernels, and calling one key's kernel."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

Op: TypeAlias = torch._ops.OpOverload
Schema: TypeAlias = torch._C.FunctionSchema
Kernel: TypeAlias = Callable[..., Any]

_C: Any = torch._C
aten: Any = torch.ops.aten
COMPOSITE_KEYS = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
)

# Registrations last as long as their library object does.
_aten_library = torch.library.Library("aten", "IMPL")
_fallback_library = torch.library.Library("_", "IMPL")


@functools.cache
def names_with_kernel(key: str) -> frozenset[str]:
    """The ATen overloads, as "aten::add.Tensor", that had a kernel of their own for a key."""
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return frozenset(name for name in names if name.startswith("aten::"))


def op_named(name: str) -> Op:
    """The overload for a name such as "aten::add.Tensor"."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def is_operator(value: Any) -> bool:
    """An overload, or one of the higher-order ops that PyTorch's tables hold. Not a packet."""
    return isinstance(value, torch._ops.OperatorBase)


def schema_named(name: str) -> Schema:
    """The schema for such a name; far cheaper than building the overload's Python object."""
    base, _, overload = name.partition(".")
    return _C._get_schema(base, overload)


def schema_of(op: Op) -> Schema:
    return op._schema


def size_arguments(op: Op) -> set[str]:
    """The arguments that may be symbolic. In Python a schema's types call a SymInt an int."""
    return set(re.findall(r"SymInt\S* (\w+)", str(op._schema).partition(" -> ")[0]))


def overloads_of(packet_name: str) -> list[Op]:
    """The ATen overloads that share a name such as "add", less TorchScript's own builtins."""
    packet = getattr(aten, packet_name, None)
    ops = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return [op for op in ops if _C._dispatch_has_kernel(op.name())]


def direct_call(op: Op) -> Kernel:
    """The op's C++ entry point, which saves the Python frame of `op(...)`."""
    return op._op


def takes_numbers_as_tensors(op: Op) -> bool:
    """Whether a call through `torch.ops` may put a Python number in a tensor slot."""
    return bool(_C._should_allow_numbers_as_tensors(op._opname))


def _key_named(key: str) -> Any:
    """PyTorch's own parser lacks some names, such as "SparseLazy"."""
    return getattr(_C.DispatchKey, key)


def register_kernel(name: str, key: str, kernel: Kernel) -> None:
    # Library.impl spends 0.7 ms a call on checks, and we register 2,000 kernels at import.
    _aten_library.m.impl(name, _key_named(key), kernel, False)  # type: ignore[union-attr]


def register_fallback(key: str, kernel: Kernel) -> None:
    """Serve every op without a kernel for `key`; the kernel gets the op first."""
    _fallback_library.m.fallback(_key_named(key), kernel, False)  # type: ignore[union-attr]


def kernel_for(op: Op, key: str) -> Kernel:
    """The op's kernel for one backend key, skipping autograd and the tensors' own keys."""
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, key))
    return functools.partial(op._handle.redispatch_boxed, keys)


def composite_kernel(op: Op) -> Kernel:
    """PyTorch's C++ definition of `op` in terms of other ops, which our kernel has hidden."""
    key = next((k for k in COMPOSITE_KEYS if op.name() in names_with_kernel(k)), COMPOSITE_KEYS[-1])
    return functools.partial(op._op_dk, getattr(_C.DispatchKey, key))
