"""What recording costs: per op against `torch._lazy`, per cache hit, and at import.

Each system has its own process, since both lazy ones use the Lazy dispatch key. The processes take
turns step by step on one core, so that a change in the machine's speed reaches all of them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

LINKS = 250
OPS = 4 * LINKS
WARM_UP = 5


def chain(x, y):
    for _ in range(LINKS):
        y = (y * x + 0.5).tanh().t()
    return y


def serve(device: str, cut) -> None:
    """For each line of input, time one step and print its figures. `cut` gives figures too."""
    import torch

    torch.manual_seed(0)
    x, start = torch.rand(4, 4), torch.rand(4, 4)
    expected = chain(x, start)
    on_device = x.to(device), start.to(device)
    for _ in sys.stdin:
        t0 = time.perf_counter()
        y = chain(*on_device)
        figures = {"record": (time.perf_counter() - t0) / OPS * 1e6} | (cut() or {})
        torch.testing.assert_close(y.cpu(), expected)
        print(json.dumps(figures), flush=True)


def serve_ours() -> None:
    import torch  # noqa: F401

    t0 = time.perf_counter()
    import torch_lazy

    imported = time.perf_counter() - t0
    runs = []

    class Timed(torch_lazy.Backend):
        """Times its own runs, so that what a cut adds to them can be told apart."""

        def compile(self, graph):
            module = graph.to_fx()

            def run(*inputs):
                t0 = time.perf_counter()
                outputs = module(*inputs)
                runs.append(time.perf_counter() - t0)
                return outputs

            return run

    def cut() -> dict[str, float]:
        t0 = time.perf_counter()
        torch_lazy.mark_step()
        added = time.perf_counter() - t0 - runs.pop()
        return {"hit": added / OPS * 1e6, "import": imported}

    torch_lazy.register_backend("timed", Timed)
    torch_lazy.config.backend = "timed"
    torch_lazy.config.compile = "blocking"
    serve("lazy", cut)


def serve_ltc() -> None:
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    serve("lazy", lambda: torch._lazy.mark_step(wait=True))


SYSTEMS = {
    "torch_lazy": serve_ours,
    "torch._lazy": serve_ltc,
    "eager": lambda: serve("cpu", lambda: None),
}


def take_turns(steps: int) -> dict[str, list[dict[str, float]]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {
        name: subprocess.Popen([sys.executable, __file__, "--serve", name], **pipes)
        for name in SYSTEMS
    }
    results = {name: [] for name in SYSTEMS}
    for _ in range(WARM_UP + steps):
        for name, worker in workers.items():
            print(file=worker.stdin, flush=True)
            results[name].append(json.loads(worker.stdout.readline()))
    for worker in workers.values():
        worker.communicate()
    return {name: figures[WARM_UP:] for name, figures in results.items()}


def show(label: str, values: list[float], unit: str = "") -> None:
    low, median, high = statistics.quantiles(values, n=4)
    print(f"{label:<28}{median:7.2f} {unit:<9}(quartiles {low:.2f} and {high:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--serve", choices=SYSTEMS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        SYSTEMS[args.serve]()
        return

    if sys.platform == "linux":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    results = take_turns(args.steps)
    record = {name: [step["record"] for step in steps] for name, steps in results.items()}
    show("Recording, torch_lazy", record["torch_lazy"], "us an op")
    show("Recording, torch._lazy", record["torch._lazy"], "us an op")
    show("Running, eager", record["eager"], "us an op")
    pairs = zip(record["torch_lazy"], record["torch._lazy"], strict=True)
    show("torch_lazy / torch._lazy", [ours / theirs for ours, theirs in pairs])
    show("A cache hit adds", [step["hit"] for step in results["torch_lazy"]], "us an op")
    alone = subprocess.check_output(
        [sys.executable, __file__, "--serve", "torch_lazy"], input=b"\n"
    )
    print(f"{'import torch_lazy adds':<28}{json.loads(alone)['import']:7.2f} s")


if __name__ == "__main__":
    main()
