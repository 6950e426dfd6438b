"""The graph: a backend's whole input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torch_lazy.graph import check, fx, text
from torch_lazy.graph.node import Node, Value


class Device(NamedTuple):
    """A piece of hardware that a backend offers, such as `Device("tpu", 3)`."""

    type: str
    ordinal: int


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Graph:
    """A pure function from tensors to tensors. `str(graph)` is its text form.

    In a graph with donations, no output is an input, another output, or a view of one.
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    """In an order in which they can run."""
    outputs: tuple[Value, ...]
    input_strides: tuple[tuple[int, ...], ...]
    """The strides that each input arrives with."""
    donations: Mapping[int, int]
    """Output position to input position: the output may be written over that input."""
    device: Device = Device("cpu", 0)  # noqa: RUF009
    """Where it runs."""
    devices: tuple[Device, ...] = (Device("cpu", 0),)
    """What it is compiled for: see `Backend.compilation_devices`."""
    symbols: tuple[int, ...] = ()
    """A typical value for each symbol of its sizes: see `Backend.accepts_sizes`."""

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
