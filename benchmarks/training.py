"""Training steps of three small models on each backend, against eager and the other lazy systems.

A step includes its upload and its recording, and ends with a read of the loss.
"""

import argparse
import functools
import itertools
import os
import sys
import time
from pathlib import Path

from turns import serve, spread, take_turns

WARM_UP = 4
SIZES = {
    "llama": {"width": 192, "layers": 1, "batch": 4, "length": 64, "vocabulary": 2048},
    "bert": {"width": 192, "layers": 1, "batch": 4, "length": 64, "vocabulary": 2048},
    "conv_net": {"width": 32, "batch": 16, "size": 32},
}
OURS = ("inductor", "interpreter", "torchscript", "xla")
PEERS = {"torchscript": "torch._lazy", "xla": "PyTorch/XLA"}


def device_and_barrier(system: str):
    if system == "eager":
        return "cpu", lambda: None
    if system == "torch._lazy":
        import torch._lazy.ts_backend

        torch._lazy.ts_backend.init()
        return "lazy", torch._lazy.mark_step
    if system == "PyTorch/XLA":
        import torch_xla

        return torch_xla.device(), torch_xla.sync
    import torch_lazy

    torch_lazy.config.backend = system
    return "lazy", torch_lazy.mark_step


def timed_steps(system: str, model: str, steps: int):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import models

    device, barrier = device_and_barrier(system)
    build = functools.partial(models.MODELS[model], **SIZES[model])
    losses = models.training_losses(build, device, steps, barrier)
    # All workers warm up at once, before the turns: the peers' compiles take minutes.
    warm_up = [{"loss": next(losses)} for _ in range(WARM_UP)]
    return itertools.chain(warm_up, (timed_step(losses) for _ in range(steps - WARM_UP)))


def timed_step(losses) -> dict[str, float]:
    time.sleep(0.05)  # The last worker's threads spin for a while before they rest.
    start = time.perf_counter()
    loss = next(losses)
    return {"ms": (time.perf_counter() - start) * 1e3, "loss": loss}


def report(model: str, results: dict[str, list[dict]], steps: int) -> None:
    finished = {name: each for name, each in results.items() if len(each) == steps}

    def speed_up(name: str, other: str) -> str:
        pairs = zip(finished[other][WARM_UP:], finished[name][WARM_UP:], strict=True)
        return f"{spread([a['ms'] / b['ms'] for a, b in pairs])} times {other}"

    print(f"\n{model}: median and quartiles")
    for name, figures in results.items():
        if name not in finished:
            print(f"  {name:<12} failed in step {len(figures) + 1}")
            continue
        pairs = zip(figures, finished["eager"], strict=True)
        columns = [
            f"{spread([step['ms'] for step in figures[WARM_UP:]])} ms",
            f"loss within {max(abs(a['loss'] - b['loss']) for a, b in pairs):.0e} of eager's",
            *(speed_up(name, other) for other in ("eager", PEERS.get(name)) if other in finished),
        ]
        print(f"  {name:<12} {'; '.join(columns)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--backends", nargs="+", choices=OURS, default=OURS)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--torch-xla", metavar="PYTHON", help="an interpreter that has torch_xla")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    steps = WARM_UP + args.steps
    if args.serve:
        serve(timed_steps(args.serve, args.models[0], steps))
        return

    os.environ.update(USE_HUB_KERNELS="0", JAX_PLATFORMS="cpu", PJRT_DEVICE="CPU")
    pythons = dict.fromkeys(("eager", *args.backends), sys.executable)
    if "torchscript" in args.backends:
        pythons["torch._lazy"] = sys.executable
    if args.torch_xla:
        pythons["PyTorch/XLA"] = args.torch_xla
    for model in args.models:
        options = ["--models", model, "--steps", str(args.steps), "--serve"]
        commands = {name: [python, __file__, *options, name] for name, python in pythons.items()}
        report(model, take_turns(commands, steps), steps)


if __name__ == "__main__":
    main()
