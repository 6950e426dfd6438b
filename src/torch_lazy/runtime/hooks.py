"""What a cut asks of the executor, whose own methods start the cut."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from torch_lazy.backends.base import Backend, Executable
from torch_lazy.graph import Graph


class Hooks(Protocol):
    def graph_key(self, device: torch.device) -> str: ...
    def compile(self, graph: Graph, backend: Backend) -> Executable: ...
    def execute(self, executable: Executable, inputs: Sequence[Any]) -> Sequence[Any]: ...
    def _overrides(self, name: str) -> bool: ...
