"""Keeping images with their channels last from one convolution to the next.

The rules for convolutions, batch norm and pooling transpose their operands and results, and XLA
cancels two transposes that meet. A pointwise op between them would keep them apart, so this pass
has it compute in the same layout.
"""

import re
from collections.abc import Iterator, Sequence

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy.graph import Node, Value
from torch_lazy.graph.node import map_values, values_in

_CHANNELS_LAST = re.compile(r"aten::(convolution|_?native_batch_norm|(max|avg)_pool)")


def keep_channels_last(nodes: Sequence[Node]) -> Iterator[Node]:
    images: set[Value] = set()
    for node in nodes:
        result = node.results
        is_pointwise = torch.Tag.pointwise in node.op.tags or node.op is aten._to_copy.default
        shapes = [x.shape for x in node.operands if x in images]
        if _CHANNELS_LAST.match(node.op.name()):
            images.update(each for each in values_in(result) if len(each.shape) > 2)
            if node.op is aten.convolution_backward.default:
                images.discard(result[1])  # type: ignore[index]
        elif is_pointwise and isinstance(result, Value) and result.shape in shapes:
            images.add(result)
            yield from _with_channels_last(node, result)
            continue
        yield node


def _with_channels_last(node: Node, result: Value) -> list[Node]:
    rank, nodes = len(result.shape), []
    order = (0, *range(2, rank), 1)

    def moved(x: Value) -> Value:
        if not x.shape:
            return x
        whole = Value(-1, x.dtype, (1,) * (rank - len(x.shape)) + x.shape)
        last = Value(-1, x.dtype, tuple(whole.shape[d] for d in order))
        nodes.append(Node(aten.reshape.default, (x, whole.shape), {}, whole))
        nodes.append(Node(aten.permute.default, (whole, order), {}, last))
        return last

    args = map_values(moved, node.args)
    kwargs = {name: map_values(moved, x) for name, x in node.kwargs.items()}
    last = Value(-1, result.dtype, tuple(result.shape[d] for d in order))
    back = Node(aten.permute.default, (last, (0, rank - 1, *range(1, rank - 1))), {}, result)
    return [*nodes, Node(node.op, args, kwargs, last), back]
