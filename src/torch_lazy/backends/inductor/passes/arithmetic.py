"""Decompositions of pointwise ops and reductions that keep eager's answers on edge values.

Each follows eager's CPU kernel step for step, since the order decides what overflows. One that
returns NotImplemented leaves its op as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tag, Tensor

from torch_lazy._torch.dispatch import Op, aten
from torch_lazy.graph.builder import rule_for

_Rule = Callable[..., Any]

_RULES: dict[Op, _Rule] = {}
_WITH_THRESHOLDS = (
    aten.hardtanh_backward.default,
    aten.threshold_backward.default,
)
_BYTE_REDUCTIONS = (
    aten.all.default, aten.all.dim, aten.all.dims, aten.amax.default, aten.amin.default,
    aten.any.default, aten.any.dim, aten.any.dims, aten.argmax.default, aten.argmin.default,
    aten.max.default, aten.max.dim, aten.min.default, aten.min.dim, aten.prod.default,
    aten.prod.dim_int,
)  # fmt: skip
_ON_FLAGS = (aten.all, aten.any, aten.prod)
_BYTES = (torch.int8, torch.uint8)
_EXACT_IN_BFLOAT16 = range(-256, 257)
MEAN = 1
"""A loss's `reduction`."""
_SIXTH = torch.tensor(1 / 6, dtype=torch.float32).item()
"""Rounded to float32, as in eager's kernel for any dtype."""
_LONGEST_PRODUCT = 32


def exact(table: dict[Op, _Rule]) -> dict[Op, _Rule]:
    from torch_lazy._torch.inductor.fixes.arithmetic import UNFUSED

    widened = {op: _compared_in_float32(table[op]) for op in _WITH_THRESHOLDS}
    of_bytes = {op: _bytes_as_integers(op, table.get(op)) for op in _BYTE_REDUCTIONS}
    ranges = {aten.arange.start_step: _unless_fractional(table[aten.arange.start_step])}
    return {
        op: _unless_complex(rule) if _is_arithmetic(op) else rule
        for op, rule in (table | widened | of_bytes | ranges | _RULES).items()
        if op not in UNFUSED
    }


def _is_arithmetic(op: Op) -> bool:
    return not {Tag.pointwise, Tag.reduction}.isdisjoint(getattr(op, "tags", ()))


def _unless_complex(rule: _Rule) -> _Rule:
    """Inductor makes no loops for complex numbers, so eager's one kernel is also the fastest."""

    def for_real_numbers(*args: Any, **kwargs: Any) -> Any:
        is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in args)
        return NotImplemented if is_complex else rule(*args, **kwargs)

    return for_real_numbers


def _unless_fractional(rule: _Rule) -> _Rule:
    """Programs bin by such ranges, so their last bits count. Eager's vary with its vectors."""

    def for_whole_steps(start: Any, end: Any, step: Any = 1, **options: Any) -> Any:
        has_fractions = any(isinstance(x, float) and not x.is_integer() for x in (start, step))
        return NotImplemented if has_fractions else rule(start, end, step, **options)

    return for_whole_steps


def _widened(rule: _Rule) -> _Rule:
    """Give the rule its tensors in their common dtype, and in float32 if that is narrower."""

    def call(*args: Any, **kwargs: Any) -> Tensor:
        tensors = [x for x in args if isinstance(x, Tensor)]
        dtype = _common_dtype(tensors)
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        widened = [x.to(dtype).to(wide) if isinstance(x, Tensor) else x for x in args]
        return rule(*widened, **kwargs).to(dtype)

    return call


def _compared_in_float32(rule: _Rule) -> _Rule:
    """As eager does, where Inductor would round the threshold to 16 bits."""

    def call(*args: Any) -> Tensor:
        is_exact = all(isinstance(x, Tensor) or x in _EXACT_IN_BFLOAT16 for x in args)
        return (rule if is_exact else _widened(rule))(*args)

    return call


