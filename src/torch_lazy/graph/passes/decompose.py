"""Replacing nodes by the decompositions that a backend asks for."""

import contextlib
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torch_lazy._torch.dispatch import Op, aten, schema_of
from torch_lazy.graph import Graph, Node, Value
from torch_lazy.graph.node import map_values, needed_nodes, new_ids, values_in
from torch_lazy.graph.passes import core_aten

# A decomposition is traced for contiguous operands. These hold for any others as a reshape.
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
_ALIASES = (aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default)


class _Unusable(Exception):
    pass


def decompose(
    graph: Graph,
    table: Mapping[Op, Any],
    supports: Callable[[Node], bool],
    keep: frozenset[Value] = frozenset(),
    errors: dict[Op, str] | None = None,
) -> Graph:
    """The nodes that make a value in `keep` stay. `errors` gets those of the table's functions."""
    table = _reporting(table, {} if errors is None else errors)
    tables = [table, {**table, **core_aten.DECOMPOSITIONS}] if table else []
    ids = new_ids(graph.inputs, graph.nodes)
    used = {*graph.outputs, *(value for node in graph.nodes for value in node.operands)}
    traces: dict[str, torch.fx.Graph | None] = {}
    renamed: dict[Value, Value] = {}
    nodes: list[Node] = []

    def rename(tree: Any) -> Any:
        return map_values(lambda value: renamed.get(value, value), tree)

    for node in graph.nodes:
        kwargs = types.MappingProxyType({name: rename(x) for name, x in node.kwargs.items()})
        node = Node(node.op, rename(node.args), kwargs, node.results)
        is_kept = not keep.isdisjoint(values_in(node.results))
        replacement = [node] if is_kept else _as_view(node, supports, ids)
        for attempt, each in enumerate(() if is_kept else tables):
            if node.op not in each or (attempt and supports(node)):
                continue
            key = str(map_values(_type_of, (attempt, node.op, node.args, [*node.kwargs.items()])))
            if key not in traces:
                traces[key] = _trace(node, each)
            with contextlib.suppress(_Unusable):
                parts, results = _instantiate(traces[key], node, ids, used)
                parts = [x for part in parts for x in _as_view(part, supports, ids)]
                if all(map(supports, parts)):
                    replacement = parts
                    renamed |= results
                    break
        nodes += replacement
    outputs = rename(graph.outputs)
    return dataclasses.replace(graph, nodes=tuple(needed_nodes(nodes, outputs)), outputs=outputs)


def _as_view(node: Node, supports: Callable[[Node], bool], ids: Iterator[int]) -> list[Node]:
    """A reshape, for a backend that has only Core ATen's `view`, which needs suitable strides."""
    if node.op is not aten.reshape.default or supports(node):
        return [node]
    value, shape = node.args
    dense = Value(next(ids), value.dtype, value.shape)
    options = types.MappingProxyType({"memory_format": torch.contiguous_format})
    parts = [
        Node(aten.clone.default, (value,), options, dense),
        Node(aten.view.default, (dense, shape), node.kwargs, node.results),
    ]
    return parts if all(map(supports, parts)) else [node]


def _reporting(table: Mapping[Op, Any], errors: dict[Op, str]) -> Mapping[Op, Any]:
    """PyTorch's own functions raise for the cases that they do not cover, and are left alone."""

    def call(op: Op, *args: Any, **kwargs: Any) -> Any:
        try:
            return table[op](*args, **kwargs)
        except Exception as error:
            if not isinstance(error, NotImplementedError):
                errors.setdefault(op, f"{type(error).__name__}: {error}")
            raise

    def is_stock(function: Any) -> bool:
        function = function.func if isinstance(function, functools.partial) else function
        return str(getattr(function, "__module__", "")).partition(".")[0] == "torch"

    return {op: x if is_stock(x) else functools.partial(call, op) for op, x in table.items()}


def _type_of(value: Any) -> Any:
    return value.dtype, tuple(value.shape)


