"""A workload's floor: each product at the machine's best rate, or at the speed of its memory.

Both are measured afresh for each figure, since the machine's speed may drift.
"""

import math
import time

import torch
from systems import System
from torch.utils._python_dispatch import TorchDispatchMode

import torch_lazy

CACHE_BYTES = 64 << 20
"""A model this small may stay in the processor's caches."""
SIDE, STREAM_BYTES = 1536, 512 << 20


def operations(name, args, result):
    """How many floating-point operations an op's products take."""
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        return 2 * result.numel() * args[-2].shape[-1]
    if name == "convolution":
        return 2 * result.numel() * args[1][0].numel()
    if name == "convolution_backward":
        return 2 * args[0].numel() * args[2][0].numel() * sum(args[-1][:2])
    if name.startswith("_scaled_dot_product"):
        is_backward = name.endswith("backward")
        query, key = args[is_backward:][:2]
        return (8 if is_backward else 4) * query.numel() * key.shape[-2]
    return 0


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.costs = []
        """For each: its operations, and the bytes of its largest operand."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if count := operations(op.overloadpacket.__name__, args, result):
            self.costs.append((count, max(x.nbytes for x in args if isinstance(x, torch.Tensor))))
        return result


def least_seconds(work):
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


class Floor:
    def __init__(self, workload, device_type):
        torch_lazy.config.device_type, torch_lazy.config.compile = device_type, "blocking"
        self._workload, self._step = workload, System(device_type).step_function(workload)
        square = torch.rand(SIDE, SIDE).to(torch.bfloat16 if workload.autocast else torch.float32)
        self._squares = square.to(device_type), square.to("lazy")
        self._stream = torch.ones(STREAM_BYTES // 4, device=device_type)

    def _rate(self):
        """By the better of PyTorch's matmul and ours."""
        times = (least_seconds(lambda x=x: (x @ x).sum().item()) for x in self._squares)
        return 2 * SIDE**3 / min(times)

    def _bandwidth(self):
        return STREAM_BYTES / least_seconds(lambda: self._stream.sum().item())

    def milliseconds(self, batch):
        workload = self._workload
        if workload.bytes_per_call:
            source, target = self._stream[: workload.bytes_per_call // 4].chunk(2)
            return least_seconds(lambda: target.copy_(source)[0].item()) * workload.calls * 1e3
        with Products() as products:
            self._step(*batch)
        is_cached = sum(x.nbytes for x in workload.model.parameters()) < CACHE_BYTES
        rate, bandwidth = self._rate(), math.inf if is_cached else self._bandwidth()
        return sum(max(count / rate, size / bandwidth) for count, size in products.costs) * 1e3
