"""A sum of thin matmuls as one matmul: a @ b + c @ d is [a c] @ [b; d].

That is the gradient of a weight which a loop uses in each turn. Term by term, each matmul and each
addition makes a pass over the whole result, for few multiplications.
"""

import collections
import math
from typing import Any

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy.graph import Graph, Value
from torch_lazy.graph.builder import Builder
from torch_lazy.graph.sizes import sizes_at

MIN_TERMS = 4
MAX_TERMS = 64
MAX_ELEMENTS = 1 << 20
"""A sum is joined in parts, whose factors must exist at once: this many elements, or its own."""

_Factors = tuple[Value, Value]


def with_summed_matmuls_joined(graph: Graph) -> Graph:
    uses = collections.Counter([*graph.outputs, *(x for n in graph.nodes for x in n.operands)])
    sums: dict[Any, tuple[Value | None, list[_Factors]]] = {}
    """The values that are thin matmuls, added to one other value or to none."""
    b = Builder.rewriting(graph)
    for node in graph.nodes:
        result: Any = node.results
        if node.op is aten.mm.default and _is_thin(node.args[0], node.args[1], graph):
            sums[result] = None, [(node.args[0], node.args[1])]
        elif node.op is aten.permute.default and node.args[0] in sums and uses[node.args[0]] == 1:
            rest, terms = sums[node.args[0]]
            flipped = [(b.transpose(y), b.transpose(x)) for x, y in terms]
            sums[result] = rest and b.transpose(rest), flipped
        elif node.op is aten.add.Tensor and not node.kwargs and _are_alike(result, *node.args):
            (first, earlier), (second, later) = (
                sums[x] if x in sums and uses[x] == 1 else (x, []) for x in node.args
            )
            if not _fit_together(earlier + later, result, graph):
                first, earlier = node.args[0], []
            if not (first and second) and (terms := earlier + later):
                sums[result] = first or second, terms
                # Each partial sum is defined so too, and then dropped as unused.
                if len(terms) >= MIN_TERMS:
                    b.define(result, _joined(b, *sums[result]))
                    continue
        b.keep(node)
    return b.rewritten(graph)


def _is_thin(a: Value, b: Value, graph: Graph) -> bool:
    """Whether its factors take less room than its result. 16-bit terms are each rounded."""
    rows, inner, columns = sizes_at((*a.shape, b.shape[1]), graph.symbols)
    is_wide = a.dtype in (torch.float32, torch.float64)
    return is_wide and 0 < inner * (rows + columns) <= rows * columns


def _fit_together(terms: list[_Factors], result: Value, graph: Graph) -> bool:
    factors = sum(math.prod(factor.shape) for term in terms for factor in term)
    elements, own = sizes_at((factors, math.prod(result.shape)), graph.symbols)
    return len(terms) <= MAX_TERMS and bool(elements <= max(MAX_ELEMENTS, own))


def _are_alike(*values: Any) -> bool:
    are_tensors = all(isinstance(each, Value) for each in values)
    return are_tensors and len({(each.dtype, each.shape) for each in values}) == 1


def _joined(b: Builder, rest: Value | None, terms: list[_Factors]) -> Value:
    # In a gradient the left factor is a transpose, so this joins whole rows on both sides.
    left = _stacked(b, [b.transpose(x) for x, _ in terms])
    right = _stacked(b, [y for _, y in terms])
    matmul = b.call(aten.mm.default, b.transpose(left), right)
    return matmul if rest is None else b.call(aten.add.Tensor, rest, matmul)


def _stacked(b: Builder, matrices: list[Value]) -> Value:
    shape = sum(each.shape[0] for each in matrices), matrices[0].shape[1]
    return b.add(aten.cat.default, (matrices,), {}, Value(-1, matrices[0].dtype, shape))
