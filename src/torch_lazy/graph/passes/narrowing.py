"""Computing only the rows or columns of a matmul that something reads.

A classifier reads one token of its last layer, and a recurrent cell's gradient drops its input's
half. Inductor sees through such a slice in a pointwise op, but not in a matmul or in attention.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_lazy._torch.attention import CPU_FLASH_ATTENTION
from torch_lazy._torch.dispatch import Op, aten, schema_of
from torch_lazy.graph import Graph, Node, Value
from torch_lazy.graph.builder import Builder
from torch_lazy.graph.node import values_in
from torch_lazy.graph.sizes import divides, sizes_at

MAX_SHARE = 0.5
"""A larger part is not worth the risk of a copy."""


class _Part(NamedTuple):
    """Along `dim`, seen as groups of `size` runs of `run` indices: `length` runs from `start`."""

    dim: int
    size: int
    run: int
    start: int
    length: int

    def shape_in(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return _with(shape, self.dim, shape[self.dim] // self.size * self.length)


_Needs = dict[str, _Part]
"""By argument, the part that a part of the result needs. Other arguments are needed whole."""


def with_matmuls_narrowed(graph: Graph) -> Graph:
    narrowed = _find_parts(graph)
    b = Builder.rewriting(graph)
    parts: dict[tuple[Value, _Part], Value] = {}
    for node in graph.nodes:
        if node.op is aten.slice.Tensor and (key := (node.args[0], _sliced(node, graph))) in parts:
            b.define(node.results, parts[key])
            continue
        b.keep(node)  # It is dropped at the end if only its part is read.
        if node not in narrowed:
            continue
        part, needs = narrowed[node]
        arguments = _arguments(node)
        keys = {name: (arguments[name], need) for name, need in needs.items()}
        if node.op in _MATMULS or any(key in parts for key in keys.values()):
            arguments |= {name: parts.get(key) or _cut_out(b, *key) for name, key in keys.items()}
            parts[next(values_in(node.results)), part] = _add_part(b, node, part, arguments)
    return b.rewritten(graph)


def _find_parts(graph: Graph) -> dict[Node, tuple[_Part, _Needs]]:
    """The nodes of whose first result every reader wants the same part, and no other result."""
    wanted: dict[Value, _Part | None] = dict.fromkeys(graph.outputs)
    narrowed = {}
    for node in reversed(graph.nodes):
        result, *others = values_in(node.results)
        part, needs = wanted.get(result), None
        if part is not None and not any(each in wanted for each in others):
            needs = _needs(node, part, result)
        if part is not None and needs:
            narrowed[node] = part, needs
        elif node.op is aten.slice.Tensor and (part := _sliced(node, graph)):
            needs = {"self": part}
        for name, argument in _arguments(node).items():
            need = needs.get(name) if needs else None
            for value in values_in(argument):
                wanted[value] = need if wanted.get(value, need) == need else None
    return narrowed


def _arguments(node: Node) -> dict[str, Any]:
    names = (each.name for each in schema_of(node.op).arguments)
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _sliced(node: Any, graph: Graph) -> _Part | None:
    if len(node.args) != 5:
        return None
    value, dim, start, _, step = node.args
    size, count = value.shape[dim], node.results.shape[dim]
    taken, whole = sizes_at((count, size), graph.symbols)
    is_small = step == 1 and 0 < taken <= MAX_SHARE * whole and 0 not in value.shape
    return _Part(dim, size, 1, start, count) if is_small else None


def _with(shape: tuple[int, ...], dim: int, *sizes: int) -> tuple[int, ...]:
    return *shape[:dim], *sizes, *shape[dim + 1 :]


def _cut_out(b: Builder, value: Value, part: _Part) -> Value:
    groups = value.shape[part.dim] // (part.size * part.run)
    grouped = b.reshape(value, _with(value.shape, part.dim, groups, part.size, part.run))
    runs = b.slice(grouped, part.dim + 1, part.start, part.length)
    return b.reshape(runs, part.shape_in(value.shape))


def _add_part(b: Builder, node: Node, part: _Part, arguments: dict[str, Any]) -> Value:
    shape = part.shape_in(next(values_in(node.results)).shape)
    if node.op is aten.reshape.default:
        return b.reshape(arguments["self"], shape)
    if node.op is aten.expand.default:
        return b.expand(arguments["self"], shape)
    args = list(arguments.values())[: len(node.args)]
    kwargs = {name: arguments[name] for name in node.kwargs}
    return next(values_in(b.add(node.op, args, kwargs, b.result_types(node.op, args, kwargs))))


def _needs(node: Node, part: _Part, result: Value) -> _Needs | None:
    """None if the op mixes the elements along the part's dimension, or is not known not to."""
    arguments = _arguments(node)
    if node.op in _RULES:
        return _RULES[node.op](arguments, part, result)
    if torch.Tag.pointwise in node.op.tags or node.op in _ELEMENTWISE:
        return _broadcast(arguments, part, result)
    return None


