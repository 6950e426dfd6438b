"""Whether the lazy device's results are eager's."""

import contextlib
import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch

from torch_lazy.memory import hardware
from torch_lazy.testing.case import Case, leaves, map_leaves

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_ROUNDING_FACTOR = 4
"""A compiler may round differently from eager, and be this many times further from the truth."""
_TRUSTED_ERROR = 0.05
"""If eager is further than this from the float64 run, relatively, that run is another program."""


def difference(case: Case, actual: Any, expected: Any) -> str | None:
    """The first way in which the results of `Case.run` differ, or None."""
    got, wanted = leaves(actual), leaves(expected)
    if got.keys() != wanted.keys():
        return f"gave {list(got)}, but eager gives {list(wanted)}"
    exact = functools.cache(lambda: _in_float64(case))
    for path, leaf in wanted.items():
        if isinstance(leaf, torch.Tensor):
            found = _layout_difference(case, got[path], leaf)
            if found is None and case.has_values:
                found = _value_difference(got[path], leaf, lambda path=path: exact().get(path))  # type: ignore[misc]
        elif leaf is None or isinstance(leaf, numbers.Number):
            found = _value_difference(got[path], leaf, lambda: None)
        else:
            found = None
        if found is not None:
            return f"{path}: {found}"
    if _aliases(got) != _aliases(wanted):
        return f"these share memory: {_aliases(got)}; in eager: {_aliases(wanted)}"
    return None


def _layout_difference(case: Case, got: Any, wanted: torch.Tensor) -> str | None:
    if not isinstance(got, torch.Tensor):
        return f"is {got!r}, but eager gives a tensor"
    if case.on_device and wanted.device == hardware.device and got.device.type != "lazy":
        return f"is on {got.device}"
    for name in ("dtype", "shape", "layout", "requires_grad"):
        if getattr(got, name) != getattr(wanted, name):
            return f"{name} is {getattr(got, name)}, but eager's is {getattr(wanted, name)}"
    if wanted.layout is torch.strided and wanted.numel():
        # The stride of a dimension of size 1 addresses nothing.
        strides = zip(wanted.shape, got.stride(), wanted.stride(), strict=True)
        if any(size > 1 and a != b for size, a, b in strides):
            return f"strides are {got.stride()}, but eager's are {wanted.stride()}"
    return None


def _value_difference(got: Any, wanted: Any, exact: Callable[[], Any]) -> str | None:
    if isinstance(wanted, torch.Tensor):
        got, wanted = got.detach().to(wanted.device), wanted.detach()
    try:
        torch.testing.assert_close(got, wanted, equal_nan=True)
    except (AssertionError, TypeError) as error:
        if not _is_rounding(got, wanted, exact()):
            return " ".join(str(error).split())
    return None


def _is_rounding(got: Any, wanted: Any, exact: Any) -> bool:
    """Whether `got` is about as near the float64 result as eager's is, or as its dtype can be."""
    if not isinstance(exact, torch.Tensor) or exact.shape != wanted.shape:
        return False
    if wanted.dtype not in _WIDER:
        return False
    epsilon = torch.finfo(wanted.dtype).eps
    got, wanted, exact = (x.detach().to(_WIDER[wanted.dtype]) for x in (got, wanted, exact))
    finite = wanted.isfinite() & exact.isfinite()
    if not finite.any() or not got[~finite].allclose(wanted[~finite], equal_nan=True):
        return False
    got, wanted, exact = got[finite], wanted[finite], exact[finite]
    scale, eager_error = exact.abs().max(), (wanted - exact).abs().max()
    if eager_error > _TRUSTED_ERROR * scale:
        eager_error = 0
    return bool((got - exact).abs().max() <= _ROUNDING_FACTOR * max(eager_error, epsilon * scale))


def _in_float64(case: Case) -> dict[str, Any]:
    def widen(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.dtype in _WIDER:
            return leaf.detach().to(_WIDER[leaf.dtype]).requires_grad_(leaf.requires_grad)
        return _WIDER.get(leaf, leaf) if isinstance(leaf, torch.dtype) else leaf

    with contextlib.suppress(Exception):
        return leaves(case.run_in_eager(map_leaves(widen, case.inputs)))
    return {}


def _aliases(found: dict[str, Any]) -> list[list[str]]:
    paths: dict[int, list[str]] = {}
    for path, leaf in found.items():
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and leaf.numel():
            with contextlib.suppress(RuntimeError):  # Autograd's zero gradients have no memory.
                paths.setdefault(leaf.untyped_storage().data_ptr(), []).append(path)
    return [each for each in paths.values() if len(each) > 1]
