"""From a graph to `torch.fx`."""

import ast
import functools
import operator
from typing import Any

import torch

from torch_lazy.graph.node import Node, Results, Value, map_values
from torch_lazy.graph.sizes import map_sizes
from torch_lazy.graph.structure import Structure


def to_fx(graph: Structure) -> torch.fx.GraphModule:
    fx = torch.fx.Graph()
    nodes = {value: fx.placeholder(f"input_{i}") for i, value in enumerate(graph.inputs)}

    tracer = torch.fx.proxy.GraphAppendingTracer(fx)
    symbols = [torch.fx.Proxy(fx.placeholder(f"s{i}"), tracer) for i in range(len(graph.symbols))]
    size_node = functools.cache(lambda size: size.at(symbols).node)

    def look_up(tree: Any) -> Any:
        return map_values(nodes.__getitem__, map_sizes(size_node, tree))

    def argument_for(argument: Any) -> Any:
        if isinstance(argument, complex) and not reads_back(argument):
            return fx.call_function(complex, (argument.real, argument.imag))
        # FX's passes expect an op's list arguments as lists.
        return list(look_up(argument)) if isinstance(argument, tuple) else look_up(argument)

    def define(results: Results, node: torch.fx.Node) -> None:
        if isinstance(results, Value):
            nodes[results] = node
        elif results is not None:
            for i, item in enumerate(results):
                if item is not None:
                    define(item, fx.call_function(operator.getitem, (node, i)))

    for node in graph.nodes:
        args = tuple(map(argument_for, node.args))
        kwargs = {name: argument_for(argument) for name, argument in placed_keywords(node, graph)}
        define(node.results, fx.call_function(node.op, args, kwargs))
    fx.output(look_up(graph.outputs))
    return torch.fx.GraphModule(torch.nn.Module(), fx)


def placed_keywords(node: Node, graph: Structure) -> list[tuple[str, Any]]:
    """A node's keyword arguments for PyTorch. In a graph, `device` is always the CPU."""
    if graph.device.type == "cuda" and "device" in node.kwargs:
        return [*{**node.kwargs, "device": torch.device(*graph.device)}.items()]
    return [*node.kwargs.items()]


def reads_back(number: complex) -> bool:
    """Before torch 2.14, FX writes its repr: `infj` is no literal, and `-1j` has a real -0.0."""
    try:
        return repr(ast.literal_eval(repr(number))) == repr(number)
    except ValueError:
        return False
