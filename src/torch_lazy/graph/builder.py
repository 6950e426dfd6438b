"""Building a graph one node at a time."""

import dataclasses
import itertools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_lazy._torch.dispatch import Op, aten
from torch_lazy.graph.ir import Graph
from torch_lazy.graph.node import Node, Value, map_values, needed_nodes, new_ids, values_in
from torch_lazy.graph.types import result_types


class Builder:
    """Nodes in order. The helpers add nothing where they would change nothing."""

    def __init__(self, symbols: Sequence[int] = ()) -> None:
        self.symbols = tuple(symbols)
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}
        self._ids: Iterator[int] = itertools.count()
        self._types: dict[str, Any] = {}

    @classmethod
    def rewriting(cls, graph: Graph) -> "Builder":
        """For a pass, which goes through the graph's nodes and keeps or replaces each."""
        builder = cls(graph.symbols)
        builder._ids = new_ids(graph.inputs, graph.nodes)
        return builder

    def keep(self, node: Node) -> None:
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(values_in(node.results), node))

    def define(self, result: Any, value: Value) -> None:
        """Make one of the old graph's results stand for a new value."""
        self.keep(Node(aten.reshape.default, (value, result.shape), {}, result))

    def rewritten(self, graph: Graph) -> Graph:
        return dataclasses.replace(graph, nodes=tuple(needed_nodes(self.nodes, graph.outputs)))

    def value(self, dtype: torch.dtype, shape: Sequence[int]) -> Value:
        return Value(next(self._ids), dtype, tuple(shape))

    def add(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], results: Any) -> Any:
        """Add a node whose results are like `results`: nested things with a dtype and a shape."""
        frozen = types.MappingProxyType({k: _frozen(v) for k, v in kwargs.items()})
        node = Node(op, _frozen(args), frozen, self._values_like(results))
        self.keep(node)
        return node.results

    def _values_like(self, results: Any) -> Any:
        if isinstance(results, (tuple, list)):
            return tuple(map(self._values_like, results))
        return None if results is None else self.value(results.dtype, results.shape)

    def result_types(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        typed = map_values(lambda value: (value.dtype, value.shape), (args, [*kwargs.items()]))
        key = f"{op}{typed}"
        if key not in self._types:
            self._types[key] = result_types(op, tuple(args), kwargs, self.symbols)
        return self._types[key]

    def call(self, op: Op, *args: Any, **kwargs: Any) -> Value:
        """Add a node for an op with one result."""
        return self.add(op, args, kwargs, self.result_types(op, args, kwargs))

    def _shaped(self, op: Op, value: Value, shape: Sequence[int], *args: Any) -> Value:
        return self.add(op, (value, *args), {}, Value(-1, value.dtype, tuple(shape)))

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype is dtype:
            return value
        like = Value(-1, dtype, value.shape)
        return self.add(aten._to_copy.default, (value,), {"dtype": dtype}, like)

    def clone(self, value: Value) -> Value:
        return self._shaped(aten.clone.default, value, value.shape)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if value.shape == tuple(shape):
            return value
        source = self.producers.get(value)
        if source is not None and source.op is aten.reshape.default:
            return self.reshape(source.args[0], shape)
        return self._shaped(aten.reshape.default, value, shape, shape)

    def flatten(self, value: Value) -> Value:
        return self.reshape(value, (math.prod(value.shape),))

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return value
        source = self.producers.get(value)
        if source is not None and source.op is aten.permute.default:
            return self.permute(source.args[0], [source.args[1][d] for d in order])
        return self._shaped(aten.permute.default, value, [value.shape[d] for d in order], order)

    def transpose(self, matrix: Value) -> Value:
        return self.permute(matrix, (1, 0))

    def expand(self, value: Value, shape: Sequence[int]) -> Value:
        if value.shape == tuple(shape):
            return value
        return self._shaped(aten.expand.default, value, shape, shape)

    def slice(self, value: Value, dim: int, start: int, count: int, step: int = 1) -> Value:
        if count == value.shape[dim]:
            return value
        shape = (*value.shape[:dim], count, *value.shape[dim + 1 :])
        end = start + (count - 1) * step + 1
        return self._shaped(aten.slice.Tensor, value, shape, dim, start, end, step)

    def replace_slice(
        self, value: Value, part: Value, dim: int, start: int, step: int = 1
    ) -> Value:
        if part.shape == value.shape:
            return part
        end = start + (part.shape[dim] - 1) * step + 1
        return self._shaped(
            aten.slice_scatter.default, value, value.shape, part, dim, start, end, step
        )

    def element(self, vector: Value, index: int) -> Value:
        return self._shaped(aten.select.int, vector, (), 0, index)

    def full(self, shape: Sequence[int], fill: Any, dtype: torch.dtype) -> Value:
        options = {"dtype": dtype, "device": torch.device("cpu")}
        return self.add(aten.full.default, (shape, fill), options, Value(-1, dtype, tuple(shape)))


def _frozen(tree: Any) -> Any:
    return tuple(map(_frozen, tree)) if isinstance(tree, (tuple, list)) else tree


def rule_for(table: dict[Any, Any], *ops: Op | str) -> Callable[[Any], Any]:
    """A decorator that enters a function in `table` under each op, or name of ops."""

    def register(rule: Any) -> Any:
        table.update(dict.fromkeys(ops, rule))
        return rule

    return register
