"""Patches that make Inductor's code, or its compile, faster. Only a compile imports this.

None changes an answer, so one that does not fit the installed torch is left out.
"""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch._inductor.codegen import cpp_utils

from torch_lazy._torch.inductor.fixes.loops import is_repeated_formula

_LARGE_BYTES = 1 << 19
_MANY_MATMULS = 3
_MANY_COSTLY_CALLS = 3
_COSTLY = frozenset({"atan2", "cos", "erf", "exp", "expm1", "log", "pow", "sin", "tan", "tanh"})
_MISFITS = (AttributeError, ImportError, KeyError, TypeError)

_Patch = Callable[..., Any]
"""It takes the function that it replaces, and then that one's arguments."""

PATCHES: dict[str, tuple[str, Any, _Patch]] = {}
"""By name: the class, module or table under `torch._inductor`, the entry in it, and the patch."""


@contextlib.contextmanager
def tuned() -> Iterator[dict[str, str]]:
    """Gives the patches that have been left out so far, each with its error."""
    unapplied: dict[str, str] = {}
    with contextlib.ExitStack() as stack:
        for name in PATCHES:
            try:
                stack.enter_context(_applied(name, unapplied))
            except _MISFITS as error:
                unapplied[name] = repr(error)
        yield unapplied


def _applied(name: str, unapplied: dict[str, str]) -> Any:
    path, entry, patch = PATCHES[name]
    owner = pkgutil.resolve_name(f"torch._inductor.{path}")
    as_usual = owner[entry] if isinstance(owner, dict) else getattr(owner, entry)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return patch(as_usual, *args, **kwargs)
        except _MISFITS as error:
            result = as_usual(*args, **kwargs)  # If this raises too, the patch was not at fault.
            unapplied[name] = repr(error)
            return result

    if isinstance(owner, dict):
        return mock.patch.dict(owner, {entry: call})
    is_static = isinstance(inspect.getattr_static(owner, entry), staticmethod)
    return mock.patch.object(owner, entry, staticmethod(call) if is_static else call)


def _patches(path: str, entry: Any) -> Callable[[_Patch], _Patch]:
    def register(patch: _Patch) -> _Patch:
        PATCHES[patch.__name__.removeprefix("_")] = path, entry, patch
        return patch

    return register


@_patches("choices:InductorChoices", "can_fuse")
def _late_stores(can_fuse: Any, scheduler: Any, a: Any, b: Any, *args: Any) -> bool:
    return can_fuse(scheduler, a, b, *args) and not _stores_early(scheduler, a, b)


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


@_patches("codegen.cpp:CppScheduling", "can_fuse_vertical")
def _chained_reductions(can_follow: Any, scheduling: Any, first: Any, second: Any) -> bool:
    """A loop that makes values and reduces one can reduce another, which Inductor would reread."""
    if can_follow(scheduling, first, second):
        return True
    if first.is_template() or not (second.is_reduction() and first.group == second.group):
        return False
    totals = {each.get_name() for each in first.get_nodes() if each.is_reduction()}
    is_plain = scheduling._can_fuse_horizontal_impl(first, second)
    return is_plain and totals.isdisjoint(second.ancestors)


def _writes_much(loops: list[Any]) -> bool:
    writes = (each for loop in loops for each in loop.read_writes.writes)
    return any(each.numbytes_hint() >= _LARGE_BYTES for each in writes)


@_patches("lowering:lowerings", torch.ops.aten.where.self)
def _stored_indices(where: Any, *operands: Any) -> Any:
    """Store each checked index. Inductor would repeat its check at every use, in the inner loop."""
    chosen = where(*operands)
    if chosen.get_dtype() is torch.int64:
        chosen.realize()
    return chosen


@_patches("ir:StorageBox", "mark_reuse")
def _stored_sums(mark_reuse: Any, box: Any, users: int, **options: Any) -> None:
    if is_repeated_formula(box, users) and _is_large_sum(box.data):
        box.realize()
    mark_reuse(box, users, **options)


def _is_large_sum(value: Any) -> bool:
    """As a residual stream is. Unless it is stored, its terms are all kept until its last use."""
    reads = [each.numbytes_hint() for each in value.get_reads()]
    is_sum = set(value.inner_fn_opcount().used_ops) <= {"add", "load", "to_dtype"}
    return is_sum and sum(each >= _LARGE_BYTES for each in reads) > 1


@_patches("codegen.cpp:TilingSelect", "select_tiling")
def _two_vectors(select: Any, selector: Any, functions: Any, sizes: Any) -> Any:
    """Take two vectors a turn through a long formula, so that one's steps fill the other's waits.

    Inductor does the same with the floats in a loop over 16-bit values.
    """
    factors, *rest = select(selector, functions, sizes)
    bodies = cpp_utils._get_loop_body(functions)
    calls = sum(body.op_counts[name] for body in bodies for name in _COSTLY)
    is_float = cpp_utils._get_dtype_from_loopbodies(bodies) == {torch.float32}
    if len(factors) == 1 and calls >= _MANY_COSTLY_CALLS and is_float:
        factors = [2 * factors[0]]
    return factors, *rest


@_patches("codegen.cpp", "stride_at_vec_range")
def _quick_strides(stride: Any, index: Any, variable: Any, lanes: int | None = None) -> Any:
    """Inductor has SymPy simplify every index whole, which can take half of its time."""
    if not isinstance(index, sympy.Expr):  # A comparison.
        return stride(index, variable, lanes)
    moving = sympy.Add(*(term for term in sympy.Add.make_args(index) if term.has(variable)))
    factor, rest = moving.as_coeff_Mul()
    return factor if rest in (variable, 1) else stride(moving, variable, lanes)


@_patches("codegen.common", "DtypePropagationOpsHandler")
def _one_dtype_table(handler: Any) -> Any:
    """It is a singleton, but asking for it builds its table again, for each op of each loop."""
    known = handler._instance
    rules = torch._inductor.utils.op_dtype_propagation_rules
    return known if known and rules.keys() <= vars(known).keys() else handler()


@_patches("codegen.cpp:CppScheduling", "ready_to_flush")
def _short_functions(is_full: Any, scheduling: Any) -> bool:
    """Inductor puts consecutive loops in one function, whose buffers must all exist at once.

    Ending it after a large loop lets the next reuse the memory, while that is still in the cache.
    """
    return is_full(scheduling) or _writes_much(scheduling.kernel_group.scheduled_nodes)
