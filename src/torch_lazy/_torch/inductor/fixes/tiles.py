"""Where Inductor's C++ loses elements as it splits or tiles a loop. Only a compile imports this."""

from typing import Any
from unittest import mock

from torch._inductor.codegen import cpp
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv

_split_as_usual = cpp.CppScheduling.try_loop_split
_share_loops_as_usual = cpp.OuterLoopFusedSchedulerNode.check_outer_fusion_loop_level_attr
_finish_as_usual = cpp.CppKernelProxy.aggregate_reduction_buffers


def patches() -> list[Any]:
    fused = cpp.OuterLoopFusedSchedulerNode
    return [
        mock.patch.object(cpp.CppScheduling, "try_loop_split", _split),
        mock.patch.object(fused, "check_outer_fusion_loop_level_attr", _may_share_loops),
        mock.patch.object(cpp.CppKernelProxy, "aggregate_reduction_buffers", _finish_totals),
    ]


def _split(scheduling: Any, nodes: list[Any]) -> Any:
    """It makes two loops of one that reads at `i // n`, and drops what is left over."""
    for node in nodes:
        _, body, _ = node.node.get_default_sizes_body()
        lengths = body.var_ranges
        for quotient in (x for index in body.indexing_exprs.values() for x in index.find(FloorDiv)):
            counter, divisor = quotient.args
            is_whole = V.graph.sizevars.statically_known_multiple_of
            if counter in lengths and not is_whole(lengths[counter], divisor):
                return nodes
    return _split_as_usual(scheduling, nodes)


def _may_share_loops(node: Any, kernels: list[Any], depth: int) -> bool:
    """A buffer for one row is too small if the shared loop takes a vector of rows in a turn."""
    is_tiled = any(loop.steps != 1 for each in kernels for loop in each.loop_nest.loops[:depth])
    if is_tiled and V.local_buffer_context.local_buffers:
        return False
    return bool(_share_loops_as_usual(node, kernels, depth))


def _finish_totals(kernel: Any, has_tail: bool, tiled: Any) -> None:
    """With a loop between a tile's two axes, it stores a whole vector of totals for the tail."""
    if tiled is not None and not tiled.is_reduction:
        has_tail = any(loop.is_reduction for loop in kernel.loop_nest.loops)
    _finish_as_usual(kernel, has_tail, tiled)
