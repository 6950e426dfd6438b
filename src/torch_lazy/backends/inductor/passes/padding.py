"""Padding a GPU's 16-bit matmuls, whose fast kernels need rows that are multiples of 16 bytes.

A vocabulary of 50,257 words has no such rows. Inductor would decide by timing both forms.
"""

from typing import Any

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy.graph import Graph, Node, Value
from torch_lazy.graph.builder import Builder
from torch_lazy.graph.sizes import sizes_at

MULTIPLE = 8
MIN_SIZE = 256
"""Of each of the three dimensions. For a thinner product, the copies would cost too much."""


def with_matmuls_padded(graph: Graph) -> Graph:
    b = Builder.rewriting(graph)

    def transpose_in(x: Value) -> Value | None:
        source = b.producers.get(x)
        is_transposed = source is not None and source.op is aten.permute.default
        return source.args[0] if source and is_transposed else None

    copies: dict[Any, Value] = {}

    def padded(x: Value, *extra: int) -> Value:
        """All views of one value that need the same padding share a copy."""
        if not any(extra):
            return x
        if (stored := transpose_in(x)) is not None:
            return b.transpose(padded(stored, *extra[::-1]))
        source = b.producers.get(x)
        key = source.args[0] if source and source.op is aten.reshape.default else x, x.shape, extra
        if key not in copies:
            widths = [each for n in reversed(extra) for each in (0, n)]
            copies[key] = b.call(aten.constant_pad_nd.default, x, widths)
        return copies[key]

    for node in graph.nodes:
        if not _is_large_and_16_bit(node, graph):
            b.keep(node)
            continue
        *bias, left, right = node.args
        (rows, inner), columns = left.shape, right.shape[1]
        is_left_flipped, is_right_flipped = (transpose_in(x) is not None for x in (left, right))
        # A dimension matters where it is the length of the rows in memory.
        m, n = _lack(rows) * is_left_flipped, _lack(columns)
        k = _lack(inner) * (is_right_flipped or not is_left_flipped)
        if not (m or n or k) or any(x.shape != (columns,) for x in bias):
            b.keep(node)
            continue
        operands = *(padded(x, n) for x in bias), padded(left, m, k), padded(right, k, n)
        product = b.call(node.op, *operands, **node.kwargs)
        b.define(node.results, b.slice(b.slice(product, 0, 0, rows), 1, 0, columns))
    return b.rewritten(graph)


def _lack(size: Any) -> int:
    return -size % MULTIPLE if isinstance(size, int) else 0


def _is_large_and_16_bit(node: Node, graph: Graph) -> bool:
    if graph.device.type != "cuda" or node.op not in (aten.mm.default, aten.addmm.default):
        return False
    left, right = node.args[-2:]
    sizes = sizes_at((*left.shape, right.shape[1]), graph.symbols)
    return left.dtype in (torch.bfloat16, torch.float16) and min(sizes) >= MIN_SIZE
