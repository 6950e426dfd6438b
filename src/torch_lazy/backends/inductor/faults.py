"""Nodes for which Inductor's answer is not eager's: reworded, or left for PyTorch to run."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_lazy._torch.dispatch import aten, schema_of
from torch_lazy.graph import Graph, Node, Value
from torch_lazy.graph.fx import reads_back
from torch_lazy.graph.node import map_values, new_ids

_Test = Callable[[Any], bool]

_TESTS: dict[str, _Test] = {}
_SLICE_WRITES = (
    aten.select_backward.default,
    aten.select_scatter.default,
    aten.slice_backward.default,
    aten.slice_scatter.default,
)


def gets_wrong(node: Node) -> bool:
    # It writes a constant's repr into its Python, and `infj` is no literal.
    if any(
        isinstance(x, complex) and not reads_back(x) for x in (*node.args, *node.kwargs.values())
    ):
        return True
    test = _TESTS.get(schema_of(node.op).name)
    return test is not None and test(node)


def reworded(graph: Graph) -> Graph:
    """The same function, without the complex ops that Inductor mishandles."""
    ids = new_ids(graph.inputs, graph.nodes)
    nodes: list[Node] = []
    for node in graph.nodes:
        complex_operands = sum(value.dtype.is_complex for value in node.operands)
        if node.op is aten.add.Tensor and complex_operands == 2:
            # It would add real views, which fails for some strides. It leaves `sub` to eager.
            alpha = -node.kwargs.get("alpha", 1)
            nodes.append(Node(aten.sub.Tensor, node.args, {"alpha": alpha}, node.results))
        elif node.op in _SLICE_WRITES and complex_operands:
            nodes += _on_real_views(node, ids)
        else:
            nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _on_real_views(node: Any, ids: Iterator[int]) -> list[Node]:
    """Inductor may schedule a write through a complex view after the result has been read."""

    def pairs_like(value: Value) -> Value:
        return Value(next(ids), value.dtype.to_real(), (*value.shape, 2))

    real = {value: pairs_like(value) for value in node.operands}
    first, second, dim, *rest = map_values(real.__getitem__, node.args)
    if not isinstance(second, Value):  # A gradient takes the result's sizes.
        second = (*second, 2)
    written, packed = pairs_like(node.results), pairs_like(node.results)
    return [
        *(Node(aten.view_as_real.default, (z,), {}, pairs) for z, pairs in real.items()),
        Node(node.op, (first, second, dim % len(node.results.shape), *rest), {}, written),
        Node(aten.clone.default, (written,), {"memory_format": torch.contiguous_format}, packed),
        Node(aten.view_as_complex.default, (packed,), {}, node.results),
    ]


def _fault_in(*names: str) -> Callable[[_Test], _Test]:
    def register(test: _Test) -> _Test:
        _TESTS.update({f"aten::{name}": test for name in names})
        return test

    return register


@_fault_in("diagonal_backward", "diagonal_scatter")
def _complex_scatter(node: Any) -> bool:
    """It writes through a complex view, and may schedule that after the result has been read."""
    return node.results.dtype.is_complex


@_fault_in("linspace", "logspace")
def _integer_steps(node: Any) -> bool:
    """It rounds the steps differently, which truncation turns into an error of one."""
    return not (node.results.dtype.is_floating_point or node.results.dtype.is_complex)


@_fault_in("std_mean", "var_mean")
def _mean_of_nothing(node: Any) -> bool:
    """It gives 0 instead of NaN."""
    return 0 in node.args[0].shape


@_fault_in("take")
def _single_index(node: Any) -> bool:
    """Its decomposition reads a 0-d index while compiling, and fails."""
    return not node.args[1].shape


@_fault_in("upsample_nearest2d_backward")
def _inexact_scale(node: Any) -> bool:
    """It ignores the scale factors, and uses the ratio of the sizes."""
    _, output_size, input_size, *scales = node.args
    sizes = zip(output_size, input_size[2:], scales, strict=False)
    return any(scale is not None and size * scale != scaled for scaled, size, scale in sizes)
