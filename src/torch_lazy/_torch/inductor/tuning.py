"""Which values Inductor stores, and which loops it merges. Only a compile imports this."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch._inductor import ir
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen import cpp, cpp_utils
from torch._inductor.lowering import lowerings
from torch._inductor.utils import sympy_product

_LARGE_BYTES = 1 << 19
_MANY_MATMULS = 3
_MANY_COSTLY_CALLS = 3
_COSTLY = frozenset({"atan2", "cos", "erf", "exp", "expm1", "log", "pow", "sin", "tan", "tanh"})
_CORRECTLY_ROUNDED = frozenset(
    {"abs", "add", "constant", "index_expr", "load", "mul", "neg", "relu", "sqrt", "square", "sub"}
    | {"and_", "eq", "ge", "gt", "le", "lt", "maximum", "minimum", "ne", "or_", "truediv", "where"}
    | {"bitwise_and", "bitwise_not", "bitwise_or", "logical_and", "logical_not", "logical_or"}
    | {"fma", "indirect_indexing", "isinf", "isnan", "masked", "reciprocal", "sign", "to_dtype"}
)
"""These give the same bits in a vector as on their own. `erf`, for one, does not."""

_WHERE = torch.ops.aten.where.self
_lower_where = lowerings[_WHERE]
_mark_reuse_as_usual = ir.StorageBox.mark_reuse
_reduce_as_usual = ir.Reduction.create.__func__  # type: ignore[attr-defined]
_can_fuse_as_usual = InductorChoices.can_fuse
_can_follow_as_usual = cpp.CppScheduling.can_fuse_vertical
_select_as_usual = cpp.TilingSelect.select_tiling
_stride_as_usual = cpp.stride_at_vec_range  # type: ignore[attr-defined]
_has_many_arguments = cpp.CppScheduling.ready_to_flush


@contextlib.contextmanager
def loops_for_whole_steps() -> Iterator[None]:
    with (
        mock.patch.dict(lowerings, {_WHERE: _where}),
        mock.patch.object(ir.StorageBox, "mark_reuse", _mark_reuse),
        mock.patch.object(ir.Reduction, "create", classmethod(_reduce)),
        mock.patch.object(InductorChoices, "can_fuse", staticmethod(_can_fuse)),
        mock.patch.object(cpp.CppScheduling, "can_fuse_vertical", _can_follow),
        mock.patch.object(cpp.TilingSelect, "select_tiling", _select_tiling),
        mock.patch.object(cpp, "stride_at_vec_range", _stride),
        mock.patch.object(cpp.CppScheduling, "ready_to_flush", _ends_function),
    ):
        yield


def _reduce(cls: Any, *args: Any, **options: Any) -> Any:
    """Search in one loop. Inductor reorders nested ones, and would count positions in its order."""
    sizes = options.get("reduction_ranges", ())
    if len(sizes) > 1 and options["reduction_type"].startswith("arg"):
        element, total = options["inner_fn"], sympy_product(sizes)
        spread = ir.View.dynamic_reshape_indexer(sizes, [total])
        options["inner_fn"] = lambda index, place: element(index, spread(place))
        options["reduction_ranges"] = [total]
    return _reduce_as_usual(cls, *args, **options)


def _can_fuse(scheduler: Any, a: Any, b: Any, *args: Any) -> bool:
    return _can_fuse_as_usual(scheduler, a, b, *args) and not _stores_early(scheduler, a, b)


def _stores_early(scheduler: Any, *pair: Any) -> bool:
    """Whether one loop would make a large result many matmuls before the program does.

    A checkpoint's recomputation reads what the forward pass reads, and would be moved up to it.
    """
    first, second = sorted(pair, key=lambda each: each.min_order)
    if second.has_aliasing_or_mutation() or not _writes_much([second]):
        return False
    start, end = first.min_order, second.max_order
    matmuls = sum(start < each.min_order < end for each in scheduler.nodes if each.is_extern())
    return matmuls >= _MANY_MATMULS


def _can_follow(scheduling: Any, first: Any, second: Any) -> bool:
    """A loop that makes values and reduces one can reduce another, which Inductor would reread."""
    if _can_follow_as_usual(scheduling, first, second):
        return True
    if first.is_template() or not (second.is_reduction() and first.group == second.group):
        return False
    totals = {each.get_name() for each in first.get_nodes() if each.is_reduction()}
    is_plain = scheduling._can_fuse_horizontal_impl(first, second)
    return is_plain and totals.isdisjoint(second.ancestors)


def _writes_much(loops: list[Any]) -> bool:
    writes = (each for loop in loops for each in loop.read_writes.writes)
    return any(each.numbytes_hint() >= _LARGE_BYTES for each in writes)


def _where(*operands: Any) -> Any:
    """Store each checked index. Inductor would repeat its check at every use, in the inner loop."""
    chosen = _lower_where(*operands)
    if chosen.get_dtype() is torch.int64:
        chosen.realize()
    return chosen


def _mark_reuse(box: Any, users: int, **options: Any) -> None:
    value = box.data
    is_formula = users > 1 and isinstance(value, ir.Pointwise) and ir.is_cpu(value)
    if is_formula and (_may_vary(value) or _is_large_sum(value)):
        box.realize()
    _mark_reuse_as_usual(box, users, **options)


def _may_vary(value: Any) -> bool:
    """Whether two loops could round it differently, so that it would not equal its own maximum.

    Such formulas are also the costly ones: Inductor would compute RoPE's sines for each head.
    """
    return not _CORRECTLY_ROUNDED.issuperset(value.inner_fn_opcount().used_ops)


def _is_large_sum(value: Any) -> bool:
    """As a residual stream is. Unless it is stored, its terms are all kept until its last use."""
    reads = [each.numbytes_hint() for each in value.get_reads()]
    is_sum = set(value.inner_fn_opcount().used_ops) <= {"add", "load", "to_dtype"}
    return is_sum and sum(each >= _LARGE_BYTES for each in reads) > 1


def _select_tiling(selector: Any, functions: Any, sizes: Any) -> Any:
    """Take two vectors a turn through a long formula, so that one's steps fill the other's waits.

    Inductor does the same with the floats in a loop over 16-bit values.
    """
    factors, *rest = _select_as_usual(selector, functions, sizes)
    bodies = cpp_utils._get_loop_body(functions)
    calls = sum(body.op_counts[name] for body in bodies for name in _COSTLY)
    is_float = cpp_utils._get_dtype_from_loopbodies(bodies) == {torch.float32}
    if len(factors) == 1 and calls >= _MANY_COSTLY_CALLS and is_float:
        factors = [2 * factors[0]]
    return factors, *rest


def _stride(index: Any, variable: Any, lanes: int | None = None) -> Any:
    """Inductor has SymPy simplify every index whole, which can take half of its time."""
    if not isinstance(index, sympy.Expr):  # A comparison.
        return _stride_as_usual(index, variable, lanes)
    moving = sympy.Add(*(term for term in sympy.Add.make_args(index) if term.has(variable)))
    factor, rest = moving.as_coeff_Mul()
    return factor if rest in (variable, 1) else _stride_as_usual(moving, variable, lanes)


def _ends_function(scheduling: Any) -> bool:
    """Inductor puts consecutive loops in one function, whose buffers must all exist at once.

    Ending it after a large loop lets the next reuse the memory, while that is still in the cache.
    """
    return _has_many_arguments(scheduling) or _writes_much(scheduling.kernel_group.scheduled_nodes)
