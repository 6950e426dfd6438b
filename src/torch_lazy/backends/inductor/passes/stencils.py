"""Writes that replace most of a tensor with a function of its own neighbouring elements.

In place, such a stencil needs a temporary and a second pass to copy that back. Into a new tensor it
needs one pass, and a copy of the borders.
"""

import dataclasses
import math
import types
from typing import Any

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy.graph import Graph, Node, Value
from torch_lazy.graph.builder import Builder
from torch_lazy.graph.node import producers_in

MIN_ELEMENTS = 1 << 16
MIN_SHARE = 0.75

_Box = list[tuple[int, int, int]]
"""A dimension, a start and an end, for each dimension that is narrowed."""


def with_stencils_out_of_place(graph: Graph) -> Graph:
    """A donated input whose successor is such a new tensor is no longer written over."""
    if graph.symbols:
        return graph
    b = Builder.rewriting(graph)
    fresh: set[Any] = set()
    producers = producers_in(graph.nodes)
    for node in graph.nodes:
        if node.op is aten.slice_scatter.default and (stencil := _stencil(node, producers)):
            b.define(node.results, _out_of_place(b, node.args[0], *stencil))
            fresh.add(node.results)
            continue
        b.keep(node)
        if node.op in (aten.slice_scatter.default, aten.reshape.default) and node.args[0] in fresh:
            fresh.add(node.results)
    donations = {i: x for i, x in graph.donations.items() if graph.outputs[i] not in fresh}
    return dataclasses.replace(b.rewritten(graph), donations=types.MappingProxyType(donations))


def _stencil(write: Node, producers: dict[Value, Node]) -> tuple[_Box, Value] | None:
    """Where nested slice writes put which value, if they are a stencil."""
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
    return (box, value) if is_large and len(_views(value, base, producers)) > 1 else None


def _views(value: Value, base: Value, producers: dict[Value, Node]) -> set[Any]:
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


def _out_of_place(b: Builder, base: Value, box: _Box, value: Value) -> Value:
    options = {"dtype": base.dtype, "device": torch.device("cpu")}
    whole = b.add(aten.empty.memory_format, (base.shape,), options, base)
    rest = base
    for depth, (dim, start, end) in enumerate(box):
        for first, last in ((0, start), (end, rest.shape[dim])):
            if first < last:
                border = b.slice(rest, dim, first, last - first)
                whole = _write(b, whole, [*box[:depth], (dim, first, last)], border)
        rest = b.slice(rest, dim, start, end - start)
    return _write(b, whole, box, value)


def _write(b: Builder, whole: Value, box: _Box, value: Value) -> Value:
    (dim, start, end), *others = box
    if others:
        value = _write(b, b.slice(whole, dim, start, end - start), others, value)
    return b.replace_slice(whole, value, dim, start)
