"""Inductor's entry points. Importing them takes seconds, so only a compile imports this."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._inductor import cpp_builder
from torch._inductor.codecache import CppPythonBindingsCodeCache, PyCodeCache
from torch._inductor.compile_fx import compile_fx
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from torch_lazy._torch.inductor.fixes import arithmetic, images, loops, rewrites, tiles, writes
from torch_lazy._torch.inductor.tuning import tuned

_TRITON_CACHE = "TRITON_CACHE_DIR"
_loading = threading.RLock()
"""A load changes the environment and Inductor's settings, and any thread may make one."""
_QUIET = "g0", "Wno-overflow"
"""PyTorch's headers draw a thousand lines of warnings, which take a fifth of a small compile."""


@dataclass(frozen=True, slots=True)
class Code:
    source: str
    """A Python module. Its `call` takes a list of the inputs, and its kernels are strings."""
    constants: dict[str, torch.Tensor]
    """Globals that the module expects to be given."""
    guards: str
    """What it assumes of the symbols, as a Python expression in `L["t0"]`, `L["t1"]` and so on."""


class _Generated(BaseException):
    """Leaves Inductor before it builds each kernel on its own, which costs a second apiece."""


def has_cpp_compiler() -> bool:
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return False
    return True


def targets_avx() -> bool:
    """AVX2, or any of the kinds of AVX-512."""
    with compile_lock, tuned():
        return str(pick_vec_isa()).startswith("avx")


def generate(
    module: torch.fx.GraphModule,
    make_inputs: Callable[[Sequence[Any]], Sequence[torch.Tensor]],
    examples: Sequence[int],
    options: dict[str, Any],
    adjust: Callable[[dict[Any, Any]], dict[Any, Any]],
) -> Code:
    """Inductor's code for a module that takes `make_inputs(symbols)` and then the symbols.

    `adjust` makes the decompositions to use from Inductor's.
    """
    shapes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes, static_shapes=True)
    symbols = [_symbol(shapes, f"size{i}", value) for i, value in enumerate(examples)]
    with mode:
        inputs = [*make_inputs(symbols), *symbols]

    def stop(source: str) -> None:
        raise _Generated(source, dict(V.graph.constants))

    try:
        with (
            compile_lock,
            mock.patch.object(GraphLowering, "save_output_code", stop),
            # It would hand back a graph without ops as it is.
            mock.patch.object(torch._dynamo.utils, "count_calls", lambda graph: 1),
            _fixed(),
            tuned(),
            torch._functorch.config.patch(enable_autograd_cache=False),
            tracing(TracingContext(mode)),
        ):
            options = options | {"fx_graph_cache": False}
            table = adjust(select_decomp_table())
            _on_a_roomy_stack(module, inputs, config_patches=options, decompositions=table)
    except _Generated as generated:
        guards = shapes.produce_guards_expression(symbols) if symbols else None
        return Code(*generated.args, guards or "True")  # type: ignore[call-arg]
    raise RuntimeError("Inductor generated no code")


@contextlib.contextmanager
def _fixed() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for fixes in (rewrites, writes, arithmetic, loops, images, tiles):
            for patch in fixes.patches():
                stack.enter_context(patch)
        yield


def _on_a_roomy_stack(*args: Any, **kwargs: Any) -> None:
    """CPython maps and unmaps a 16 KiB chunk whenever its stack crosses the end of the last one.

    A frame just over 512 KiB gets a chunk of 1 MiB, which leaves room for all that it calls.
    """
    compile_fx(*args, **kwargs)


_on_a_roomy_stack.__code__ = _on_a_roomy_stack.__code__.replace(co_stacksize=1 << 16)


def _symbol(shapes: ShapeEnv, name: str, value: int) -> Any:
    source = ConstantSource(name)
    symbol = shapes.create_symbol(value, source, DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=value, source=source)


_cpp_options = cpp_builder.get_cpp_options


def _linking_all(*args: Any, **kwargs: Any) -> Any:
    """libtorch defines nothing itself, and some linkers would drop it."""
    options = _cpp_options(*args, **kwargs)
    options[3].append("Wl,--no-as-needed")  # The linker's flags.
    return options


def build_library(source: str) -> bytes:
    """Compile C++ with Inductor's flags and headers, and give the shared library."""
    # Eager's integers wrap, and C++ may take `x + 1 > x` for true. Unlike `extra_flags`, this also
    # reaches the precompiled header.
    dialect = [*cpp_builder._get_cpp_std_cflag(), "fwrapv", *_QUIET]
    # It insists on an entry point of this name.
    source += "\nvoid kernel() {}\n"
    with (
        compile_lock,
        tuned(),
        mock.patch.object(cpp_builder, "_get_cpp_std_cflag", lambda: dialect),
        mock.patch.object(cpp_builder, "get_cpp_options", _linking_all),
    ):
        entry = CppPythonBindingsCodeCache.load_pybinding([], source)
    return Path(entry.__self__.__file__).read_bytes()


def load(source: str, constants: dict[str, Any], in_pool: bool = False) -> Any:
    """Import a generated module, which compiles its kernels, and give its `call`."""
    with _loading, torch._inductor.config.patch({} if in_pool else {"compile_threads": 1}):
        module = PyCodeCache.load_by_key_path(*PyCodeCache.write(source), attrs=constants)
        # These would keep its constants for ever.
        PyCodeCache.modules[:] = (each for each in PyCodeCache.modules if each is not module)
        sys.modules.pop(module.__name__, None)
    return module.call


def triton_cache() -> Path:
    """One for all GPUs, where Inductor would keep one for each."""
    folder = Path(cache_dir(), "triton", "torch_lazy")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def load_for_gpu(source: str, constants: dict[str, Any], in_pool: bool = False) -> Any:
    with _loading:
        before = os.environ.get(_TRITON_CACHE)
        os.environ[_TRITON_CACHE] = str(triton_cache())
        try:
            return load(source, constants, in_pool)
        finally:
            del os.environ[_TRITON_CACHE]
            os.environ.update({} if before is None else {_TRITON_CACHE: before})


def extern_kernel(name: str) -> Any:
    """A library call that generated code names. Importing the lowerings registers them."""
    importlib.import_module("torch._inductor.lowering")
    return getattr(importlib.import_module("torch._inductor.select_algorithm").extern_kernels, name)
