"""What recording costs: per op against `torch._lazy`, per cache hit, and at import.

Each system runs in its own process, since both use the Lazy dispatch key, in alternating rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

LINKS = 250
OPS = 4 * LINKS
STEPS = 40


def chain(x, y):
    for _ in range(LINKS):
        y = (y * x + 0.5).tanh().t()
    return y


def time_chain(device: str, mark_step) -> dict[str, float]:
    """Median microseconds an op, for recording the chain and for cutting it."""
    import torch

    torch.manual_seed(0)
    x, start = torch.rand(4, 4), torch.rand(4, 4)
    on_device = x.to(device), start.to(device)
    mark_step()
    recording, cutting = [], []
    for _ in range(STEPS):
        t0 = time.perf_counter()
        y = chain(*on_device)
        t1 = time.perf_counter()
        mark_step()
        t2 = time.perf_counter()
        torch.testing.assert_close(y.cpu(), chain(x, start))
        recording.append(t1 - t0)
        cutting.append(t2 - t1)
    return {
        "record": statistics.median(recording[5:]) / OPS * 1e6,
        "cut": statistics.median(cutting[5:]) / OPS * 1e6,
    }


def measure_ours() -> dict[str, float]:
    import torch  # noqa: F401

    t0 = time.perf_counter()
    import torch_lazy

    imported = time.perf_counter() - t0
    inside = []

    class Timed(torch_lazy.Backend):
        """Times its own runs, so that what a cut adds to them can be told apart."""

        def compile(self, graph):
            module = graph.to_fx()

            def run(*inputs):
                t0 = time.perf_counter()
                outputs = module(*inputs)
                inside.append(time.perf_counter() - t0)
                return outputs

            return run

    added = []

    def mark_step():
        inside.clear()
        t0 = time.perf_counter()
        torch_lazy.mark_step()
        added.append(time.perf_counter() - t0 - sum(inside))

    torch_lazy.register_backend("timed", Timed)
    torch_lazy.config.backend = "timed"
    record = time_chain("lazy", mark_step)["record"]
    assert torch_lazy.metrics.counter_value("ExecuteCompiled") == STEPS - 1
    return {"record": record, "hit": statistics.median(added[5:]) / OPS * 1e6, "import": imported}


def measure_ltc() -> dict[str, float]:
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return time_chain("lazy", lambda: torch._lazy.mark_step(wait=True))


def measure_eager() -> dict[str, float]:
    return time_chain("cpu", lambda: None)


SYSTEMS = {"torch_lazy": measure_ours, "torch._lazy": measure_ltc, "eager": measure_eager}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=SYSTEMS, help="measure one system here, and print JSON")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(SYSTEMS[args.only]()))
        return

    rounds = {name: [] for name in SYSTEMS}
    for _ in range(args.rounds):
        for name, results in rounds.items():
            command = [sys.executable, __file__, "--only", name]
            results.append(json.loads(subprocess.check_output(command)))

    def show(label: str, system: str, field: str, unit: str) -> float:
        values = [result[field] for result in rounds[system]]
        median = statistics.median(values)
        print(f"{label:<34}{median:7.2f} {unit:<9}({min(values):.2f} to {max(values):.2f})")
        return median

    ours = show("Recording, torch_lazy", "torch_lazy", "record", "us an op")
    theirs = show("Recording, torch._lazy", "torch._lazy", "record", "us an op")
    show("Running, eager", "eager", "record", "us an op")
    print(f"{'torch_lazy / torch._lazy':<34}{ours / theirs:7.2f}")
    show("A cache hit adds", "torch_lazy", "hit", "us an op")
    show("import torch_lazy adds", "torch_lazy", "import", "s")


if __name__ == "__main__":
    main()