def _broadcast(arguments: dict[str, Any], part: _Part, result: Value) -> _Needs:
    needs = {}
    for name, value in arguments.items():
        if isinstance(value, Value):
            dim = part.dim - len(result.shape) + len(value.shape)
            if dim >= 0 and value.shape[dim] == result.shape[part.dim]:
                needs[name] = part._replace(dim=dim)
    return needs


def _reshape(arguments: dict[str, Any], part: _Part, result: Value) -> _Needs | None:
    run = part.run * math.prod(result.shape[part.dim + 1 :])
    shape, stride = arguments["self"].shape, 1
    for dim in reversed(range(len(shape))):
        if divides(stride, run) and divides(part.size * run, shape[dim] * stride):
            return {"self": part._replace(dim=dim, run=run // stride)}
        stride *= shape[dim]
    return None


def _permute(arguments: dict[str, Any], part: _Part, result: Value) -> _Needs:
    return {"self": part._replace(dim=arguments["dims"][part.dim])}


def _matmul(left: str, right: str) -> Callable[..., _Needs]:
    def rule(arguments: dict[str, Any], part: _Part, result: Value) -> _Needs:
        factors = {1: [right], 2: [left]}.get(len(result.shape) - part.dim, [left, right])
        addend = {name: x for name, x in arguments.items() if name not in (left, right)}
        return dict.fromkeys(factors, part) | _broadcast(addend, part, result)

    return rule


def _layer_norm(arguments: dict[str, Any], part: _Part, result: Value) -> _Needs | None:
    is_batch = part.dim < len(result.shape) - len(arguments["normalized_shape"])
    return {"input": part} if is_batch else None


def _along_other_dims(arguments: dict[str, Any], part: _Part, result: Value) -> _Needs | None:
    dims, rank = arguments.get("dim"), len(arguments["self"].shape)
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    keeps_it = rank == len(result.shape) and all(dim % rank != part.dim for dim in dims)
    return {"self": part} if keeps_it else None


def _attention(arguments: dict[str, Any], part: _Part, result: Value) -> _Needs | None:
    if part.dim != 2 or arguments.get("is_causal"):
        return None
    masks = {name: x for name, x in arguments.items() if name.startswith("attn_")}
    return {"query": part} | _broadcast(masks, part, result)


_ELEMENTWISE = (aten._to_copy.default, aten.clone.default, aten.expand.default)
_MATMULS: dict[Op, Callable[..., _Needs | None]] = {
    aten.addmm.default: _matmul("mat1", "mat2"),
    aten.bmm.default: _matmul("self", "mat2"),
    aten.mm.default: _matmul("self", "mat2"),
    CPU_FLASH_ATTENTION: _attention,
}
_RULES = _MATMULS | {
    aten._log_softmax.default: _along_other_dims,
    aten._softmax.default: _along_other_dims,
    aten.mean.dim: _along_other_dims,
    aten.native_layer_norm.default: _layer_norm,
    aten.permute.default: _permute,
    aten.reshape.default: _reshape,
    aten.sum.dim_IntList: _along_other_dims,
}