def _trace(node: Node, table: Mapping[Op, Any]) -> torch.fx.Graph | None:
    def call(*operands: torch.Tensor) -> Any:
        rest = iter(operands)

        def fill(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return [fill(item) for item in argument]
            return next(rest) if isinstance(argument, Value) else argument

        args = fill(node.args)  # Before the keywords, as in `operands`.
        return node.op(*args, **{k: fill(v) for k, v in node.kwargs.items()})

    # The tracer makes fake tensors of these, so their memory is never touched.
    operands = [torch.empty(value.shape, dtype=value.dtype) for value in node.operands]
    try:
        module = make_fx(call, table, tracing_mode="fake")(*operands)
        if any(
            isinstance(x.target, Op) and schema_of(x.target).is_mutable for x in module.graph.nodes
        ):
            pure = torch.func.functionalize(module)
            module = make_fx(pure, table, tracing_mode="fake")(*operands)
    except Exception:
        return None  # A decomposition may cover only some of its op's cases.
    return module.graph


def _instantiate(
    traced: torch.fx.Graph | None, node: Node, ids: Iterator[int], used: set[Value]
) -> tuple[list[Node], dict[Value, Value]]:
    """The traced ops as nodes on this node's operands, and what stands for each used result."""
    if traced is None:
        raise _Unusable
    nodes: list[Node] = []
    owned: dict[Value, Value] = {}  # New values, and the one whose memory each would share.

    def fresh(example: Any) -> Any:
        if isinstance(example, (tuple, list)):
            return tuple(map(fresh, example))
        if example is not None and not isinstance(example, torch.Tensor | Value):
            raise _Unusable
        return None if example is None else Value(next(ids), *_type_of(example))

    def add(op: Op, args: Any, kwargs: Mapping[str, Any], example: Any) -> Any:
        if not isinstance(op, Op) or schema_of(op).is_mutable or "as_strided" in op.name():
            raise _Unusable
        results = fresh(example)
        nodes.append(Node(op, args, types.MappingProxyType(dict(kwargs)), results))
        for value in values_in(results):
            if not op.is_view or args[0] in owned:
                owned[value] = owned[args[0]] if op.is_view else value
        return results

    def look_up(tree: Any) -> Any:
        if isinstance(tree, (tuple, list)):
            return tuple(map(look_up, tree))
        return values[tree] if isinstance(tree, torch.fx.Node) else tree

    values: dict[torch.fx.Node, Any] = {}
    operands = node.operands
    for each in traced.nodes:
        args, example = look_up(each.args), each.meta.get("val")
        if each.op == "placeholder":
            values[each] = next(operands)
        elif each.op == "get_attr":
            constant = getattr(traced.owning_module, each.target)
            if constant.numel() != 1:
                raise _Unusable
            options = {"dtype": constant.dtype, "device": constant.device}
            values[each] = add(
                aten.full.default, (tuple(constant.shape), constant.item()), options, constant
            )
        elif each.op == "output" or each.target in _ALIASES:
            values[each] = args[0]
        elif each.target is operator.getitem:
            values[each] = args[0][args[1]]
        elif each.target in _RESHAPES:
            values[each] = add(aten.reshape.default, (args[0], tuple(example.shape)), {}, example)
        else:
            kwargs = {name: look_up(x) for name, x in each.kwargs.items()}
            values[each] = add(each.target, args, kwargs, example)

    results: dict[Value, Value] = {}
    taken: set[Value | None] = {None}
    for old, new in zip(_leaves(node.results), _leaves(values[each]), strict=True):
        if old in used:
            if new is None or _type_of(new) != _type_of(old):
                raise _Unusable
            # A result that was new memory must stay so: it may be an output.
            if owned.get(new) in taken and not node.op.is_view:
                new = add(aten.clone.default, (new,), {}, new)
            taken.add(owned.get(new))
            results[old] = new
    return needed_nodes(nodes, results.values()), results


def _leaves(tree: Any) -> list[Any]:
    return [x for item in tree for x in _leaves(item)] if isinstance(tree, tuple) else [tree]
