"""A DDP step of the small Llama on 2 ranks, one thread each: the lazy device against eager.

The same two processes run both, a step of each in turn. A step includes its upload, its recording
and its all-reduce, and ends with a read of the loss. Its time is that of the slower rank.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import workloads
from torch.nn.parallel import DistributedDataParallel
from turns import spread

import torch_lazy

RANKS = 2
WARM_UP = 5
"""DDP rebuilds its buckets in the second step, and a graph is compiled once it has repeated."""


def trainer(device: str, args: argparse.Namespace) -> Callable[[int], tuple[float, float]]:
    """A function that takes the step of that number, and gives its milliseconds and its loss."""
    torch.manual_seed(0)
    workload = workloads.llama(args.scale)
    model = DistributedDataParallel(workload.model.to(device))
    optimizer = workload.optimizer(model.parameters())

    def take_step(step: int) -> tuple[float, float]:
        torch.manual_seed(step * RANKS + dist.get_rank())
        batch = workload.next_batch()
        dist.barrier()
        start = time.perf_counter()
        loss = model(*(each.to(device) for each in batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if device == "lazy":
            torch_lazy.mark_step(wait=True)
        value = loss.item()
        slowest = torch.tensor((time.perf_counter() - start) * 1e3)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item(), value

    return take_step


def run_rank(rank: int, folder: str, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch_lazy.config.backend = args.backend
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    systems = [trainer("cpu", args), trainer("lazy", args)]

    def take_steps(steps: range) -> list[list[tuple[float, float]]]:
        return [[take_step(step) for take_step in systems] for step in steps]

    take_steps(range(WARM_UP))
    torch_lazy.wait_compiles()
    take_steps(range(WARM_UP, WARM_UP + 2))  # The first compiled run loads its code.
    torch_lazy.metrics.reset()
    pairs = take_steps(range(WARM_UP + 2, WARM_UP + 2 + args.steps))
    compiled, interpreted = (
        (torch_lazy.metrics.counter_value(name) or 0) / args.steps
        for name in ("ExecuteCompiled", "ExecuteInterpreted")
    )
    if rank == 0:
        ratios = [eager[0] / lazy[0] for eager, lazy in pairs]
        error = max(abs(eager[1] - lazy[1]) for eager, lazy in pairs)
        print(f"Median and quartiles of {args.steps} steps, on backend {args.backend}")
        print(f"  eager {spread([eager[0] for eager, _ in pairs])} ms")
        print(f"  lazy  {spread([lazy[0] for _, lazy in pairs])} ms")
        print(f"  lazy is {spread(ratios)} times as fast; loss within {error:.0e} of eager's")
        print(f"  graphs a step: {compiled:g} compiled, {interpreted:g} interpreted")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the batch size")
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", USE_HUB_KERNELS="0")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder, args), nprocs=RANKS)


if __name__ == "__main__":
    main()
