"""The contract between the core and a compiler."""

import abc
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from torch_lazy.graph import Graph

Executable: TypeAlias = Callable[..., Sequence[torch.Tensor]]


class Backend(abc.ABC):
    """Turns graphs into functions. `compile` is the only required method."""

    accepts_donations = False
    """Set this to get `graph.donations`: inputs that outputs may be written over."""

    @abc.abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """Return a function that takes the graph's inputs positionally and returns its outputs.

        `return graph.to_fx()` is a working implementation. The function may overwrite only the
        inputs in `graph.donations`, and gives up the tensors that it returns, whose strides are
        its own choice.
        """


class BackendUnavailable(RuntimeError):
    """A backend cannot work on this machine, so its graphs are interpreted."""
