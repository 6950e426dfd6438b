"""What each optimisation gains: a step's time and peak memory without it, over those with it.

One process compiles every variant of a workload. Another loads them from the disk cache, and runs
each in turn with the default, on the same model. Linux only.
"""

import argparse
import contextlib
import gc
import json
import marshal
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

os.environ.setdefault("USE_HUB_KERNELS", "0")

import sympy
import torch
from catalogue import MEMORY_ONLY, RANDOM_WEIGHTS, WORKLOADS
from optimisations import CODEGEN, COMPILING, RECORDING, RUNNING, SWITCHES
from speed_worker import Memory
from systems import ours
from workloads import llama

import torch_lazy
from torch_lazy.backends.inductor import backend
from torch_lazy.runtime import cuts
from torch_lazy.trace import recorder
from torch_lazy.trace.storage import pool

ALL = {x: WORKLOADS[x] for x in WORKLOADS if x not in RANDOM_WEIGHTS}
ALL |= {"new_shapes": llama, "new_lengths": WORKLOADS["t5_small"]}
ALL |= {f"{x}_in_regions": WORKLOADS[x] for x in ("gpt2", "bert_base")}
FOR_COMPILE_TIME = ("quick_strides", "one_dtype_table")

THRESHOLD = 1.03
MIN_PAIRS, MAX_PAIRS = 8, 60
TURN_SECONDS = 0.04
PAIRS_SECONDS = 15
SETTLING_STEPS = 4
WARMING_STEPS = 2
"""A weight is prepared in the second run that finds it unchanged."""


class Variants(torch_lazy.GraphExecutor):
    """Runs one workload with any optimisation off. Those of the compiler get their own graphs."""

    def __init__(self, workload_name):
        torch_lazy.register_executor(self)
        torch.manual_seed(0)
        workload = ALL[workload_name](1)
        self.is_first_run = workload_name.startswith("new_")
        """Then each step is interpreted, and meets its shapes for the first time."""
        self.is_in_regions = workload_name.endswith("_in_regions")
        """As in a training run's first minutes."""
        system = ours("cpu", "interpreter" if self.is_first_run else "inductor")
        self._step, self._next_batch = system.step_function(workload), workload.next_batch
        self._executables = set()
        self.name = None

    def graph_key(self, device):
        return self.name if self.name and SWITCHES[self.name].stage in COMPILING else ""

    def execute(self, executable, inputs):
        self._executables.add(executable)
        return executable(*inputs)

    @contextlib.contextmanager
    def without(self, name):
        self.name = name
        with SWITCHES[name].off() if name else contextlib.nullcontext():
            yield

    def seconds(self):
        batch = self._next_batch()
        if self.is_first_run:
            cuts.cache.clear()
            gc.collect(1)
            recorder.release_signatures()
            pool.forget()
        start = time.perf_counter()
        self._step(*batch)
        return time.perf_counter() - start

    def code(self, name):
        """What the variant runs, in two steps: a workload may take turns between two graphs."""
        self._executables.clear()
        with self.without(name):
            self.seconds(), self.seconds()
        return {(marshal.loads(x.built.bytecode), x.built.library) for x in self._executables}

    def that_apply(self, names):
        if self.is_first_run:
            return [name for name in names if SWITCHES[name].stage == RECORDING]
        if self.is_in_regions:
            torch_lazy.config.compile = "background"
            for _ in range(3):
                self.seconds(), self.seconds(), torch_lazy.wait_compiles()
            return [name for name in names if SWITCHES[name].stage == RUNNING]
        with mock.patch.object(torch_lazy.config, "backend", "interpreter"):
            self.seconds(), self.seconds()  # These make the optimizer's state.
        usual = self.code(None)
        return [x for x in names if self.code(x) != usual or SWITCHES[x].stage not in COMPILING]


def compile_all(workload_name, names):
    """Gives the gains in the time that Inductor takes to generate code."""
    variants, generate, known, defaults = Variants(workload_name), backend._generate, {}, []

    def generate_once(graph):
        name = variants.name
        key = str(graph), name if name and SWITCHES[name].stage == CODEGEN else None
        if key not in known:
            known[key] = generate(graph)
        defaults.extend([graph] * (name is None))
        return known[key]

    def seconds(name):
        sympy.core.cache.clear_cache()
        start = time.process_time()
        with variants.without(name), torch.no_grad():
            for graph in defaults:
                generate(graph)
        return time.process_time() - start

    with mock.patch.object(backend, "_generate", generate_once):
        variants.that_apply([name for name in names if name not in FOR_COMPILE_TIME])
    timed = [name for name in names if name in FOR_COMPILE_TIME and defaults]
    ratios = {name: [seconds(name) / seconds(None) for _ in range(3)] for name in timed}
    return {name: {"compile time": median_with_bounds(each)} for name, each in ratios.items()}


