"""All that can be learnt on a GPU in ten minutes, with no network and nothing installed.

It runs the tests side by side, goes on after a failure, runs the benchmarks, and writes one report.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import statistics
import string
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "src"))

import speed
import speed_report
import torch
from random_weights import RANDOM_WEIGHTS
from turns import Worker, spread

from torch_lazy import system

ROOT = Path(__file__).resolve().parents[1]
TESTS_END, WARM_UP_ENDS, TIMING_ENDS = 0.33, 0.83, 0.95
"""As shares of the time."""
EAGER, PEER = "eager:tuned", "reduce-overhead:tuned"
SYSTEMS = EAGER, PEER, "torch_lazy", "bridge"
ROUNDS, BURST, TAIL_LINES = 5, 4, 300
ONLY_WHEN_SIMULATED = """[interpreter]
"nn.functional.scaled_dot_product_attention" = "the simulated eager has the unfused form's strides"
"""


def pytest(file: str, selection: str) -> list[str]:
    options = "-q", "-rfE", "--tb=short", "-o", "cache_dir=$SCRATCH/pytest"
    return ["-m", "pytest", *options, f"tests/{file}", "-k", selection]


def conformance(backend: str, subjects: int) -> list[str]:
    options = "--slice", str(subjects), "--cases", "$CASES", "--suites", "ops", "$SUITE"
    options += "--device-type", "$JAX" if backend == "xla" else "cuda"
    options += "--exceptions", "$SCRATCH/exceptions.toml"
    return ["-m", "torch_lazy.testing", "--backend", backend, *options]


JOBS = {
    "device": pytest("device/cuda_cases.py", "not (inductor- or training)"),
    "device, attention compiled": pytest("device/cuda_cases.py", "inductor- and attention"),
    "device, layers compiled": pytest(
        "device/cuda_cases.py", "inductor- and layers and not recurrent"
    ),
    "device, recurrent compiled": pytest("device/cuda_cases.py", "inductor- and recurrent"),
    "device, the rest compiled": pytest(
        "device/cuda_cases.py", "inductor- and not (attention or layers or recurrent)"
    ),
    "device, training": pytest("device/cuda_cases.py", "training"),
    "Triton, transformers": pytest("device/triton_cases.py", "transformer or dropout"),
    "Triton, symbolic sizes": pytest("device/triton_cases.py", "symbolic"),
    "Triton, autocast": pytest("device/triton_cases.py", "autocast"),
    "Triton, others": pytest(
        "device/triton_cases.py", "not (transformer or dropout or symbolic or autocast)"
    ),
    "one-rank NCCL": pytest("integrations/nccl_cases.py", ""),
    "conformance, interpreter": conformance("interpreter", 60),
    "conformance, Inductor": conformance("inductor", 10),
    "conformance, XLA": conformance("xla", 20),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--minutes", type=speed.positive(float), default=10, help="it stops what is still running")
    add("--scale", type=speed.positive(float), default=1.0, help="of the benchmarks")
    add("--jobs", nargs="*", choices=JOBS, default=[*JOBS], metavar="JOB", help=", ".join(JOBS))
    add("--workloads", nargs="*", choices=RANDOM_WEIGHTS, default=[*RANDOM_WEIGHTS])
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, help="eager always runs")
    add("--simulated", action="store_true", help="rehearse on the simulated GPU")
    add("--output", type=Path, default=Path("build/gpu_report.md"))
    args = parser.parse_args()
    if not args.simulated and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; to rehearse without one, pass --simulated")
    args.systems = [name for name in SYSTEMS if name in (EAGER, *args.systems)]
    return args


def environment_in(scratch: Path, is_simulated: bool) -> dict[str, str]:
    (scratch / "exceptions.toml").write_text(ONLY_WHEN_SIMULATED if is_simulated else "")
    if is_simulated:  # In every process, the compilers' workers included.
        plug_in = "simulated_triton" if torch.backends.cuda.is_built() else "simulated_gpu"
        (scratch / "sitecustomize.py").write_text(f"import {plug_in}\n")
    if importlib.util.find_spec("expecttest") is None:  # PyTorch's samples want only this of it.
        (scratch / "expecttest.py").write_text("from unittest import TestCase\n")
    if importlib.util.find_spec("pytest") is None:
        shutil.copy(ROOT / "tests/support/small_pytest.py", scratch / "pytest.py")
    paths = scratch, ROOT / "src", ROOT / "tests/support", os.environ.get("PYTHONPATH")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",
        "TORCH_LAZY_DEVICE_TYPE": "cuda",
        "TORCHINDUCTOR_COMPILE_THREADS": str(max(1, system.cores() // 4)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def run_job(name: str, args, scratch: Path, environment: dict[str, str], deadline: float) -> tuple:
    """Its outcome, its seconds and its output."""
    start, log = time.monotonic(), scratch / f"{name}.txt"
    # On the simulated GPU eager takes no gradients, as a second case does, and lacks some modules.
    # JAX cannot use it at all.
    cases, suite, jax = (1, "ops", "cpu") if args.simulated else (2, "modules", "cuda")
    values = {"SCRATCH": scratch, "CASES": cases, "SUITE": suite, "JAX": jax}
    command = [string.Template(each).substitute(values) for each in JOBS[name]]
    with log.open("w") as file:
        options = {"env": environment, "stdout": file, "stderr": file, "process_group": 0}
        process = subprocess.Popen([sys.executable, *command], cwd=ROOT, **options)
        try:
            outcome = "failed" if process.wait(deadline - start) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        system.kill_group(process.pid)
        process.wait()
    print(f"{name}: {outcome}", flush=True)
    return outcome, time.monotonic() - start, log.read_text(errors="replace")


def benchmark(args, scratch: Path, environment: dict[str, str], deadlines) -> tuple[dict, dict]:
    """Each workload's row, and what the workers had to say. All compile at once."""
    script, workers, logs = Path(__file__).with_name("speed_worker.py"), {}, {}

    def take_turns(worker: Worker, count: int, deadline: float) -> None:
        for _ in range(count):
            worker.take_turn(max(0.0, deadline - time.monotonic()))

    with contextlib.ExitStack() as stack:
        for key in ((x, name) for x in args.workloads for name in args.systems):
            logs[key] = scratch / f"{key[0]}.{key[1]}.txt"
            device_type = "cpu" if args.simulated and key[1] in (EAGER, PEER) else "cuda"
            options = key[1], key[0], device_type, str(args.scale), str(BURST), "bfloat16"
            log = stack.enter_context(logs[key].open("w"))
            worker = Worker([sys.executable, script, *options], env=environment, stderr=log)
            workers[key] = stack.enter_context(worker)
        with ThreadPoolExecutor(len(workers) or 1) as pool:
            list(pool.map(lambda x: take_turns(x, 3, deadlines[0]), workers.values()))
        longest = 0.0
        for _ in range(ROUNDS):
            if (start := time.monotonic()) + longest < deadlines[1]:
                for worker in workers.values():
                    take_turns(worker, 1, deadlines[1])
                longest = time.monotonic() - start
        for worker in workers.values():
            worker.kill()
    rows = {x: {} for x in args.workloads}
    for (x, name), worker in workers.items():
        rows[x][name] = speed.summary(worker, workers[x, EAGER], "bfloat16")
    said = {", ".join(key): worth_reading(logs[key], x.failure) for key, x in workers.items()}
    return rows, {name: text for name, text in said.items() if text}


