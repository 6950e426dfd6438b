"""Tuning patches that shorten the lives of large temporaries. Only a compile imports this."""

import bisect
import contextlib
import weakref
from typing import Any

from torch._inductor import ir

LARGE_BYTES = 1 << 19

_library_calls: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
"""By scheduler: their places in the graph's first order."""


def _writes_much(node: Any) -> bool:
    return any(each.numbytes_hint() >= LARGE_BYTES for each in node.read_writes.writes)


def _short_functions(is_full: Any, scheduling: Any) -> bool:
    """Inductor puts consecutive loops in one function, whose buffers must all exist at once.

    Ending it after a large loop lets the next reuse the memory, while that is still in the cache.
    """
    return is_full(scheduling) or any(map(_writes_much, scheduling.kernel_group.scheduled_nodes))


def _dead_operands(decide: Any, loop: Any) -> None:
    """Let a loop write over a matmul's result, though the weight's update must follow that matmul.

    Inductor counts the update as a later reader of the result.
    """
    read = (loop.scheduler.name_to_buf.get(each.name) for each in loop.read_writes.reads)
    with contextlib.ExitStack() as stack:
        for buffer in (each for each in read if each and not each.get_aliases()):
            stack.callback(setattr, buffer, "users", buffer.users)
            buffer.users = [each for each in buffer.users if not each.is_weak]
        decide(loop)


def _late_loops(are_distant: Any, scheduler: Any, *loops: Any) -> bool:
    """A loop that makes a large tensor does not pass a library call only to share an operand.

    Inductor would recompute several checkpointed blocks' norms at once.
    """
    if scheduler not in _library_calls:
        _library_calls[scheduler] = sorted(x.min_order for x in scheduler.nodes if x.is_extern())
    calls = _library_calls[scheduler]
    first, second = sorted(loops, key=lambda each: each.min_order)
    passes_one = bisect.bisect(calls, first.max_order) < bisect.bisect(calls, second.min_order)
    return are_distant(scheduler, *loops) or (passes_one and _writes_much(second))


def _late_matmuls(reorder: Any, nodes: Any, buffers: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """Put off a large matmul until its result is needed, or an operand would otherwise be freed.

    A layer's input then goes, after the weight's gradient, before its own gradient comes.
    """

    def operands(node: Any) -> list[str]:
        return [name for name in node.used_or_aliased_buffer_names() if name in buffers]

    nodes = reorder(nodes, buffers, *args, **kwargs)
    last_user = {name: node for node in nodes for name in operands(node)}
    order: list[Any] = []
    waiting: dict[Any, set[Any]] = {}
    """Each with the last users of its operands."""
    for node in nodes:
        needed = {each.name for each in node.unmet_dependencies}
        for matmul, ends in list(waiting.items()):
            if node in ends or not needed.isdisjoint(matmul.get_buffer_names()):
                order.append(matmul)
                del waiting[matmul]
        ends = {last_user[name] for name in operands(node) if name not in node.get_buffer_names()}
        if isinstance(node.node, ir.ExternKernelOut) and node not in ends and _writes_much(node):
            waiting[node] = ends
        else:
            order.append(node)
    return [*order, *waiting]


PATCHES: dict[str, Any] = {
    "short_functions": ("codegen.cpp:CppScheduling", "ready_to_flush", _short_functions),
    "dead_operands": ("scheduler:BaseSchedulerNode", "decide_inplace_update", _dead_operands),
    "late_loops": ("scheduler:Scheduler", "are_long_distant_nodes", _late_loops),
    "late_matmuls": ("memory", "reorder_for_peak_memory", _late_matmuls),
}
