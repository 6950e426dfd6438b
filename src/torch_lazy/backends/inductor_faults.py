"""Nodes for which Inductor's answer is not eager's: reworded, or left for PyTorch to run."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch_lazy._torch.dispatch import aten, schema_of
from torch_lazy.graph import Graph, Node

_Test = Callable[[Any], bool]

_TESTS: dict[str, _Test] = {}


def gets_wrong(node: Node) -> bool:
    test = _TESTS.get(schema_of(node.op).name)
    return test is not None and test(node)


def reworded(graph: Graph) -> Graph:
    """The graph with complex additions as subtractions, for which Inductor calls eager's kernel.

    It would add the operands' real views, which fails to compile for some strides.
    """

    def reword(node: Node) -> Node:
        if node.op is not aten.add.Tensor or sum(x.dtype.is_complex for x in node.operands) < 2:
            return node
        alpha = -node.kwargs.get("alpha", 1)
        return dataclasses.replace(node, op=aten.sub.Tensor, kwargs={"alpha": alpha})

    return dataclasses.replace(graph, nodes=tuple(map(reword, graph.nodes)))


def _fault_in(*names: str) -> Callable[[_Test], _Test]:
    def register(test: _Test) -> _Test:
        _TESTS.update({f"aten::{name}": test for name in names})
        return test

    return register


@_fault_in(
    "diagonal_backward", "diagonal_scatter", "select_backward", "select_scatter", "slice_backward",
    "slice_scatter",
)  # fmt: skip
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
