"""`DeviceLoader` against the plain loop, with a loader that waits as long as a step takes.

The loader sleeps, as one does that waits on a disk. The two loops take turns in one process.
"""

import argparse
import time

import torch
import workloads
from systems import ours
from turns import spread

import torch_lazy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    torch.manual_seed(0)
    workload = workloads.mlp(1.0)
    step = ours("cpu").step_function(workload)
    batches = [workload.next_batch() for _ in range(args.steps)]

    def seconds_a_step(loader) -> float:
        start = time.perf_counter()
        for batch in loader:
            step(*batch)
        return (time.perf_counter() - start) / len(batches)

    def slowly(seconds: float):
        for batch in batches:
            time.sleep(seconds)
            yield batch

    for _ in range(3):
        seconds_a_step(batches)
        torch_lazy.wait_compiles()
    ratios = []
    for _ in range(args.rounds):
        alone = seconds_a_step(batches)
        plain = seconds_a_step(slowly(alone))
        ratios.append(plain / seconds_a_step(torch_lazy.DeviceLoader(slowly(alone))))
    print(f"With steps of {alone * 1e3:.1f} ms, DeviceLoader is {spread(ratios)} times as fast")


if __name__ == "__main__":
    main()
