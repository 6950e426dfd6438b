"""The checker: what a backend may assume of every graph."""

from collections.abc import Sequence
from typing import Any

from torch_lazy._torch.dispatch import schema_of
from torch_lazy.graph.node import Node, Results, Value, values_in
from torch_lazy.graph.sizes import sizes_at
from torch_lazy.graph.structure import Structure
from torch_lazy.graph.text import node_text, type_text
from torch_lazy.graph.types import fake_results


def check(graph: Structure) -> None:
    # Each defined value, and the value whose memory it would share if run by PyTorch.
    roots = {value: value for value in graph.inputs}
    if not len(roots) == len(graph.inputs) == len(graph.input_strides):
        raise ValueError("the inputs are not distinct values with one set of strides each")
    used = {*graph.outputs, *(value for node in graph.nodes for value in node.operands)}
    for node in graph.nodes:
        _check_node(node, roots, used, graph.symbols)
        for value in values_in(node.results):
            roots[value] = roots[node.args[0]] if node.op.is_view else value
    _check_outputs(graph, roots)


def _check_node(
    node: Node, defined: dict[Value, Value], used: set[Value], sizes: Sequence[int]
) -> None:
    where = node_text(node)
    if schema_of(node.op).is_mutable:
        raise ValueError(f"{where}: the op writes to an argument")
    for value in node.operands:
        if value not in defined:
            raise ValueError(f"{where}: %{value.id} is used before it is defined")
    for value in values_in(node.results):
        if value in defined:
            raise ValueError(f"{where}: %{value.id} is defined twice")
    try:
        actual = fake_results(node.op, node.args, node.kwargs, sizes)
    except Exception as error:
        raise ValueError(f"{where}: the op rejects these arguments: {error}") from error
    _check_types(where, node.results, actual, used, sizes)


def _check_types(
    where: str, declared: Results, actual: Any, used: set[Value], sizes: Sequence[int]
) -> None:
    # Kernels and meta kernels differ over scratch results, such as batch norm's in eval mode.
    if isinstance(declared, tuple):
        for each, other in zip(declared, actual, strict=True):
            _check_types(where, each, other, used, sizes)
    elif declared in used and (
        declared.dtype is not actual.dtype or sizes_at(declared.shape, sizes) != actual.shape
    ):
        raise ValueError(f"{where}: the op gives {type_text(actual)}")


def _check_outputs(graph: Structure, roots: dict[Value, Value]) -> None:
    taken = set(graph.inputs)
    for value in graph.outputs:
        if value not in roots:
            raise ValueError(f"output %{value.id} is not defined")
        if roots[value] in taken and graph.donations:
            raise ValueError(f"output %{value.id} aliases an input or another output")
        taken.add(roots[value])
    if len(set(graph.donations.values())) != len(graph.donations):
        raise ValueError("an input is donated twice")
    for output, donor in graph.donations.items():
        wanted, given = type_text(graph.outputs[output]), type_text(graph.inputs[donor])
        if wanted != given:
            raise ValueError(f"output {output} is {wanted}, but its donor is {given}")
