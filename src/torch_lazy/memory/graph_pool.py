"""The memory that CUDA graphs share, which no other run can use while one of them exists."""

import weakref
from typing import Any

import torch

from torch_lazy.memory import hardware

holders: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""Each has a CUDA graph, its `pool()` and `drop()`. They run one at a time, and keep no result."""
nbytes = 0


def add(holder: Any, growth: int) -> None:
    global nbytes
    nbytes = growth + (nbytes if holders else 0)
    holders.add(holder)


def free_bytes() -> int:
    """What CUDA's allocator could still give, counting the pool as free."""
    gpu = hardware.device
    free, total = torch.cuda.mem_get_info(gpu)
    allowed = total * torch.cuda.get_per_process_memory_fraction(gpu)
    stats = torch.cuda.memory_stats_as_nested_dict(gpu)
    reserved, used = (stats[x]["all"]["current"] for x in ("reserved_bytes", "allocated_bytes"))
    return int(min(free + reserved, allowed) - used)


def make_room(needed: int) -> None:
    """Before a run that is not captured, and takes at most that many bytes."""
    if holders and needed > free_bytes() - nbytes:
        release(is_crowded_out=True)


def release(is_crowded_out: bool = False) -> None:
    """The graphs are captured again once they have had a few runs without this."""
    for each in list(holders):
        each.drop(is_crowded_out)
    torch.cuda.empty_cache()
