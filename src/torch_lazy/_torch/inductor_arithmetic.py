"""Eager's arithmetic in Inductor's loops. Only a compile imports this."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor.codegen.cpp import CppVecOverrides
from torch._inductor.lowering import fallback_handler, lowerings
from torch._inductor.virtualized import ops

_DIVIDE = torch.ops.aten.div.Tensor_mode
_divide_as_usual = lowerings[_DIVIDE]
_remainder_as_usual = CppVecOverrides.remainder


@contextlib.contextmanager
def eager_arithmetic() -> Iterator[None]:
    vectors = {name: x for name, x in vars(_Vectors).items() if isinstance(x, staticmethod)}
    with (
        mock.patch.multiple(CppVecOverrides, **vectors),
        mock.patch.dict(lowerings, {_DIVIDE: _divide}),
    ):
        yield


class _Vectors:
    """C++ for ops on vectors, where Inductor's own is a formula that loses digits."""

    @staticmethod
    def expm1(x: Any) -> str:
        return f"{x}.expm1()"

    @staticmethod
    def atanh(x: Any) -> str:
        return f"{x}.atanh()"

    @staticmethod
    def remainder(a: Any, b: Any) -> Any:
        if not a.dtype.is_floating_point:
            return _remainder_as_usual(a, b)
        rest, zero = ops.fmod(a, b), ops.constant(0, a.dtype)
        signs_differ = ops.logical_xor(ops.lt(rest, zero), ops.lt(b, zero))
        return ops.where(ops.logical_and(ops.ne(rest, zero), signs_differ), ops.add(rest, b), rest)


def _divide(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    """Inductor would floor the rounded quotient, which makes 1.0 // 0.1 ten."""
    quotient = _divide_as_usual(a, b, rounding_mode=rounding_mode)
    if rounding_mode == "floor" and quotient.get_dtype().is_floating_point:
        return fallback_handler(_DIVIDE, add_to_fallback_set=False)(a, b, rounding_mode="floor")
    return quotient
