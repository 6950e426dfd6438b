"""Matmuls and convolutions that prepare their weight once, while it stays unchanged.

Otherwise each run packs a weight for `gemm` or casts it for autocast, and lays a filter out twice:
channels-last for Inductor, and then in blocks for oneDNN.
"""

import math
from typing import Any, NamedTuple

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy._torch.inductor.runtime import (
    has_onednn,
    onednn_convolution,
    onednn_filter,
    onednn_has_bfloat16,
    onednn_linear,
    onednn_matrix,
)
from torch_lazy._torch.library import define
from torch_lazy.backends.inductor.kernels.ops import GEMM, LINEAR, cast_once
from torch_lazy.backends.inductor.passes.own_kernels import FEW_ROWS, are_own_kernels_on
from torch_lazy.graph import Graph, Node, Value
from torch_lazy.graph.builder import Builder
from torch_lazy.graph.sizes import sizes_at
from torch_lazy.memory import weight_cache

MIN_ELEMENTS = 1 << 14

_NARROW = (torch.bfloat16, torch.float16)
_CHANNELS_LAST = torch.channels_last
_WEIGHT_AT = {aten.convolution.default: 1, aten.mm.default: 1, aten.addmm.default: 2}


def _can_pack(dtype: torch.dtype) -> bool:
    """A packed weight rounds differently from the first call, which determinism forbids."""
    if torch.are_deterministic_algorithms_enabled() or not has_onednn():
        return False
    return dtype is torch.float32 or (dtype is torch.bfloat16 and onednn_has_bfloat16())


def _multiply(x: Any, weight: Any, bias: Any, transposed: bool) -> torch.Tensor:
    def packed() -> torch.Tensor:
        return onednn_matrix((weight if transposed else weight.t()).to(x.dtype))

    is_linear = bias is None or bias.shape == (weight.shape[not transposed],)
    if x.dtype is torch.bfloat16 and is_linear and _can_pack(x.dtype):
        if (ready := weight_cache.packed(weight, ("linear", transposed), packed)) is not None:
            return onednn_linear(x, ready, bias)
        cast = weight.to(x.dtype)
    else:
        cast = cast_once(weight, x.dtype)
    cast = cast.t() if transposed else cast
    return (torch.mm(x, cast) if bias is None else torch.addmm(bias, x, cast)).contiguous()


def _convolve(x: Any, weight: Any, bias: Any, *options: Any) -> torch.Tensor:
    def laid_out() -> torch.Tensor:
        return weight.to(x.dtype).contiguous(memory_format=_CHANNELS_LAST)

    def packed() -> torch.Tensor:
        return onednn_filter(laid_out(), x.shape, *options)

    packs = _can_pack(x.dtype)
    ready = weight_cache.packed(
        weight, (x.dtype, packs, repr(options)), packed if packs else laid_out
    )
    if packs and ready is not None:
        result = onednn_convolution(x, ready, bias, *options)
    else:
        *steps, groups = options
        ready = laid_out() if ready is None else ready
        result = aten.convolution.default(x, ready, bias, *steps, False, (0, 0), groups)
    return result.contiguous(memory_format=_CHANNELS_LAST)


# Inductor's fake tensors take the same code, which keeps nothing for them.
_MULTIPLY = define(
    "multiply(Tensor x, Tensor weight, Tensor? bias, bool transposed) -> Tensor",
    _multiply,
    _multiply,
)
_CONVOLVE = define(
    "convolve(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,"
    " int groups) -> Tensor",
    _convolve,
    _convolve,
)


class _Weight(NamedTuple):
    """A value that is an input, but for a cast and a transpose."""

    source: Value
    is_transposed: bool


def with_weights_prepared(graph: Graph) -> Graph:
    """A weight is left alone if another op needs its cast or its channels-last copy anyway."""
    written = {graph.inputs[donor] for donor in graph.donations.values()}
    weights = {x: _Weight(x, False) for x in graph.inputs if x not in written}
    users: dict[Node, _Weight] = {}
    others = set(graph.outputs)
    """Values that will be computed in every run all the same."""
    for node in graph.nodes:
        if step := _step(node, weights):
            weights[node.results] = step  # type: ignore[index]
            continue
        operands = list(node.operands)
        if weight := _weight_of(node, weights, graph.symbols):
            users[node] = weight
            del operands[_WEIGHT_AT[node.op]]
        others.update(x for x in operands if x not in weights or _counts(node, x, weights[x]))
    spoilt = {weights[x].source for x in others if x in weights}
    strides = dict(zip(graph.inputs, graph.input_strides, strict=True))
    b = Builder.rewriting(graph)
    for node in graph.nodes:
        if node.op is GEMM and node.args[1] in weights:
            node = _with_weight(node, weights[node.args[1]], graph.symbols)
        weight = weights.get(node.args[-1]) if _is_thin_and_narrow(node) else None
        is_cast_anyway = weight and weight.source in spoilt and node in users
        if weight and not is_cast_anyway and _has_dense_rows(weight, strides):
            _as_dot_products(b, node, weight)
            continue
        weight = users.get(node)
        b.keep(node if weight is None or weight.source in spoilt else _prepared(b, node, weight))
    return b.rewritten(graph)


