"""Matrix products by the fastest of PyTorch's libraries, which depends on the processor and shape.

Each kind of product tries the routes in turn on its first real calls, so no work is wasted.
"""

import time
from collections.abc import Callable
from typing import Any

import torch

from torch_lazy._torch.kernel_support import has_onednn, is_sole_user, onednn_linear

TRIALS = 3
MIN_MULTIPLIES = 1 << 18
"""Below this, oneDNN's call costs more than it could save."""

_Route = Callable[[Any, torch.Tensor, torch.Tensor, torch.Tensor], None]


def _by_aten(bias: Any, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    if bias is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(bias, a, b, out=out)


def _by_onednn(bias: Any, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    _deliver(onednn_linear(a, b.t(), bias), out)


def _deliver(result: torch.Tensor, out: torch.Tensor) -> None:
    """oneDNN allocates its own result, which `out` can take over if it has no aliases."""
    if out.is_contiguous() and is_sole_user(out):
        out.set_(result.untyped_storage(), 0, out.shape, out.stride())
    else:
        out.copy_(result)


class _Trial:
    def __init__(self, key: Any, routes: list[_Route]) -> None:
        self._key = key
        self._routes = routes
        self._rates: list[float] = []

    def __call__(self, bias: Any, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        count = len(self._routes)
        start = time.perf_counter()
        self._routes[len(self._rates) % count](bias, a, b, out)
        self._rates.append((time.perf_counter() - start) / (a.numel() * b.shape[1]))
        if len(self._rates) >= TRIALS * count:
            best = min(range(len(self._rates)), key=self._rates.__getitem__)
            _chosen[self._key] = self._routes[best % count]


_chosen: dict[Any, _Route] = {}


def _product(bias: Any, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    (rows, inner), columns = a.shape, b.shape[1]
    if rows * inner * columns < MIN_MULTIPLIES or not _may_choose(bias, a, b):
        return _by_aten(bias, a, b, out)
    # Sizes go by their order of magnitude, so that a new sequence length needs no new trial.
    sizes = rows.bit_length(), inner.bit_length(), columns.bit_length()
    key = sizes, a.is_contiguous(), b.is_contiguous()
    route = _chosen.get(key) or _chosen.setdefault(key, _Trial(key, [_by_onednn, _by_aten]))
    return route(bias, a, b, out)


def _may_choose(bias: Any, a: torch.Tensor, b: torch.Tensor) -> bool:
    """The routes round differently, and a choice by the clock is not repeatable."""
    return (
        a.dtype is torch.float32
        and (bias is None or (bias.shape == b.shape[1:] and bias.is_contiguous()))
        and (b.is_contiguous() or b.stride() == (1, b.shape[0]))
        and has_onednn()
        and not torch.are_deterministic_algorithms_enabled()
    )


def mm(a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor) -> None:
    _product(None, a, b, out)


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
        _product(bias, a, b, out)
    else:
        torch.addmm(bias, a, b, alpha=alpha, beta=beta, out=out)
