"""One system on one workload, for `speed.py`: SYSTEM WORKLOAD DEVICE_TYPE SCALE BURST DTYPE."""

import functools
import gc
import importlib
import itertools
import re
import sys
import time
from pathlib import Path

import torch
from catalogue import WORKLOADS
from systems import SYSTEMS
from turns import serve
from workloads import ELEMENTWISE, SMALL_NETWORKS

WARM_UP = (5, 4, 2)
"""Runs of steps, each followed by a wait for compiles. A compiled graph may be compiled again."""
SHORT_WARM_UP = (3, 2, 1)
LONG_MS = 250
"""A step this long needs none before it, to wake the threads and fill the processor's caches."""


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


def workload_for(name: str, scale: float, dtype: str):
    torch.manual_seed(0)
    workload = WORKLOADS[name](scale)
    workload.autocast |= dtype == "bfloat16"
    return workload


def warm_up_of(name: str) -> tuple[int, ...]:
    return WARM_UP if name in SMALL_NETWORKS | ELEMENTWISE else SHORT_WARM_UP


def floor_turns(workload_name: str, device_type: str, scale: float, burst: int, dtype: str):
    """As `turns`, on the same batches."""
    from floors import Floor

    workload = workload_for(workload_name, scale, dtype)
    floor = Floor(workload, device_type)
    for _ in range(1 + sum(warm_up_of(workload_name))):
        batch = workload.next_batch()
    yield {}
    yield {"ms": [floor.milliseconds(batch)], "results": []}
    yield {"seconds": 0, "results": []}
    while True:
        batches = [workload.next_batch() for _ in range(1 + burst)]
        timed = batches[1:] if workload.has_changing_sizes else batches[-1:]
        ms = [*map(floor.milliseconds, timed)]
        yield {"ms": ms, "results": [], "megabytes": 0, "counters": {}}


def turns(name, workload_name, device_type: str, scale: float, burst: int, dtype="float32"):
    """Start, take the first step, warm up, and then time a burst in each turn."""
    # Every process pays for the same imports, before its memory and its first step are measured.
    importlib.import_module("torch._dynamo")

    system = SYSTEMS[name](device_type)
    WORKLOADS[workload_name](0)
    gc.collect()
    memory = Memory(device_type)
    workload = workload_for(workload_name, scale, dtype)
    step = system.step_function(workload)

    def run(steps: int) -> dict:
        batches = [workload.next_batch() for _ in range(steps)]
        times, results = [], []
        for batch in batches:
            start = time.perf_counter()
            result = step(*batch)
            times.append((time.perf_counter() - start) * 1e3)
            results.append(result.flatten().tolist())
        return {"ms": times, "results": results}

    # In 16 bits, one rounding can change a token, and so all that follow it.
    diverges = workload.generates and workload.autocast
    yield {
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "is_comparable": not diverges and (system.draws_as_eager or not workload.has_dropout),
    }
    yield run(1)
    start, results = time.perf_counter(), []
    for steps in warm_up_of(workload_name):
        results += run(steps)["results"]
        system.wait_compiles()
    memory.reset_peak()
    yield {"seconds": time.perf_counter() - start, "results": results}
    while True:
        time.sleep(0.05)  # The last worker's threads spin for a while before they rest.
        before, figures = our_counters(), run(1 + burst)
        if workload.has_changing_sizes or figures["ms"][0] < LONG_MS:
            del figures["ms"][0]
        counts = {key: n - before.get(key, 0) for key, n in our_counters().items()}
        figures |= {"megabytes": memory.peak(), "counters": counts}
        system.wait_compiles()  # One that the steps have earned must not run in another's turn.
        yield figures


if __name__ == "__main__":
    name, workload_name, device_type, scale, burst, dtype = sys.argv[1:]
    function = floor_turns if name == "floor" else functools.partial(turns, name)
    steps = function(workload_name, device_type, float(scale), int(burst), dtype)
    # All workers start at once, without waiting for a turn.
    serve(itertools.chain([next(steps)], steps))
