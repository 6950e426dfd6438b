"""Patches that make Inductor's code, or its compile, faster. Only a compile imports this.

None changes an answer, so one that does not fit the installed torch is left out.
"""

import contextlib
import os
import pkgutil
import shlex
import subprocess
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch._inductor import cpp_builder
from torch._inductor.codegen import cpp_utils

from torch_lazy._torch.inductor import lifetimes

_MANY_COSTLY_CALLS = 3
_COSTLY = frozenset({"atan2", "cos", "erf", "exp", "expm1", "log", "pow", "sin", "tan", "tanh"})
_OWN_KERNELS = {f"torch_lazy.{x}.default" for x in ("gemm", "linear", "attention", "winograd")}
_MISFITS = (AttributeError, ImportError, KeyError, TypeError)

_Patch = Callable[..., Any]
"""It takes the function that it replaces, and then that one's arguments."""

PATCHES: dict[str, tuple[str, Any, _Patch]] = dict(lifetimes.PATCHES)
"""By name: the class, module or table under `torch._inductor`, the entry in it, and the patch."""

unapplied: dict[str, str] = {}
"""The patches that this process has had to leave out, each with its error."""


@contextlib.contextmanager
def tuned() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in PATCHES:
            try:
                stack.enter_context(_applied(name))
            except _MISFITS as error:
                unapplied[name] = repr(error)
        yield


def _applied(name: str) -> Any:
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
    return mock.patch.object(owner, entry, call)


def _patches(path: str, entry: Any) -> Callable[[_Patch], _Patch]:
    def register(patch: _Patch) -> _Patch:
        PATCHES[patch.__name__.removeprefix("_")] = path, entry, patch
        return patch

    return register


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


@_patches("lowering:lowerings", torch.ops.aten.where.self)
def _stored_indices(where: Any, *operands: Any) -> Any:
    """Store each checked index. Inductor would repeat its check at every use, in the inner loop."""
    chosen = where(*operands)
    if chosen.get_dtype() is torch.int64:
        chosen.realize()
    return chosen


@_patches("graph:GraphLowering", "call_function")
def _planned_calls(lower: Any, graph: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """Our kernels write into Inductor's buffers. As custom ops they would go through Python."""
    if str(op) not in _OWN_KERNELS:
        return lower(graph, op, args, kwargs)
    from torch_lazy._torch.inductor.planned_call import planned_call

    return planned_call(op.overloadpacket.__name__, args, graph.current_node.meta["val"])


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


@_patches("cpu_vec_isa:VecISA", "check_build")
def _quick_probes(check_build: Any, isa: Any, code: str) -> bool:
    """Only ask if the compiler takes the flags. Inductor builds libraries to find out, for 9 s."""
    command = [cpp_builder.get_cpp_compiler(), *isa.build_arch_flags().split(), "-xc++", "-E"]
    return not subprocess.run([*command, os.devnull], capture_output=True).returncode


@_patches("cpp_builder", "_get_torch_related_args")
def _quick_links(arguments: Any, *args: Any, **kwargs: Any) -> Any:
    """libtorch brings in the others at load time. Reading their symbols takes half a second."""
    *folders, libraries = arguments(*args, **kwargs)
    return *folders, [each for each in libraries if each not in ("torch_cpu", "torch_python")]


@_patches("cpp_builder", "run_compile_cmd")
def _whole_files(run: Any, command: str, *args: Any, **kwargs: Any) -> None:
    """Exit kills a worker, and Inductor would take what that had half written for finished."""
    words = shlex.split(command)
    place = {word: i + 1 for i, word in enumerate(words)}["-o"]
    target, words[place] = words[place], f"{words[place]}.draft"
    run(shlex.join(words), *args, **kwargs)
    os.replace(words[place], target)
