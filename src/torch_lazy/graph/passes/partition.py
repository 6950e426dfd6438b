"""Dividing a graph into stages: those that a backend supports, and those left to PyTorch."""

import collections
import dataclasses
import types
from collections.abc import Callable

import torch

from torch_lazy.graph import Graph, Node, Value
from torch_lazy.graph.node import values_in


def partition(graph: Graph, supports: Callable[[Node], bool]) -> list[tuple[Graph, bool]]:
    """The fewest stages that can run in order, each with whether the backend supports it."""
    # Even stages are the backend's. A node joins the first of its kind that has its operands.
    stage_of = dict.fromkeys(graph.inputs, 0)
    stages: dict[int, list[Node]] = collections.defaultdict(list)
    last_read = dict.fromkeys(graph.outputs, len(graph.nodes) + 2)
    for node in graph.nodes:
        stage = max((stage_of[value] for value in node.operands), default=0)
        if supports(node) != (stage % 2 == 0):
            stage += 1
        stages[stage].append(node)
        stage_of |= dict.fromkeys(values_in(node.results), stage)
        for value in node.operands:
            last_read[value] = max(last_read.get(value, 0), stage)
    if all(stage == 0 for stage in stages):
        return [(graph, True)]

    strides = dict(zip(graph.inputs, graph.input_strides, strict=True))
    parts = []
    for stage, nodes in sorted(stages.items()):
        made = list(values_in([node.results for node in nodes]))
        own = set(made)
        inputs = tuple({x: None for node in nodes for x in node.operands if x not in own})
        part = dataclasses.replace(
            graph,
            inputs=inputs,
            nodes=tuple(nodes),
            outputs=tuple(value for value in made if last_read.get(value, 0) > stage),
            input_strides=tuple(strides.get(x) or _contiguous(x) for x in inputs),
            donations=types.MappingProxyType({}),
            input_shardings=(graph.mesh,) * len(inputs) if graph.mesh else (),
        )
        if graph.mesh:  # PyTorch needs whole tensors.
            part = dataclasses.replace(part, output_shardings=(graph.mesh,) * len(part.outputs))
        parts.append((part, stage % 2 == 0))
    return parts


def _contiguous(value: Value) -> tuple[int, ...]:
    return torch.empty(value.shape, device="meta").stride()