def _is_thin_and_narrow(node: Node) -> bool:
    """A 16-bit matmul as in decoding, which should take only as long as reading its weight."""
    if node.op not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    x, weight = node.args[-2:]
    if x.dtype not in _NARROW or any(type(each) is not int for each in (*x.shape, *weight.shape)):
        return False
    is_thin = 0 < x.shape[0] <= FEW_ROWS and math.prod(weight.shape) >= MIN_ELEMENTS
    return is_thin and are_own_kernels_on()


def _has_dense_rows(weight: _Weight, strides: dict[Value, Any]) -> bool:
    source = weight.source
    return weight.is_transposed and tuple(strides[source]) == (source.shape[1], 1)


def _as_dot_products(b: Builder, node: Any, weight: _Weight) -> None:
    bias, x, _ = (None, *node.args)[-3:]
    x, bias = (each and b.cast(each, torch.float32) for each in (x, bias))
    args = x, weight.source, bias, node.results.dtype is torch.bfloat16
    wide = b.add(LINEAR, args, {}, Value(-1, torch.float32, node.results.shape))
    b.define(node.results, b.cast(wide, node.results.dtype))


def _with_weight(gemm: Node, weight: _Weight, symbols: Any) -> Node:
    left, right = (sizes_at(each.shape, symbols) for each in gemm.args[:2])
    if len(right) != 2 or math.prod(right) < MIN_ELEMENTS:
        return gemm
    return Node(GEMM, (*gemm.args[:3], *weight, left[0] <= FEW_ROWS), {}, gemm.results)


def _counts(node: Node, operand: Value, weight: _Weight) -> bool:
    """Whether this other use needs the cast, or the channels-last copy."""
    return operand.dtype is not weight.source.dtype or node.op is aten.convolution_backward.default


def _step(node: Node, weights: dict[Value, _Weight]) -> _Weight | None:
    if node.op not in (aten._to_copy.default, aten.permute.default):
        return None
    result: Any = node.results
    weight = weights.get(node.args[0])
    if node.op is aten._to_copy.default:
        return weight if node.args[0].dtype is torch.float32 and result.dtype in _NARROW else None
    if weight is None or tuple(node.args[1]) != (1, 0):
        return None
    return _Weight(weight.source, not weight.is_transposed)


def _weight_of(node: Node, weights: dict[Value, _Weight], symbols: Any) -> _Weight | None:
    """The node's weight, if preparing that is a fair part of its work."""
    if node.op not in _WEIGHT_AT or node.kwargs:
        return None
    x, operand = node.args[_WEIGHT_AT[node.op] - 1 :][:2]
    values: tuple[Any, ...] = x, operand, node.results
    sizes = [math.prod(sizes_at(each.shape, symbols)) for each in values]
    if operand not in weights or sizes[1] < MIN_ELEMENTS or 0 in sizes:
        return None
    if node.op is not aten.convolution.default:
        is_worth_it = operand.dtype is not weights[operand].source.dtype
    else:
        is_plain = len(x.shape) == 4 and not node.args[6] and x.dtype in (torch.float32, *_NARROW)
        is_spelled_out = all(len(each) == 2 for each in node.args[3:6])
        is_worth_it = is_plain and is_spelled_out and 2 * sizes[1] >= max(sizes[0], sizes[2])
    return weights[operand] if is_worth_it else None


def _prepared(b: Builder, node: Node, weight: _Weight) -> Node:
    if node.op is aten.convolution.default:
        x, _, *rest = node.args
        x = b.add(aten.clone.default, (x,), {"memory_format": _CHANNELS_LAST}, x)
        return Node(_CONVOLVE, (x, weight.source, *rest[:4], rest[6]), {}, node.results)
    bias, x, _ = (None, *node.args)[-3:]
    args = x, weight.source, bias, weight.is_transposed
    return Node(_MULTIPLY, args, {}, node.results)
