"""Which of Inductor's rewrites may change a graph. Only a compile imports this.

Its patterns match more than they are true for: attention over any axis becomes the kernel that
normalises over keys. Its propagation of constants and indices computes in exact arithmetic, which
loses each rounding, overflow and cast.
"""

import operator
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch._inductor.fx_passes import joint_graph, post_grad
from torch._inductor.index_propagation import IndexPropagation, IndexPropVar, SymPyOps
from torch.utils._sympy.value_ranges import bound_sympy

from torch_lazy._torch.dispatch import aten

_OFF = {"pattern_matcher": False, "joint_graph_constant_folding": False}

_LEAVES = frozenset({"constant", "index_expr"})
_DIVISIONS = frozenset({"floordiv", "mod", "remainder"})
_ARITHMETIC = frozenset({"abs", "add", "maximum", "minimum", "mul", "neg", "sub"}) | _DIVISIONS
"""On integers, these turn a gather by a range into a plain load, as in `roll` or in padding."""

_LARGEST = {torch.int32: 2**31 - 1, torch.int64: 2**31 - 1, torch.float32: 2**24}
"""Up to here a dtype holds every integer, and so does a GPU kernel's 32-bit index."""

_remove_noops_as_usual = post_grad.remove_noop_ops
_propagate_as_usual = IndexPropagation.propagate_sympy


def patches() -> list[Any]:
    return [
        torch._inductor.config.patch(_OFF),
        # It would trace the patterns all the same.
        mock.patch.object(joint_graph, "lazy_init", lambda *device: None),
        mock.patch.object(post_grad, "remove_noop_ops", _remove_noops),
        mock.patch.object(IndexPropagation, "propagate_sympy", _propagate),
    ]


def _remove_noops(graph: Any) -> None:
    """It judges each copy alone, so it may drop all that kept a result apart from an input."""
    _remove_noops_as_usual(graph)
    taken = set(graph.find_nodes(op="placeholder"))
    writes, end = (
        graph.find_nodes(op="call_function", target=aten.copy_.default),
        graph.output_node(),
    )

    def copy_of(value: Any) -> Any:
        with graph.inserting_before(value.next if value.op != "placeholder" else first):
            copy = graph.call_function(aten.clone.default, (value,))
        copy.meta["val"] = value.meta["val"]
        return copy

    def own(value: Any) -> Any:
        owner = _owner(value)
        is_shared = owner in taken
        taken.add(owner)
        return copy_of(value) if is_shared else value

    first = next(node for node in graph.nodes if node.op != "placeholder")
    overwritten = {write.args[0] for write in writes}
    for write in writes:
        if write.args[1] is not write.args[0] and _owner(write.args[1]) in overwritten:
            write.update_arg(1, copy_of(write.args[1]))
    end.args = torch.fx.map_arg(end.args, own)


def _owner(value: Any) -> Any:
    """The node whose memory it is a view of."""
    while getattr(value.target, "is_view", False) or (
        value.target is operator.getitem and _owner(value.args[0]) is not value.args[0]
    ):
        value = value.args[0]
    return value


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
