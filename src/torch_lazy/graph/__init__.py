"""The pure IR that backends compile: flat, typed, immutable and free of mutation.

Imports only `_torch`.
"""

from torch_lazy.graph.ir import Device, Graph
from torch_lazy.graph.node import Node, Value

__all__ = ["Device", "Graph", "Node", "Value"]
