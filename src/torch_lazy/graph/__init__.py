"""The pure IR that backends compile: flat, typed, immutable and free of mutation.

Imports only `_torch` and `config`.
"""

from torch_lazy.graph.ir import Graph
from torch_lazy.graph.node import Node, Value
from torch_lazy.graph.structure import Device

__all__ = ["Device", "Graph", "Node", "Value"]
