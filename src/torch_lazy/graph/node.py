"""Values and the nodes that compute them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from torch_lazy._torch.dispatch import Op


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A tensor's logical contents. It has no strides and aliases nothing."""

    id: int
    dtype: torch.dtype
    shape: tuple[int, ...]


Results: TypeAlias = "Value | tuple[Results, ...] | None"


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One call of a functional ATen op.

    Arguments are values, constants, or tuples of either. `results` has the structure that the op
    returns: a value, or a tuple of results, with None where the op computes nothing.
    """

    op: Op
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Results

    @property
    def operands(self) -> Iterator[Value]:
        """The values that this node reads."""
        return values_in((*self.args, *self.kwargs.values()))


def values_in(tree: Any) -> Iterator[Value]:
    """The values in nested tuples, in order."""
    if isinstance(tree, Value):
        yield tree
    elif isinstance(tree, (tuple, list)):
        for item in tree:
            yield from values_in(item)


def map_values(function: Callable[[Value], Any], tree: Any) -> Any:
    """Nested tuples with `function` applied to each value in them."""
    if isinstance(tree, Value):
        return function(tree)
    if isinstance(tree, (tuple, list)):
        return tuple(map_values(function, item) for item in tree)
    return tree


def new_ids(inputs: Sequence[Value], nodes: Sequence[Node]) -> Iterator[int]:
    """Ids that no value of a graph has."""
    defined = [*inputs, *values_in([node.results for node in nodes])]
    return itertools.count(max((value.id for value in defined), default=0) + 1)


def producers_in(nodes: Iterable[Node]) -> dict[Value, Node]:
    return {value: node for node in nodes for value in values_in(node.results)}


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that `outputs` depend on, in their order."""
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(values_in(node.results)):
            kept.append(node)
            needed.update(node.operands)
    return kept[::-1]
