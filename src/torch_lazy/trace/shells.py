"""Reusing the storages of results that died young.

Giving a tensor a new storage is half the cost of recording an op, and most results are dead by the
next cut. So a result is a shallow copy of a shell, a tensor that has its storage and layout
already, and a cut takes back each shell whose storage nobody else holds.
"""

import collections
import sys

import torch

from torch_lazy._torch.tensors import storage_identity, storage_use_count
from torch_lazy.trace.buffer import Buffer
from torch_lazy.trace.layout import Layout

MAX_SHELLS = 100_000

# Inference tensors have other dispatch keys, so that mode has its own shells.
_free: tuple[dict[Layout, list["Shell"]], ...] = (
    collections.defaultdict(list),
    collections.defaultdict(list),
)
_in_inference_mode = torch.is_inference_mode_enabled
_made = 0


class Shell:
    __slots__ = ("buffer", "home", "identity", "storage", "tensor")

    def __init__(self, layout: Layout, home: list["Shell"]) -> None:
        self.home = home
        """The free list that it returns to."""
        self.buffer = Buffer(layout)
        self.tensor = self.buffer.new_tensor()
        self.storage = self.tensor.untyped_storage()
        self.identity = storage_identity(self.tensor)


def take(layout: Layout) -> Shell:
    """A shell for a new result, which is `shell.tensor.data`."""
    global _made
    home = _free[_in_inference_mode()][layout]
    if home:
        return home.pop()
    _made += 1
    if _made > MAX_SHELLS:
        _made = 0
        for homes in _free:
            homes.clear()
    return Shell(layout, home)


def in_use(shells: list[Shell]) -> list[Shell]:
    """Those whose storage another tensor or a Python variable holds."""
    count_references = sys.getrefcount
    return [
        shell
        for shell in shells
        if storage_use_count(shell.identity) != _TENSOR_HOLDS
        or count_references(shell.storage) != _PYTHON_HOLDS
    ]


def _holds_of_a_new_shell() -> tuple[int, int]:
    shell = Shell(Layout.flat(1), [])
    return storage_use_count(shell.identity), sys.getrefcount(shell.storage)


_TENSOR_HOLDS, _PYTHON_HOLDS = _holds_of_a_new_shell()
