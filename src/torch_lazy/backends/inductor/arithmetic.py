"""Decompositions of pointwise ops and reductions that keep eager's answers on edge values."""

from collections.abc import Callable
from typing import Any

from torch_lazy._torch.dispatch import Op


def exact(table: dict[Op, Callable[..., Any]]) -> dict[Op, Callable[..., Any]]:
    return table
