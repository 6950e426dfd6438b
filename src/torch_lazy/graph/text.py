"""A graph's text form."""

from typing import Any

from torch_lazy.graph.node import Node, Value
from torch_lazy.graph.structure import Structure


def to_text(graph: Structure) -> str:
    outputs = [
        f"{_use(value)} over {_use(graph.inputs[graph.donations[i]])}"
        if i in graph.donations
        else _use(value)
        for i, value in enumerate(graph.outputs)
    ]
    symbols = (f"s{i}: int" for i in range(len(graph.symbols)))
    lines = [
        f"graph({', '.join([*map(_definition, graph.inputs), *symbols])}):",
        *(f"  {node_text(node)}" for node in graph.nodes),
        f"  return {', '.join(outputs)}",
    ]
    return "\n".join(lines)


def node_text(node: Node) -> str:
    arguments = [*map(_use, node.args), *(f"{k}={_use(v)}" for k, v in node.kwargs.items())]
    return f"{_definition(node.results)} = {node.op}({', '.join(arguments)})"


def type_text(value: Any) -> str:
    """Such as "float32[4, 4]", for a value or a tensor."""
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _definition(results: Any) -> str:
    if isinstance(results, tuple):
        return f"({', '.join(map(_definition, results))})"
    return "_" if results is None else f"%{results.id}: {type_text(results)}"


def _use(argument: Any) -> str:
    if isinstance(argument, tuple):
        return f"[{', '.join(map(_use, argument))}]"
    return f"%{argument.id}" if isinstance(argument, Value) else repr(argument)