def worth_reading(log: Path, failure: str | None) -> str:
    lines = log.read_text(errors="replace").splitlines(keepends=True)
    return "".join(line for line in lines if failure or "Warning: " in line)


def timings(rows: dict) -> str:
    def ratio(row, name, other):
        ratios = speed_report.speed_ups(row, name, other)
        return spread(ratios) if ratios else ""

    def cells(row, name):
        if fault := speed_report.fault(figures := row[name]):
            return fault, *[""] * 5
        return (
            f"{statistics.median(speed_report.step_times(figures)):.1f}",
            ratio(row, name, EAGER),
            ratio(row, name, PEER),
            f"{figures['megabytes']:.0f}",
            f"{figures['first_seconds'] + figures['warm_up_seconds']:.0f}",
            ", ".join(f"{x} {n}" for x, n in figures["counters"].items()),
        )

    heading = "Workload", "System", "ms", "Over eager", f"Over {PEER}", "MB", "Warm-up, s", "Counts"
    lines = ((x, name, *cells(row, name)) for x, row in rows.items() for name in row)
    return speed_report.table([heading, *lines])


def interpreted(rows: dict) -> list[str]:
    """Our rows whose steps were not all compiled. They are right, but time something else."""
    return [
        f"{x}, {name}"
        for x, row in rows.items()
        for name, figures in row.items()
        if figures.get("counters", {}).get("ExecuteInterpreted")
    ]


def report(title: str, jobs: dict, rows: dict, logs: dict) -> str:
    results = ((name, outcome, f"{seconds:.0f}") for name, (outcome, seconds, _) in jobs.items())
    outcomes = speed_report.table([("Job", "Outcome", "Seconds"), *results])
    parts = [f"# {title}\n", outcomes, timings(rows)]
    parts += [f"**{name}: some timed steps were interpreted.**\n" for name in interpreted(rows)]
    outputs = {name: (text, outcome == "passed") for name, (outcome, _, text) in jobs.items()}
    for name, (text, is_brief) in (outputs | {x: (log, False) for x, log in logs.items()}).items():
        lines = text.strip().splitlines()[-(4 if is_brief else TAIL_LINES) :]
        parts.append(f"## {name}\n\n" + "".join(f"    {line}\n" for line in lines))
    return "\n".join(parts)


def main() -> None:
    start, args = time.monotonic(), parse_arguments()
    tests_end, *deadlines = (
        start + 60 * args.minutes * share for share in (TESTS_END, WARM_UP_ENDS, TIMING_ENDS)
    )
    gpu = "a simulated GPU, whose times mean nothing" if args.simulated else speed.hardware("cuda")
    title = f"torch {torch.__version__} on {gpu}"
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        environment = environment_in(scratch, args.simulated)
        with ThreadPoolExecutor(system.cores()) as pool:
            outcomes = pool.map(
                lambda x: run_job(x, args, scratch, environment, tests_end), args.jobs
            )
            jobs = dict(zip(args.jobs, outcomes, strict=True))
        args.output.write_text(report(title, jobs, {}, {}))
        rows, logs = benchmark(args, scratch, environment, deadlines)
    args.output.write_text(report(title, jobs, rows, logs))
    print(f"{timings(rows)}\nAfter {time.monotonic() - start:.0f} s, it wrote {args.output}")
    faults = [speed_report.fault(each) for row in rows.values() for each in row.values()]
    sys.exit(
        any(faults + interpreted(rows)) or any(outcome != "passed" for outcome, *_ in jobs.values())
    )


if __name__ == "__main__":
    main()
