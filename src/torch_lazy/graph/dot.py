"""Graphs in Graphviz's dot language."""

from collections.abc import Iterable

from torch_lazy.graph.ir import Graph
from torch_lazy.graph.node import values_in
from torch_lazy.graph.text import node_text, type_text


def to_dot(graph: Graph) -> str:
    labels = [f"%{value.id}: {type_text(value)}" for value in graph.inputs]
    source = {value: i for i, value in enumerate(graph.inputs)}
    edges = []
    for node in graph.nodes:
        edges += [(source[value], len(labels)) for value in node.operands]
        source |= dict.fromkeys(values_in(node.results), len(labels))
        labels.append(node_text(node))
    edges += [(source[value], len(labels)) for value in graph.outputs]
    return digraph([*labels, "return"], edges)


def digraph(labels: Iterable[str], edges: Iterable[tuple[int, int]]) -> str:
    """Boxes with these labels, which stay text, and arrows between them by position."""
    quoted = (label.replace("\\", "\\\\").replace('"', '\\"') for label in labels)
    lines = [f'  n{i} [shape=box, label="{label}"];' for i, label in enumerate(quoted)]
    lines += [f"  n{start} -> n{end};" for start, end in edges]
    return "\n".join(["digraph G {", *lines, "}", ""])
