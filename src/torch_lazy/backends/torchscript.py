"""TorchScript, the reference backend of Lazy Tensor Core."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_lazy._torch import torchscript
from torch_lazy.backends.base import Backend, Executable
from torch_lazy.graph import Device, Graph, Node, Value
from torch_lazy.graph.fx import placed_keywords
from torch_lazy.graph.node import map_values
from torch_lazy.memory import hardware


class TorchScriptBackend(Backend):
    """Each node becomes one TorchScript node, built directly: nothing is parsed or traced."""

    def __init__(self) -> None:
        torchscript.require()

    def compile(self, graph: Graph) -> Executable:
        return torchscript.function_of(_to_torchscript(graph))

    def devices(self) -> Sequence[Device]:
        return hardware.devices()

    def text(self, graph: Graph) -> str:
        return str(_to_torchscript(graph).graph)


def _to_torchscript(graph: Graph) -> torchscript.GraphBuilder:
    builder = torchscript.GraphBuilder()
    values = {value: builder.add_input() for value in graph.inputs}

    def look_up(tree: Any) -> Any:
        return map_values(values.__getitem__, tree)

    def define(results: Any, made: Any) -> None:
        if isinstance(results, Value):
            values[results] = made
        elif results is not None:
            for each, item in zip(results, builder.unpack(made, len(results)), strict=True):
                define(each, item)

    for node in graph.nodes:
        kwargs = {name: look_up(argument) for name, argument in placed_keywords(node, graph)}
        made = builder.add_call(node.op, look_up(node.args), kwargs)
        # TorchScript has no boolean Scalar, and the integer that stands in for one can promote.
        if isinstance(node.results, Value) and node.results.dtype is torch.bool and _has_bool(node):
            made = builder.add_cast(made, torch.bool)
        define(node.results, made)
    builder.set_outputs(look_up(graph.outputs))
    return builder


def _has_bool(node: Node) -> bool:
    return any(isinstance(each, bool) for each in (*node.args, *node.kwargs.values()))