def _bytes_as_integers(op: Op, rule: _Rule | None) -> _Rule:
    """Inductor loads part of a vector of bytes and reduces all of it, padding included.

    It also forgets that `any` and `all` of uint8 are uint8, and fails to order booleans.
    """

    def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype") or x.dtype
        is_product = op.overloadpacket is aten.prod
        orders_flags = dtype is torch.bool and op.overloadpacket not in _ON_FLAGS
        if not (dtype in _BYTES or orders_flags) or (is_product and not kwargs.get("dtype")):
            return NotImplemented if rule is None else rule(x, *args, **kwargs)
        kwargs.pop("dtype", None)
        results = op(x.to(dtype).int(), *args, **kwargs)
        if isinstance(results, tuple):
            return results[0].to(dtype), results[1]
        is_index = results.dtype is torch.int64 and not is_product
        is_flag = results.dtype is torch.bool and dtype is torch.int8
        return results if is_index or is_flag else results.to(dtype)

    return call


def _common_dtype(tensors: list[Tensor]) -> torch.dtype:
    """A 0-d tensor counts only if it is of a higher kind than the others."""
    sized = [x for x in tensors if x.dim()] or tensors
    dtypes = [torch.result_type(x, y) for x in sized for y in tensors]
    return functools.reduce(torch.promote_types, dtypes)


@rule_for(_RULES, aten.add.Scalar)
def _add(x: Tensor, number: Any, alpha: Any = 1) -> Tensor:
    """Inductor takes `alpha` only by name."""
    return torch.add(x, number, alpha=alpha)


@rule_for(_RULES, aten.sub.Scalar)
def _sub(x: Tensor, number: Any, alpha: Any = 1) -> Tensor:
    return torch.sub(x, number, alpha=alpha)


@rule_for(_RULES, aten.addcmul.default)
@_widened
def _addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1) -> Tensor:
    return x + (a if value == 1 else a * value) * b


@rule_for(_RULES, aten.addcdiv.default)
@_widened
def _addcdiv(x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1) -> Tensor:
    return x + (a if value == 1 else a * value) / b


@rule_for(_RULES, aten.pow.Tensor_Scalar)
def _pow(x: Tensor, exponent: Any) -> Any:
    """Inductor multiplies out any small whole power, and each product adds to the error."""
    if not x.is_floating_point() or isinstance(exponent, complex) or exponent in (0, 1, 2, 3, 4):
        return NotImplemented
    if exponent in (0.5, -0.5) and x.dtype is not torch.float16:
        return x.sqrt() if exponent > 0 else x.rsqrt()
    if exponent in (-1, -2):
        return _widened(lambda x: (x if exponent == -1 else x * x).reciprocal())(x)
    if x.dtype is not torch.float64 and exponent in range(-_LONGEST_PRODUCT, _LONGEST_PRODUCT):
        power = _multiplied(x.double(), abs(int(exponent)))
        return (power if exponent > 0 else power.reciprocal()).to(x.dtype)
    return torch.pow(x, x.new_full((), exponent))


def _multiplied(x: Tensor, times: int) -> Tensor:
    if times == 1:
        return x
    even = _multiplied(x * x, times // 2)
    return even * x if times % 2 else even


@rule_for(_RULES, aten.elu.default)
@_widened
def _elu(x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Tensor:
    return torch.where(x < 0, (x * input_scale).expm1() * (alpha * scale), x * scale)


@rule_for(_RULES, aten.celu.default)
def _celu(x: Tensor, alpha: Any = 1) -> Tensor:
    return _elu(x, alpha, 1, 1 / alpha)


@rule_for(_RULES, aten.threshold.default)
@_widened
def _threshold(x: Tensor, threshold: Any, value: Any) -> Tensor:
    """The numbers take the tensor's dtype, instead of promoting it."""
    return torch.where(x <= x.new_full((), threshold), x.new_full((), value), x)


@rule_for(_RULES, aten.sigmoid_backward.default)
@_widened
def _sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y) * y


@rule_for(_RULES, aten.hardsigmoid_backward.default)
@_widened
def _hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.where((x > -3) & (x < 3), grad * _SIXTH, 0)


@rule_for(_RULES, aten.smooth_l1_loss_backward.default)
@_widened
def _smooth_l1_backward(grad: Tensor, x: Tensor, y: Tensor, reduction: int, beta: float) -> Tensor:
    """Inductor's takes the sign of the error, and so gives a NaN a gradient of 0."""
    error = x - y
    slope = torch.where(error <= -beta, -1, torch.where(error >= beta, 1, error / beta))
    return (slope / error.numel() if reduction == MEAN else slope) * grad
