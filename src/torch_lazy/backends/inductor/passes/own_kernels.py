"""Float32 matmuls and attention by our own kernels, where they suit the processor."""

import math
from typing import Any

import torch

from torch_lazy._torch.attention import CPU_FLASH_ATTENTION
from torch_lazy._torch.dispatch import aten
from torch_lazy.backends import settings
from torch_lazy.backends.inductor.kernels import library, ops
from torch_lazy.graph import Graph, Node, Value
from torch_lazy.graph.builder import Builder
from torch_lazy.graph.sizes import Size

_MATMULS = aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default


def with_own_kernels(graph: Graph) -> Graph:
    """Only PyTorch's kernels obey a request for less precision."""
    users = settings.of_this_compile()
    if not users.flags.is_full_precision or not library.suits_processor(users.threads):
        return graph
    read = {*graph.outputs, *(x for node in graph.nodes for x in node.operands)}
    b = Builder.rewriting(graph)
    for node in graph.nodes:
        is_plain = all(x.dtype is torch.float32 and 0 not in x.shape for x in node.operands)
        if is_plain and node.op in _MATMULS and not node.kwargs:
            bias, left, right = (None, *node.args)[-3:]
            node = Node(ops.GEMM, (left, right, bias, None, False), {}, node.results)
        elif is_plain and node.op is CPU_FLASH_ATTENTION:
            node = _attention(node, read) or node
        b.keep(node)
    return b.rewritten(graph)


def _attention(node: Any, read: set[Value]) -> Node | None:
    """None if a backward pass needs its second result."""
    query, key, value, *options = node.args
    dropout, is_causal = (*options, False, False)[:2]
    result, for_backward = node.results
    scale, width = node.kwargs.get("scale"), query.shape[-1]
    if scale is None and not isinstance(width, Size):
        scale = 1 / math.sqrt(width)
    if dropout or for_backward in read or scale is None or not math.isfinite(scale):
        return None
    mask = node.kwargs.get("attn_mask")
    return Node(ops.ATTENTION, (query, key, value, mask, scale, is_causal), {}, result)
