"""Attention, and float32 matmuls and 3x3 convolutions, by our own kernels."""

import math
from typing import Any

import torch

from torch_lazy._torch.attention import CPU_FLASH_ATTENTION
from torch_lazy._torch.dispatch import aten
from torch_lazy.backends import settings
from torch_lazy.backends.inductor.kernels import library, ops
from torch_lazy.graph import Graph, Node, Value
from torch_lazy.graph.builder import Builder
from torch_lazy.graph.sizes import Size, sizes_at

MIN_CHANNELS, MIN_PIXELS = 32, 384
"""With fewer, Winograd's transforms or the larger filter would cost what it saves."""
CHANNELS_UNIT = 16
FEW_ROWS = 4
"""For this many, our kernels pack nothing, and take as long as reading their operands does."""

_MATMULS = aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default


def are_own_kernels_on() -> bool:
    """Only PyTorch's kernels obey a request for less precision."""
    users = settings.of_this_compile()
    is_wanted = users.flags.is_full_precision and "own_kernels" not in users.skip_passes
    return is_wanted and library.suits_processor(users.threads)


def with_own_kernels(graph: Graph) -> Graph:
    if not are_own_kernels_on():
        return graph
    read = {*graph.outputs, *(x for node in graph.nodes for x in node.operands)}
    b = Builder.rewriting(graph)
    for node in graph.nodes:
        is_plain = all(x.dtype is torch.float32 and 0 not in x.shape for x in node.operands)
        if is_plain and node.op in _MATMULS and not node.kwargs:
            bias, left, right = (None, *node.args)[-3:]
            node = Node(ops.GEMM, (left, right, bias, None, False, False), {}, node.results)
        elif (
            node.op is CPU_FLASH_ATTENTION and (scale := _own_scale(node, read, graph)) is not None
        ):
            _attend(b, node, scale)
            continue
        elif is_plain and node.op is aten.convolution.default and _suits_winograd(node, graph):
            node = Node(ops.WINOGRAD, (*node.args[:3], *node.args[4]), {}, node.results)
        b.keep(node)
    return b.rewritten(graph)


def _own_scale(node: Any, read: set[Value], graph: Graph) -> float | None:
    """None if PyTorch's kernel is the better, or a backward pass needs its second result."""
    query, has_dropout = node.args[0], any(node.args[3:4])
    if has_dropout or node.results[1] in read or any(0 in x.shape for x in node.operands):
        return None
    has_tiles = torch.cpu.get_capabilities().get("amx_bf16")
    is_narrow = query.dtype in (torch.bfloat16, torch.float16)
    is_long = sizes_at(query.shape, graph.symbols)[2] > FEW_ROWS
    if query.dtype is not torch.float32 and (not is_narrow or (has_tiles and is_long)):
        return None
    scale, width = node.kwargs.get("scale"), query.shape[-1]
    if scale is None and not isinstance(width, Size):
        scale = 1 / math.sqrt(width)
    return scale if scale is not None and math.isfinite(scale) else None


def _attend(b: Builder, node: Any, scale: float) -> None:
    """In float32. The kernel widens keys and values itself, since they may be a long cache."""
    (query, key, value), is_causal = node.args[:3], any(node.args[4:5])
    query, mask = (x and b.cast(x, torch.float32) for x in (query, node.kwargs.get("attn_mask")))
    result, args = node.results[0], (query, key, value, mask, scale, is_causal)
    wide = b.add(ops.ATTENTION, args, {}, Value(-1, torch.float32, result.shape))
    b.define(result, b.cast(wide, result.dtype))


def _suits_winograd(node: Any, graph: Graph) -> bool:
    _, weight, _, stride, padding, dilation, is_transposed, _, groups = node.args
    if weight.shape[2:] != (3, 3) or is_transposed or {*stride, *dilation, groups} != {1}:
        return False
    if len(padding) != 2 or Size in map(type, (*padding, *weight.shape)):
        return False
    batch, _, *sides = sizes_at(node.results.shape, graph.symbols)
    is_wide = all(x >= MIN_CHANNELS and x % CHANNELS_UNIT == 0 for x in weight.shape[:2])
    return is_wide and min(sides) >= 4 and batch * math.prod(sides) >= MIN_PIXELS
