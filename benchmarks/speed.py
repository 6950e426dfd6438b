"""Whole steps of pretrained models and of small programs, against each peer at its best.

Each system has its own process. The processes take turns, a short burst of steps each. A step
includes its upload and its recording, and ends with a read. Linux only.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import speed_chart
import speed_report
import torch
from catalogue import GROUPS, MEMORY_ONLY, WORKLOADS
from pretrained import PRETRAINED
from systems import SYSTEMS, applies
from turns import Worker

DEFAULT_SYSTEMS = ["eager:tuned", "compile", "compile:tuned", "torch_lazy"]
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.1}
"""Rounding differences grow over a training run. A system further from eager is not ranked."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="*", choices=[*GROUPS, *WORKLOADS], default=[*GROUPS, *MEMORY_ONLY])
    add("--systems", nargs="+", choices=SYSTEMS, help="eager and the floor always run")
    add("--torch-xla", metavar="PYTHON", help="an interpreter that has torch_xla and transformers")
    add("--device-type", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="bfloat16 is autocast")
    add("--scale", type=positive(float), default=1.0, help="multiplies batches and array sizes")
    add("--rounds", type=positive(int), default=7)
    add("--burst", type=positive(int), help="timed steps in each turn; 4, or 2 if pretrained")
    add("--limit", type=positive(float), default=900, help="seconds that one turn may take")
    add("--cold", action="store_true", help="give each process empty compile caches")
    add("--output", type=Path, default=Path("build/bench"), help="a folder for results and logs")
    add("--update", action="store_true", help="keep the other workloads' results in that folder")
    args = parser.parse_args()
    if args.device_type == "cuda" and not torch.cuda.is_available():
        parser.error("--device-type cuda needs a GPU and a CUDA build of PyTorch")
    if args.systems is None:
        args.systems = DEFAULT_SYSTEMS + ["reduce-overhead"] * (args.device_type == "cuda")
        args.systems += ["openvino"] * bool(importlib.util.find_spec("openvino"))
    args.workloads = [name for each in args.workloads for name in GROUPS.get(each, [each])]
    if "torch_xla" in args.systems and not args.torch_xla:
        parser.error("the system torch_xla needs --torch-xla PYTHON")
    if args.torch_xla and not os.access(args.torch_xla, os.X_OK):
        parser.error(f"--torch-xla needs a Python interpreter, and {args.torch_xla} is not one")
    chosen = {"eager", *args.systems, *["torch_xla"] * bool(args.torch_xla)}
    args.systems = [name for name in SYSTEMS if name in chosen]
    return args


def positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return kind(text)

    return number


def hardware(device_type: str) -> str:
    if device_type == "cuda":
        return torch.cuda.get_device_name()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def start_worker(system: str, workload: str, args, stack: contextlib.ExitStack) -> Worker:
    environment = {"USE_HUB_KERNELS": "0", **os.environ, "JAX_PLATFORMS": args.device_type}
    if args.cold:
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TORCH_LAZY_CACHE_DIR"):
            environment[variable] = stack.enter_context(tempfile.TemporaryDirectory())
    if workload in MEMORY_ONLY:
        # glibc then returns each freed tensor, so resident memory follows the live ones.
        environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    python = args.torch_xla if system == "torch_xla" else sys.executable
    script = Path(__file__).with_name("speed_worker.py")
    burst = 1 if workload in MEMORY_ONLY else args.burst or (2 if workload in PRETRAINED else 4)
    command = [python, script, system, workload, args.device_type, str(args.scale), str(burst)]
    command.append(args.dtype)
    log = stack.enter_context(log_path(system, workload, args).open("w"))
    return stack.enter_context(Worker(command, env=environment, stderr=log))


def log_path(system: str, workload: str, args) -> Path:
    return args.output / "logs" / f"{workload}.{system}.txt"


def measure(workload: str, args) -> dict[str, dict]:
    """Each system's figures on one workload."""
    systems, rounds = [*args.systems, "floor"], args.rounds
    if workload in MEMORY_ONLY:
        systems, rounds = [name for name in systems if name in ("eager", "torch_lazy")], 1
    example = WORKLOADS[workload](0)
    systems = [name for name in systems if applies(name, example)]
    del example
    with contextlib.ExitStack() as stack:
        workers = {name: start_worker(name, workload, args, stack) for name in systems}
        # The start, the first step and the warm-up take a turn each.
        for _ in range(3 + rounds):
            for worker in workers.values():
                worker.take_turn(args.limit)
    for name, worker in workers.items():
        if worker.failure:
            print(f"  {name}: {worker.failure}; see {log_path(name, workload, args)}", flush=True)
    return {name: summary(worker, workers["eager"], args.dtype) for name, worker in workers.items()}


def summary(worker: Worker, eager: Worker, dtype: str) -> dict:
    if worker.failure:
        return {"failure": worker.failure}
    started, first, warm_up, *bursts = worker.figures
    is_comparable = started.get("is_comparable") and not eager.failure
    return started | {
        "tolerance": TOLERANCES[dtype],
        "first_seconds": first["ms"][0] / 1e3,
        "warm_up_seconds": warm_up["seconds"],
        "bursts_ms": [burst["ms"] for burst in bursts],
        "megabytes": bursts[-1]["megabytes"],
        "counters": sum((Counter(burst["counters"]) for burst in bursts), Counter()),
        "difference": difference(worker, eager) if is_comparable else None,
    }


def difference(worker: Worker, eager: Worker) -> float:
    """The largest difference in any step's result, as a share of eager's largest value in it."""
    got, wanted = (
        torch.tensor([step for turn in each.figures[1:] for step in turn["results"]])
        for each in (worker, eager)
    )
    shares = (got - wanted).abs().amax(1) / wanted.abs().amax(1).clamp_min(1e-30)
    return shares.nan_to_num(nan=1.0, posinf=1.0).max().item()


def main() -> None:
    args = parse_arguments()
    (args.output / "logs").mkdir(parents=True, exist_ok=True)
    saved = args.output / "speed.json"
    setting = {
        "device_type": args.device_type,
        "hardware": hardware(args.device_type),
        "dtype": args.dtype,
        "scale": args.scale,
        "caches": "empty" if args.cold else "as they were found",
    }
    results = {"setting": setting, "workloads": {}}
    if args.update and saved.exists():
        results = json.loads(saved.read_text())
        if results["setting"] != setting:
            sys.exit(f"{saved} has results for {results['setting']}; choose another --output")

    def write() -> None:
        saved.write_text(json.dumps(results))
        saved.with_suffix(".md").write_text(speed_report.markdown(results))
        saved.with_suffix(".svg").write_text(speed_chart.svg(results))

    for workload in args.workloads:
        print(workload, flush=True)
        results["workloads"][workload] = measure(workload, args)
        print(f"  {speed_report.progress(results['workloads'][workload])}", flush=True)
        write()
    if args.update:
        write()
    print(f"\n{speed_report.markdown(results)}\nThe table, chart and figures are in {args.output}")


if __name__ == "__main__":
    main()
