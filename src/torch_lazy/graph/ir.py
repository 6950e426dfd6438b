"""The graph: a backend's whole input."""

import torch

from torch_lazy.graph import check, fx, text
from torch_lazy.graph.structure import Structure


class Graph(Structure):
    """A pure function from tensors to tensors. `str(graph)` is its text form.

    In a graph with donations, no output is an input, another output, or a view of one.
    """

    __slots__ = ()

    def to_fx(self) -> torch.fx.GraphModule:
        """A new FX module that takes the inputs, then any symbols, and returns a tuple."""
        return fx.to_fx(self)

    def check(self) -> None:
        """Raise ValueError if the graph is malformed or ill-typed."""
        check.check(self)

    def __str__(self) -> str:
        return text.to_text(self)

    def __repr__(self) -> str:
        sizes = len(self.inputs), len(self.nodes), len(self.outputs)
        return "<Graph: {} inputs, {} nodes, {} outputs>".format(*sizes)
