"""Reusing the storages of results that died young.

Giving a tensor a new storage is half the cost of recording an op, and most results are dead by the
next cut. So a result is a shallow copy of a shell, a tensor that has its storage and layout
already, and a cut takes back each shell whose storage nobody else holds.
"""

import collections
import sys
import weakref

import torch

from torch_lazy._torch.tensors import storage_identity, storage_use_count
from torch_lazy.trace.storage.buffer import Buffer
from torch_lazy.trace.storage.layout import Layout

MAX_SHELLS = 100_000

# By device and layout. Inference tensors have other dispatch keys, so that mode has its own.
_free: tuple[dict[tuple[int, Layout], list["Shell"]], ...] = (
    collections.defaultdict(list),
    collections.defaultdict(list),
)
_dropped: list[list["Shell"]] = []
_in_inference_mode = torch.is_inference_mode_enabled
_made = 0


class Shell:
    __slots__ = ("attributes", "buffer", "free_list", "identity", "storage", "tensor")

    def __init__(
        self, layout: Layout, device: torch.device, free_list: list["Shell"] | None
    ) -> None:
        self.free_list = free_list
        """The free list that it returns to, if it is to be reused."""
        self.buffer = Buffer(layout, device)
        self.tensor = self.buffer.new_tensor()
        self.storage = self.tensor.untyped_storage()
        self.attributes = vars(self.storage)
        self.identity = storage_identity(self.tensor)


def take(ordinal: int, layout: Layout) -> Shell:
    """A shell for a new result, which is `shell.tensor.data`."""
    global _made
    free_list = _free[_in_inference_mode()][ordinal, layout]
    if free_list:
        return free_list.pop()
    _made += 1
    if _made > MAX_SHELLS:
        forget()
    # A watcher must hear of every result, so nothing is reused while there is one.
    return Shell(layout, torch.device("lazy", ordinal), None if Buffer.watcher else free_list)


def forget() -> None:
    """Drop the free shells."""
    global _made
    _made = 0
    # A signature may still point to a list, and shells that are on a tape now will return to it.
    for free_list in _dropped:
        free_list.clear()
    _dropped[:] = [free_list for free_lists in _free for free_list in list(free_lists.values())]
    for free_list in _dropped:
        free_list.clear()
    for free_lists in _free:
        free_lists.clear()


def in_use(shells: list[Shell]) -> list[Shell]:
    """Those whose storage anything else holds, even weakly, or has given an attribute."""
    uses, references, weak = storage_use_count, sys.getrefcount, weakref.getweakrefcount
    return [
        x
        for x in shells
        # No count can be below its share of the sum.
        if uses(x.identity) + references(x.storage) + weak(x.storage) + len(x.attributes) != _UNHELD
    ]


def _holds_of_a_new_shell() -> int:
    shell = Shell(Layout.flat(1), torch.device("lazy", 0), None)
    references = sys.getrefcount(shell.storage)
    return int(storage_use_count(shell.identity)) + references + len(shell.attributes)


_UNHELD = _holds_of_a_new_shell()
