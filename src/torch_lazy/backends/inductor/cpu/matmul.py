"""Matmuls by the faster of MKL and `gemm.cpp`, for the processor and shape.

Each kind of matmul tries the routes in turn on its first real calls, so no work is wasted.
"""

import ctypes
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_lazy._torch import flags
from torch_lazy._torch.dispatch import aten
from torch_lazy.backends.inductor.cpu.linking import load_library
from torch_lazy.graph import Graph
from torch_lazy.graph.sizes import sizes_at

TRIALS = 5
TRIAL_SECONDS = 0.1
"""A kind that has taken this long gets only two trials: a slow route costs it much."""
MARGIN = 1.05
"""How much faster than ours MKL must be. Less than that is noise."""
MIN_MULTIPLIES = 1 << 18
"""Below this, choosing costs more than it could save."""

_OPS = aten.mm.default, aten.addmm.default
_Route = Callable[[Any, torch.Tensor, torch.Tensor, torch.Tensor], None]


def _by_aten(bias: Any, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    if bias is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(bias, a, b, out=out)


def _suits_own_kernel(a: torch.Tensor, out: torch.Tensor) -> bool:
    """`_may_choose` has looked at the other operands."""
    return 1 in a.stride() and out.stride(1) == 1


def _by_own_kernel(bias: Any, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    if not _suits_own_kernel(a, out):
        return _by_aten(bias, a, b, out)
    sizes = torch.get_num_threads(), *a.shape, b.shape[1]
    factors = a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride()
    start = (0, 0) if bias is None else (bias.data_ptr(), bias.stride(0) * (bias.dim() - 1))
    _own_kernel.gemm(*sizes, *start, *factors, out.data_ptr(), out.stride(0))
    return None


_ROUTES = _by_own_kernel, _by_aten
_own_kernel: Any = None


def has_large_ones(graph: Graph) -> bool:
    factors = (x.args[-2:] for x in graph.nodes if x.op in _OPS)
    sizes = (sizes_at((*a.shape, b.shape[-1]), graph.symbols) for a, b in factors)
    return any(math.prod(each) >= MIN_MULTIPLIES for each in sizes)


def build_own_kernel() -> bytes | None:
    from torch_lazy._torch.inductor import codegen

    if not codegen.targets_avx():
        return None
    return codegen.build_library(Path(__file__).with_name("gemm.cpp").read_text())


def load_own_kernel(library: bytes) -> None:
    global _own_kernel
    if _own_kernel is None:
        kernel = load_library(library, ctypes.CDLL)
        kernel.gemm.argtypes, kernel.gemm.restype = [ctypes.c_int64] * 14, None
        _own_kernel = kernel


class _Trial:
    def __init__(self, key: Any) -> None:
        self._key = key
        self._rates: list[float] = []
        self._seconds = 0.0

    def __call__(self, bias: Any, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        count = len(_ROUTES)
        start = time.perf_counter()
        _ROUTES[len(self._rates) % count](bias, a, b, out)
        seconds = time.perf_counter() - start
        self._seconds += seconds
        self._rates.append(seconds / (a.numel() * b.shape[-1]))
        if len(self._rates) >= count * (TRIALS if self._seconds < TRIAL_SECONDS else 2):
            medians = [statistics.median_low(self._rates[i::count]) for i in range(count)]
            medians[0] /= MARGIN
            _chosen[self._key] = _ROUTES[medians.index(min(medians))]


_chosen: dict[Any, _Route] = {}


def _route_for(bias: Any, a: torch.Tensor, b: torch.Tensor) -> _Route:
    (rows, inner), columns = a.shape, b.shape[1]
    if rows * inner * columns < MIN_MULTIPLIES or not _may_choose(bias, a, b):
        return _by_aten
    # Sizes go by their order of magnitude, so that a new sequence length needs no new trial.
    sizes = rows.bit_length(), inner.bit_length(), columns.bit_length()
    key = sizes, a.is_contiguous(), b.is_contiguous(), b.stride() == (1, inner)
    return _chosen.get(key) or _chosen.setdefault(key, _Trial(key))


def _matmul(bias: Any, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> _Route:
    route = _route_for(bias, a, b)
    route(bias, a, b, out)
    return route


def choose_and_run(*operands: Any) -> int | None:
    """For the native wrapper. Gives the address of `gemm`, 0 for ATen, or None during a trial."""
    bias, (a, b, out) = operands[0] if len(operands) == 4 else None, operands[-3:]
    route = _matmul(bias, a, b, out)
    if route is _by_own_kernel and _suits_own_kernel(a, out):
        return ctypes.cast(_own_kernel.gemm, ctypes.c_void_p).value
    return None if isinstance(route, _Trial) else 0


def routes() -> object:
    """Another object once the choices so far no longer hold."""
    return _chosen


def _may_choose(bias: Any, a: torch.Tensor, b: torch.Tensor) -> bool:
    """The routes round differently, and a choice by the clock is not repeatable.

    Only ATen's obeys a request for less precision.
    """
    return (
        bool(_own_kernel)
        and a.dtype is torch.float32
        and (
            bias is None
            or (bias.shape in (b.shape[1:], (len(a), b.shape[1])) and bias.stride(-1) == 1)
        )
        and 1 in b.stride()
        and not torch.are_deterministic_algorithms_enabled()
        and flags.current.is_full_precision
    )


def mm(a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor) -> None:
    _matmul(None, a, b, out)


def addmm(
    bias: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    out: torch.Tensor,
    alpha: Any = 1,
    beta: Any = 1,
) -> None:
    if alpha == beta == 1:
        _matmul(bias, a, b, out)
    else:
        torch.addmm(bias, a, b, alpha=alpha, beta=beta, out=out)
