"""How far a graph, or a family of graphs, has got on its way to compiled code."""

import collections
from typing import Any

from torch_lazy.runtime.execute.runner import Compiled


class CompileState:
    def __init__(self, setting: Any = None, compiles_left: int = 0) -> None:
        self.setting = setting
        """The backend, and all else that compiled code is made for. Each has its own state."""
        self.compiled: list[Compiled] = []
        """A graph has at most one. A family gets another for sizes that the earlier ones refuse."""
        self.compiles_left = compiles_left
        self.is_queued = False
        self.cost = 0.0
        """The seconds of the interpreted runs since the last compile."""
        self.spent = 0.0
        """For a family: the seconds of all its runs that were not of one executable."""
        self.remembered = 0.0
        """For a family: the part of those that earlier processes spent."""
        self.rates: collections.deque[float] = collections.deque(maxlen=8)
        """The latest interpreted runs, in seconds for each unit of `Entry.work`."""
        self.static_compiles = 0
        """For a family: how many of its members have been compiled on their own."""
        self.disk_key: str | None = None
        """For a family: what the keys of all its members start with."""
        self.left: frozenset[int] = frozenset()
        """For a family: the positions of the instructions that the backend has failed on."""

    def give_up(self) -> None:
        self.compiled, self.compiles_left = [], 0
