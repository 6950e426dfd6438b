"""What recording costs: per op against `torch._lazy`, per cache hit, and at import.

Each system has its own process, since both lazy ones use the Lazy dispatch key. The processes take
turns step by step on one core, so that a change in the machine's speed reaches all of them.
"""

import argparse
import os
import sys
import time

from turns import serve, spread, take_turns

LINKS = 250
OPS = 4 * LINKS
WARM_UP = 5


def chain(x, y):
    for _ in range(LINKS):
        y = (y * x + 0.5).tanh().t()
    return y


def timed_steps(device: str, cut):
    """Each step's figures. `cut` may give some too."""
    import torch

    torch.manual_seed(0)
    x, start = torch.rand(4, 4), torch.rand(4, 4)
    expected = chain(x, start)
    on_device = x.to(device), start.to(device)
    while True:
        t0 = time.perf_counter()
        y = chain(*on_device)
        figures = {"record": (time.perf_counter() - t0) / OPS * 1e6} | (cut() or {})
        torch.testing.assert_close(y.cpu(), expected)
        yield figures


def our_steps():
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
    return timed_steps("lazy", cut)


def ltc_steps():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return timed_steps("lazy", lambda: torch._lazy.mark_step(wait=True))


SYSTEMS = {
    "torch_lazy": our_steps,
    "torch._lazy": ltc_steps,
    "eager": lambda: timed_steps("cpu", lambda: None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--serve", choices=SYSTEMS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(SYSTEMS[args.serve]())
        return

    if sys.platform == "linux":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    commands = {name: [sys.executable, __file__, "--serve", name] for name in SYSTEMS}
    results = take_turns(commands, WARM_UP + args.steps)
    record = {name: [x["record"] for x in steps[WARM_UP:]] for name, steps in results.items()}
    for name, times in record.items():
        print(f"{name:<26}{spread(times)} us an op")
    pairs = zip(record["torch_lazy"], record["torch._lazy"], strict=True)
    print(f"{'torch_lazy / torch._lazy':<26}{spread([ours / theirs for ours, theirs in pairs])}")
    hits = [step["hit"] for step in results["torch_lazy"][WARM_UP:]]
    print(f"{'A cache hit adds':<26}{spread(hits)} us an op")
    # Above, three processes were starting at once on one core.
    alone = take_turns({"alone": commands["torch_lazy"]}, 1)["alone"][0]
    print(f"{'import torch_lazy adds':<26}{alone['import']:.2f} s")


if __name__ == "__main__":
    main()
