"""A workload's floor: its products alone, or its bytes at the speed of a copy.

The products run on eager's kernels, so a system with better kernels or layouts can go below it.
"""

from collections.abc import Callable

import torch
from systems import System
from torch.utils._python_dispatch import TorchDispatchMode

_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}


class _Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name in _MATMULS or name.startswith("_scaled_dot_product"):
            self.calls.append((op, args, kwargs or {}))
        return op(*args, **kwargs or {})


def floor_step(workload, device_type: str) -> Callable[..., torch.Tensor]:
    """A step that takes the floor's time. It has no result."""
    if workload.bytes_per_call:
        source, target = torch.ones(2, workload.bytes_per_call // 8, device=device_type)
        calls = [(target.copy_, (source,), {})] * workload.calls
    else:
        eager_step = System(device_type).step_function(workload)
        with _Products() as products:
            eager_step(*workload.next_batch())
        calls = products.calls

    @torch.no_grad()
    def step(*_):
        for op, args, kwargs in calls:
            op(*args, **kwargs)
        torch.get_device_module(device_type).synchronize()
        return torch.empty(0)

    return step
