"""Loops whose order or repetition would change an answer. Only a compile imports this."""

from typing import Any
from unittest import mock

from torch._inductor import config, ir
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.utils import sympy_product

_CORRECTLY_ROUNDED = frozenset(
    {"abs", "add", "constant", "index_expr", "load", "mul", "neg", "relu", "sqrt", "square", "sub"}
    | {"and_", "eq", "ge", "gt", "le", "lt", "maximum", "minimum", "ne", "or_", "truediv", "where"}
    | {"bitwise_and", "bitwise_not", "bitwise_or", "logical_and", "logical_not", "logical_or"}
    | {"fma", "indirect_indexing", "isinf", "isnan", "masked", "reciprocal", "sign", "to_dtype"}
)
"""These give the same bits in a vector as on their own. `erf`, for one, does not."""

_mark_reuse_as_usual = ir.StorageBox.mark_reuse
_reduce_as_usual = ir.Reduction.create.__func__  # type: ignore[attr-defined]
_generate_as_usual = CppScheduling.codegen_node


def patches() -> list[Any]:
    return [
        mock.patch.object(ir.StorageBox, "mark_reuse", _mark_reuse),
        mock.patch.object(ir.Reduction, "create", classmethod(_reduce)),
        mock.patch.object(CppScheduling, "codegen_node", _generate),
    ]


def _generate(scheduling: Any, node: Any) -> None:
    """A loop that adds at computed places gets one thread, so that its sums have one order.

    Threads would need atomic additions, which are also far slower.
    """
    writes = (x for each in node.get_nodes() for x in each.read_writes.writes)
    if not any(getattr(each, "mode", None) == "atomic_add" for each in writes):
        return _generate_as_usual(scheduling, node)
    scheduling.kernel_group.ws.close()
    with config.patch({"cpp.threads": 1, "cpp.dynamic_threads": False}):
        return _generate_as_usual(scheduling, node)


def _reduce(cls: Any, *args: Any, **options: Any) -> Any:
    """Search in one loop. Inductor reorders nested ones, and would count positions in its order."""
    sizes = options.get("reduction_ranges", ())
    if len(sizes) > 1 and options["reduction_type"].startswith("arg"):
        element, total = options["inner_fn"], sympy_product(sizes)
        spread = ir.View.dynamic_reshape_indexer(sizes, [total])
        options["inner_fn"] = lambda index, place: element(index, spread(place))
        options["reduction_ranges"] = [total]
    return _reduce_as_usual(cls, *args, **options)


def _mark_reuse(box: Any, users: int, **options: Any) -> None:
    is_formula = isinstance(box.data, ir.Pointwise) and ir.is_cpu(box.data)
    if users > 1 and is_formula and _may_vary(box.data):
        box.realize()
    _mark_reuse_as_usual(box, users, **options)


def _may_vary(value: Any) -> bool:
    """Whether two loops could round it differently, so that it would not equal its own maximum.

    Such formulas are also the costly ones: Inductor would compute RoPE's sines for each head.
    """
    return not _CORRECTLY_ROUNDED.issuperset(value.inner_fn_opcount().used_ops)
