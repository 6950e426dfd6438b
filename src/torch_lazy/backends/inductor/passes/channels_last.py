"""Channels-last convolutions, said in the graph.

Inductor convolves channels-last, on a GPU too as a rule, but lays other values out as they were
traced. So it would store an activation as traced, for the convolution, and for its gradient.
"""

import dataclasses

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy.backends.inductor.kernels.ops import WINOGRAD
from torch_lazy.graph import Graph, Value
from torch_lazy.graph.builder import Builder

_IMAGES = {aten.convolution.default: 2, aten.convolution_backward.default: 3, WINOGRAD: 1}
"""How many of each op's first arguments are images or filters."""

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def with_channels_last(graph: Graph) -> Graph:
    """Inductor drops each of these copies whose operand turns out to be channels-last already."""
    b = Builder.rewriting(graph)
    copies: dict[Value, Value] = {}
    for node in graph.nodes:
        images = node.args[: _IMAGES.get(node.op, 0)]
        if images and all(len(each.shape) == 4 and each.dtype in _DTYPES for each in images):
            for each in images:
                if each not in copies:
                    options = {"memory_format": torch.channels_last}
                    copies[each] = b.add(aten.clone.default, (each,), options, each)
            args = (*(copies[each] for each in images), *node.args[len(images) :])
            node = dataclasses.replace(node, args=args)
        b.keep(node)
    return b.rewritten(graph)
