"""Writes that replace most of a tensor with a function of its own neighbouring elements.

In place, such a sweep needs a temporary and a second pass to copy that back. Into a new tensor it
needs one pass, and a copy of the borders.
"""

import dataclasses
import math
import types
from collections.abc import Iterator
from typing import Any

import torch

from torch_lazy._torch.dispatch import Op, aten
from torch_lazy.graph import Graph, Node, Value
from torch_lazy.graph.node import needed_nodes, new_ids, values_in

MIN_ELEMENTS = 1 << 16
MIN_SHARE = 0.75

_Box = list[tuple[int, int, int]]
"""A dimension, a start and an end, for each dimension that is narrowed."""


def with_sweeps_out_of_place(graph: Graph) -> Graph:
    """A donated input whose successor is such a new tensor is no longer written over."""
    if graph.symbols:
        return graph
    producers = {value: node for node in graph.nodes for value in values_in(node.results)}
    builder = _Builder(new_ids(graph.inputs, graph.nodes))
    fresh: set[Any] = set()
    for node in graph.nodes:
        if node.op is aten.slice_scatter.default and (sweep := _sweep(node, producers)):
            builder.sweep(node.args[0], *sweep, node.results)
            fresh.add(node.results)
            continue
        builder.nodes.append(node)
        if node.op in (aten.slice_scatter.default, aten.reshape.default) and node.args[0] in fresh:
            fresh.add(node.results)
    donations = {i: x for i, x in graph.donations.items() if graph.outputs[i] not in fresh}
    nodes = tuple(needed_nodes(builder.nodes, graph.outputs))
    return dataclasses.replace(graph, nodes=nodes, donations=types.MappingProxyType(donations))


def _sweep(write: Node, producers: dict[Value, Node]) -> tuple[_Box, Value] | None:
    """Where nested slice writes put which value, if they are a sweep."""
    base, box = write.args[0], []
    while True:
        outer, value, dim, start, end, step = write.args
        if step != 1:
            return None
        box.append((dim, start, end))
        inner = producers.get(value)
        part = inner and inner.op is write.op and producers.get(inner.args[0])
        if not part or (part.op, *part.args) != (aten.slice.Tensor, outer, dim, start, end, 1):
            break
        assert inner is not None
        write = inner
    size = math.prod(base.shape)
    is_large = size >= MIN_ELEMENTS and math.prod(value.shape) >= MIN_SHARE * size
    return (box, value) if is_large and len(_windows(value, base, producers)) > 1 else None


def _windows(value: Value, base: Value, producers: dict[Value, Node]) -> set[Any]:
    """The distinct slices of `base` that the value is a pointwise function of."""
    found, seen = set(), {value}
    waiting: list[tuple[Value, tuple[Any, ...]]] = [(value, ())]
    while waiting:
        value, path = waiting.pop()
        node = producers.get(value)
        if value is base:
            found.add(path)
        elif node and node.op is aten.slice.Tensor:
            waiting.append((node.args[0], (*path, node.args[1:])))
        elif node and (node.op is aten.copy.default or torch.Tag.pointwise in node.op.tags):
            waiting += [(each, ()) for each in node.operands if each not in seen]
            seen.update(node.operands)
    return found


class _Builder:
    def __init__(self, ids: Iterator[int]) -> None:
        self.nodes: list[Node] = []
        self._ids = ids

    def sweep(self, base: Value, box: _Box, value: Value, result: Any) -> None:
        options = {"dtype": base.dtype, "device": torch.device("cpu")}
        whole = self._add(aten.empty.memory_format, base, base.shape, base.shape, **options)
        rest = base
        for depth, (dim, start, end) in enumerate(box):
            for border in ((dim, 0, start), (dim, end, rest.shape[dim])):
                if border[1] < border[2]:
                    whole = self._write(whole, [*box[:depth], border], self._slice(rest, *border))
            rest = self._slice(rest, dim, start, end)
        self._write(whole, box, value)
        self.nodes[-1] = dataclasses.replace(self.nodes[-1], results=result)

    def _write(self, whole: Value, box: _Box, value: Value) -> Value:
        first, *others = box
        if others:
            value = self._write(self._slice(whole, *first), others, value)
        return self._add(aten.slice_scatter.default, whole, whole.shape, whole, value, *first, 1)

    def _slice(self, value: Value, dim: int, start: int, end: int) -> Value:
        shape = (*value.shape[:dim], end - start, *value.shape[dim + 1 :])
        return self._add(aten.slice.Tensor, value, shape, value, dim, start, end, 1)

    def _add(self, op: Op, like: Value, shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Value:
        result = Value(next(self._ids), like.dtype, shape)
        self.nodes.append(Node(op, args, kwargs, result))
        return result