def median_with_bounds(values):
    """The median, and its 95% confidence interval from the order statistics."""
    ranked = sorted(values)
    outside = max(0, round(len(values) / 2 - math.sqrt(len(values))) - 1)
    return [statistics.median(ranked), ranked[outside], ranked[-1 - outside]]


def time_gain(variants, name):
    """Pairs of turns, until the gain is clearly above the threshold or below it."""

    def turn(name):
        with variants.without(name):
            for _ in range(WARMING_STEPS):
                warming = variants.seconds()
            steps = max(1, 2 * round(TURN_SECONDS / warming / 2))
            return statistics.mean(variants.seconds() for _ in range(steps))

    with variants.without(name):
        for _ in range(SETTLING_STEPS * (SWITCHES[name].stage == RUNNING)):
            variants.seconds()
    ratios, end = [], time.monotonic() + PAIRS_SECONDS
    while True:
        seconds = {each: turn(each) for each in (name, None)[:: (-1) ** len(ratios)]}
        ratios.append(seconds[name] / seconds[None])
        _, low, high = gain = median_with_bounds(ratios)
        is_over = len(ratios) >= MAX_PAIRS or time.monotonic() > end
        if len(ratios) >= MIN_PAIRS and (is_over or not low < THRESHOLD < high):
            return gain


def peak_megabytes(variants, name, memory):
    torch.lazy.empty_cache()
    with variants.without(name):
        memory.reset_peak()
        variants.seconds(), variants.seconds()
        peak = memory.peak()
        torch.lazy.empty_cache()
    return peak


def measure_all(workload_name, names):
    memory = Memory("cpu")
    variants = Variants(workload_name)
    variants.that_apply([])
    alone = peak_megabytes(variants, None, memory)
    names = variants.that_apply([name for name in names if name not in FOR_COMPILE_TIME])
    gains = {name: {} for name in names}
    if workload_name not in MEMORY_ONLY:
        for _ in range(SETTLING_STEPS):
            variants.seconds()
        for name in names:
            gains[name]["time"] = time_gain(variants, name)
    for name in names:
        if SWITCHES[name].stage != RECORDING or name == "control":
            # The variants' code takes memory too, so only differences count.
            pairs = ([peak_megabytes(variants, x, memory) for x in (name, None)] for _ in range(3))
            gains[name]["memory"] = median_with_bounds([1 + (a - b) / alone for a, b in pairs])
    return gains


PHASES = {"compile": compile_all, "measure": measure_all}


def run_phase(phase, workload_name, args):
    environment = os.environ | {
        "TORCH_LAZY_CACHE_DIR": str(args.output / "cache"),
        "TORCH_LAZY_COMPILE": "blocking",
        "TORCH_LAZY_CHECK": "off",
    }
    if workload_name in MEMORY_ONLY:
        environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    command = [sys.executable, __file__, "--serve", "--phases", phase, "--only", *args.only]
    command += ["--workloads", workload_name]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def report(results):
    """Each optimisation's gains, the largest first. It has none where it leaves the code alone."""
    for name in SWITCHES:
        gains = [
            (gain, kind, workload)
            for workload, figures in results.items()
            for kind, gain in figures.get(name, {}).items()
        ]
        print(f"\n{name}")
        for (median, low, high), kind, workload in sorted(gains, reverse=True):
            print(f"  {median:.3f} ({low:.2f} to {high:.2f})  {kind}, {workload}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="*", choices=ALL, default=list(ALL))
    add("--only", nargs="+", choices=SWITCHES, default=list(SWITCHES), help="optimisations")
    add("--phases", nargs="+", choices=PHASES, default=list(PHASES))
    add("--output", type=Path, default=Path("build/ablation"), help="results there are kept")
    add("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        print(json.dumps(PHASES[args.phases[0]](args.workloads[0], args.only)))
        return

    args.output.mkdir(parents=True, exist_ok=True)
    saved = args.output / "gains.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for workload in args.workloads:
        for phase in args.phases:
            print(f"{workload}: {phase}", flush=True)
            results.setdefault(workload, {}).update(run_phase(phase, workload, args))
            saved.write_text(json.dumps(results))
    report(results)


if __name__ == "__main__":
    main()
