"""A graph's fields, for the printer, the checker and the FX exporter that `Graph` calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch_lazy.graph.node import Node, Value
from torch_lazy.graph.sharding import Sharding


class Device(NamedTuple):
    """A piece of hardware that a backend offers, such as `Device("tpu", 3)`."""

    type: str
    ordinal: int


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Structure:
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
    mesh: Sharding | None = None
    """If it is to run on a mesh, the sharding that gives each of its devices a whole tensor."""
    input_shardings: tuple[Sharding, ...] = ()
    """On a mesh, how each input arrives."""
    output_shardings: tuple[Sharding | None, ...] = ()
    """On a mesh, how each output must be divided, or None where the backend may choose."""
