"""One system on one workload, for `speed.py`: SYSTEM WORKLOAD DEVICE_TYPE SCALE BURST."""

import gc
import importlib
import itertools
import re
import sys
import time
from pathlib import Path

import torch
from floors import floor_step
from systems import SYSTEMS, System
from turns import serve
from workloads import TIMED, WORKLOADS

WARM_UP = (5, 4, 2)
"""Runs of steps, each followed by a wait for compiles. A compiled graph may be compiled again."""
SHORT_WARM_UP = (3, 2)


class Memory:
    """Megabytes above the level at its making: resident on the CPU, reserved on a GPU."""

    def __init__(self, device_type: str):
        self._on_gpu = device_type == "cuda"
        self._base = 0 if self._on_gpu else self._status("VmRSS")

    def _status(self, field: str) -> float:
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    def reset_peak(self) -> None:
        if self._on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> float:
        peak = torch.cuda.max_memory_reserved() if self._on_gpu else self._status("VmHWM")
        return (peak - self._base) / 1e6


def our_counters() -> dict[str, int]:
    if "torch_lazy" not in sys.modules:
        return {}
    metrics = sys.modules["torch_lazy"].metrics
    names = [name for name in metrics.counter_names() if not name.startswith("lazy::")]
    return {name: metrics.counter_value(name) for name in names}


def turns(name: str, workload_name: str, device_type: str, scale: float, burst: int):
    """Start, take the first step, warm up, and then time a burst in each turn."""
    # Every process pays for the same imports, before its memory and its first step are measured.
    importlib.import_module("torch._dynamo")

    system = System(device_type) if name == "floor" else SYSTEMS[name](device_type)
    WORKLOADS[workload_name](0)
    gc.collect()
    memory = Memory(device_type)
    torch.manual_seed(0)
    workload = WORKLOADS[workload_name](scale)
    step = floor_step(workload, device_type) if name == "floor" else system.step_function(workload)

    def run(steps: int) -> dict:
        batches = [workload.next_batch() for _ in range(steps)]
        times, results = [], []
        for batch in batches:
            start = time.perf_counter()
            result = step(*batch)
            times.append((time.perf_counter() - start) * 1e3)
            results.append(result.flatten().tolist())
        return {"ms": times, "results": results}

    yield {
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
    }
    yield run(1)
    start, results = time.perf_counter(), []
    for steps in WARM_UP if workload_name in TIMED else SHORT_WARM_UP:
        results += run(steps)["results"]
        system.wait_compiles()
    memory.reset_peak()
    yield {"seconds": time.perf_counter() - start, "results": results}
    while True:
        time.sleep(0.05)  # The last worker's threads spin for a while before they rest.
        before, figures = our_counters(), run(1 + burst)
        del figures["ms"][0]  # That step woke the threads and filled the processor's caches.
        counts = {key: n - before.get(key, 0) for key, n in our_counters().items()}
        yield figures | {"megabytes": memory.peak(), "counters": counts}


if __name__ == "__main__":
    name, workload_name, device_type, scale, burst = sys.argv[1:]
    steps = turns(name, workload_name, device_type, float(scale), int(burst))
    # All workers start at once, without waiting for a turn.
    serve(itertools.chain([next(steps)], steps))
