"""Ops with scalar arguments, rewritten to take them as tensors.

A 0-d tensor does not promote as a Python number does, so each rule casts explicitly: to the dtype
that eager computes in, and back to the one that it returns. A scalar of any other op stays a
constant behind a guard.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy.graph.builder import Builder, rule_for
from torch_lazy.graph.node import Value
from torch_lazy.lowering.numbers import Numbers, Scalar

_KEEP_SCALARS_WIDE = ("addcdiv", "addcmul", "div", "floor_divide", "lerp", "mul")
"""Eager's other kernels round a scalar to the result's dtype first."""


@dataclass(frozen=True, slots=True)
class Call:
    """One op's call: its family, its arguments by name, and the type of its result."""

    b: Builder
    numbers: Numbers
    family: str
    arguments: dict[str, Any]
    dtype: torch.dtype
    shape: tuple[int, ...]

    def as_dtype(self, name: str, dtype: torch.dtype) -> Value:
        argument = self.arguments[name]
        if isinstance(argument, Scalar):
            return self.numbers.tensor(argument, dtype)
        return self.b.cast(argument, dtype)

    def widened(self, name: str) -> Value:
        """An operand in the dtype of the arithmetic: eager computes 16-bit floats in 32 bits."""
        wide = torch.float32 if self.dtype in (torch.float16, torch.bfloat16) else self.dtype
        if isinstance(self.arguments[name], Scalar) and self.family in _KEEP_SCALARS_WIDE:
            return self.as_dtype(name, wide)
        return self.b.cast(self.as_dtype(name, self.dtype), wide)

    def scaled(self, value: Value, name: str) -> Value:
        factor = self.arguments[name]
        if factor.example == 1 and not wants_input(self.numbers, self.family, name, factor):
            self.numbers.constant(factor)
            return value
        return self.b.call(aten.mul.Tensor, value, self.widened(name))


RULES: dict[str, Callable[[Call], Value]] = {}


def wants_input(numbers: Numbers, family: str, name: str, scalar: Scalar) -> bool:
    """Floats are inputs from the start, so that a schedule that begins late compiles nothing.

    So is a flag that fills a tensor, such as a loop's "is done". Integers and exponents make better
    code as constants, and seldom change.
    """
    is_float = isinstance(scalar.example, float) and (family, name) != ("pow", "exponent")
    is_flag = family == "full" and isinstance(scalar.example, bool)
    return is_float or is_flag or numbers.has_varied(scalar)


@rule_for(RULES, "add", "sub")
def _add(c: Call) -> Value:
    op = getattr(aten, c.family).Tensor
    return c.b.call(op, c.widened("self"), c.scaled(c.widened("other"), "alpha"))


@rule_for(RULES, "rsub")
def _rsub(c: Call) -> Value:
    return c.b.call(aten.sub.Tensor, c.widened("other"), c.scaled(c.widened("self"), "alpha"))


@rule_for(RULES, "mul", "copysign", "xlogy")
def _binary(c: Call) -> Value:
    return c.b.call(getattr(aten, c.family).Tensor, c.widened("self"), c.widened("other"))


@rule_for(RULES, "div")
def _div(c: Call) -> Value:
    mode = c.arguments.get("rounding_mode")
    if mode is None:
        return c.b.call(aten.div.Tensor, c.widened("self"), c.widened("other"))
    return c.b.call(aten.div.Tensor_mode, c.widened("self"), c.widened("other"), rounding_mode=mode)


@rule_for(RULES, "floor_divide")
def _floor_divide(c: Call) -> Value:
    return c.b.call(aten.floor_divide.default, c.widened("self"), c.widened("other"))


@rule_for(RULES, "remainder", "fmod", "bitwise_and", "bitwise_or", "bitwise_xor")
def _exact_binary(c: Call) -> Value:
    op = getattr(aten, c.family).Tensor
    return c.b.call(op, c.as_dtype("self", c.dtype), c.as_dtype("other", c.dtype))


@rule_for(RULES, "pow")
def _pow(c: Call) -> Value:
    base, exponent = c.widened("self"), c.widened("exponent")
    power = c.b.call(aten.pow.Tensor_Tensor, base, exponent)
    if isinstance(c.arguments["exponent"], Scalar) and c.dtype is not torch.float16:
        # Eager has kernels of their own for these. The roots differ from powers at -0 and -inf.
        for number, special in (
            (2, c.b.call(aten.mul.Tensor, base, base)),
            (0.5, c.b.call(aten.sqrt.default, base)),
            (-0.5, c.b.call(aten.rsqrt.default, base)),
        ):
            is_special = c.b.call(aten.eq.Scalar, exponent, number)
            power = c.b.call(aten.where.self, is_special, special, power)
    return power


@rule_for(RULES, "addcmul", "addcdiv")
def _add_product(c: Call) -> Value:
    op = aten.mul.Tensor if c.family == "addcmul" else aten.div.Tensor
    term = c.b.call(op, c.scaled(c.widened("tensor1"), "value"), c.widened("tensor2"))
    return c.b.call(aten.add.Tensor, c.widened("self"), term)


@rule_for(RULES, "lerp")
def _lerp(c: Call) -> Value:
    return c.b.call(aten.lerp.Tensor, c.widened("self"), c.widened("end"), c.widened("weight"))


@rule_for(RULES, "clamp", "clamp_min", "clamp_max")
def _clamp(c: Call) -> Value:
    value = c.as_dtype("self", c.dtype)
    for name, op in (("min", aten.maximum.default), ("max", aten.minimum.default)):
        if c.arguments.get(name) is not None:
            value = c.b.call(op, value, c.as_dtype(name, c.dtype))
    return value


@rule_for(RULES, "eq", "ne", "lt", "le", "gt", "ge")
def _compare(c: Call) -> Value:
    first, second = (
        each.example
        if isinstance(each, Scalar)
        else torch.empty([1] * len(each.shape), dtype=each.dtype, device="meta")
        for each in (c.arguments["self"], c.arguments["other"])
    )
    common = torch.result_type(first, second)
    op = getattr(aten, c.family).Tensor
    return c.b.call(op, c.as_dtype("self", common), c.as_dtype("other", common))


@rule_for(RULES, "fill", "full", "scalar_tensor")
def _fill(c: Call) -> Value:
    name = {"fill": "value", "full": "fill_value", "scalar_tensor": "s"}[c.family]
    return c.b.clone(c.b.expand(c.as_dtype(name, c.dtype), c.shape))


@rule_for(RULES, "masked_fill")
def _masked_fill(c: Call) -> Value:
    mask, value = c.arguments["mask"], c.as_dtype("value", c.dtype)
    return c.b.call(aten.where.self, mask, value, c.arguments["self"])
