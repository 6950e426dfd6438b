"""Which of Inductor's rewrites may change a graph. Only a compile imports this.

Its patterns match more than they are true for: attention over any axis becomes the kernel that
normalises over keys. Its propagation of constants and indices computes in exact arithmetic, which
loses each rounding, overflow and cast.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch._inductor.fx_passes import joint_graph
from torch._inductor.index_propagation import IndexPropagation, IndexPropVar, SymPyOps
from torch.utils._sympy.value_ranges import bound_sympy

_OFF = {"pattern_matcher": False, "joint_graph_constant_folding": False}

_LEAVES = frozenset({"constant", "index_expr"})
_DIVISIONS = frozenset({"floordiv", "mod", "remainder"})
_ARITHMETIC = frozenset({"abs", "add", "maximum", "minimum", "mul", "neg", "sub"}) | _DIVISIONS
"""On integers, these turn a gather by a range into a plain load, as in `roll` or in padding."""

_LARGEST = {torch.int32: 2**31 - 1, torch.int64: 2**31 - 1, torch.float32: 2**24}
"""Up to here a dtype holds every integer, and so does a GPU kernel's 32-bit index."""

_propagate_as_usual = IndexPropagation.propagate_sympy


@contextlib.contextmanager
def only_sound_rewrites() -> Iterator[None]:
    with (
        torch._inductor.config.patch(_OFF),
        # It would trace the patterns all the same.
        mock.patch.object(joint_graph, "lazy_init", lambda *device: None),
        mock.patch.object(IndexPropagation, "propagate_sympy", _propagate),
    ):
        yield


def _propagate(handler: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name in _LEAVES or _is_exact(handler, name, args):
        return _propagate_as_usual(handler, name, args, kwargs)
    return handler.fallback(name, args, kwargs)


def _is_exact(handler: Any, name: str, args: Any) -> bool:
    """Whether the op takes and gives integers that are known to fit their dtypes."""
    operands = [each.value for each in args if isinstance(each, IndexPropVar)]
    if not all(not x.dtype.is_floating_point and _fits(handler, x.expr, x.dtype) for x in operands):
        return False
    if name == "to_dtype":
        return _fits(handler, operands[0].expr, args[1])
    if name not in _ARITHMETIC or len(operands) != len(args):
        return False
    if name in _DIVISIONS:
        # Inductor simplifies and prints these as if nothing in them were negative.
        dividend, divisor = operands
        if not (divisor.is_constant() and divisor.expr > 0 and _has_no_minus(dividend.expr)):
            return False
    result = getattr(SymPyOps, name)(*operands)
    return result is not NotImplemented and _fits(handler, result.expr, result.dtype)


def _has_no_minus(expr: Any) -> bool:
    return all(number >= 0 for number in sympy.sympify(expr).atoms(sympy.Number))


def _fits(handler: Any, expr: Any, dtype: torch.dtype) -> bool:
    if dtype not in _LARGEST:
        return False
    bounds = bound_sympy(sympy.sympify(expr), dict(handler.var_to_range))
    return bool(-_LARGEST[dtype] <= bounds.lower and bounds.upper <= _LARGEST[dtype])
