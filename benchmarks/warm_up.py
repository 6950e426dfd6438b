"""How soon a program reaches compiled code, from empty caches and with the default settings.

Each figure comes from processes that have the machine to themselves, one after the other, since a
compile in the background would slow any other down. Only the steady steps take turns.
"""

import argparse
import contextlib
import functools
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("USE_HUB_KERNELS", "0")

import speed_worker
import torch
import warm_up_chart
from catalogue import WORKLOADS
from pretrained import QUICK_PRETRAINED
from systems import SYSTEMS
from turns import Worker, serve, spread
from workloads import llama

DEPTHS = 3, 24
DECODERS = {f"llama_{n}": functools.partial(llama, layers=n) for n in (*DEPTHS, 12)}
ALL = WORKLOADS | DECODERS
FINE_TUNING_SECONDS, SHORT_SECONDS, SHORT_RUNS = 90, 20, 5
STEADY_ROUNDS = 8
KINDS_OF_CUT = "ExecuteCompiled", "ExecuteMixed", "ExecuteInterpreted"


def stepper(system_name, workload_name):
    """The system, and a function that takes a step and counts its cuts of each kind."""
    system = SYSTEMS[system_name]("cpu")
    torch.manual_seed(0)
    workload = ALL[workload_name](1)
    step = system.step_function(workload)

    def take_step():
        before = speed_worker.our_counters()
        step(*workload.next_batch())
        after = speed_worker.our_counters()
        return [after.get(name, 0) - before.get(name, 0) for name in KINDS_OF_CUT]

    return system, take_step


def train(system_name, workload_name, seconds):
    """When each step ended, and its cuts."""
    _, take_step = stepper(system_name, workload_name)
    start, ends, cuts = time.perf_counter(), [0.0], []
    while ends[-1] < float(seconds):
        cuts.append(take_step())
        ends.append(time.perf_counter() - start)
    return {"ends": ends, "cuts": cuts}


def reach_compiled(system_name, workload_name):
    """The seconds of three steps, a wait for the compiles and a fourth step; and of the wait."""
    system, take_step = stepper(system_name, workload_name)
    start = time.perf_counter()
    take_step(), take_step(), take_step()
    waiting = time.perf_counter()
    system.wait_compiles()
    waited = time.perf_counter() - waiting
    assert not any(take_step()[1:]), "the step after the wait was not wholly compiled"
    return {"total": time.perf_counter() - start, "wait": waited}


def steady_turns(way, workload_name):
    from torch_lazy.runtime.compile import policy

    policy.SECONDS_PER_GRAPH = math.inf  # Only `wait_compiles` starts a compile.
    if way == "whole":
        policy.MANY_OPS, policy.REGIONS_LOSS = math.inf, 0
    WORKLOADS[workload_name] = ALL[workload_name]
    steps = speed_worker.turns("torch_lazy", workload_name, "cpu", 1, 2)
    serve(itertools.chain([next(steps)], steps))


@contextlib.contextmanager
def empty_caches():
    """Inductor keeps its precompiled headers in the temporary folder, wherever its cache is."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {x: f"{folder}/{x}" for x in ("TORCH_LAZY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        yield os.environ | caches | {"TMPDIR": folder}


def command_for(function, *args):
    return [sys.executable, __file__, "--serve", function.__name__, *map(str, args)]


def in_new_process(function, *args, caches=None):
    with contextlib.nullcontext(caches) if caches else empty_caches() as environment:
        command = command_for(function, *args)
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compiled_from(run):
    """How the last step ran, and since when the steps have run so."""
    last = run["cuts"][-1]
    step = max((i + 1 for i, each in enumerate(run["cuts"]) if each != last), default=0)
    how = "{} compiled, {} mixed and {} interpreted".format(*last)
    return f"cuts {how} from step {step + 1}, at {run['ends'][step]:.0f} s"


def depth(args):
    for system in ("torch_lazy", "torch_lazy:xla"):
        few, many = (in_new_process(reach_compiled, system, f"llama_{n}")["wait"] for n in DEPTHS)
        yield f"{system}: {many:.1f} s for 24 layers and {few:.1f} s for 3: {many / few:.2f}"


def fine_tuning(args):
    charts = {}
    for name in args.models or ("distilgpt2", "bert_base"):
        systems = "eager", "torch_lazy", *(["compile"] if args.chart else [])
        runs = {x: in_new_process(train, x, name, FINE_TUNING_SECONDS) for x in systems}
        charts[name] = {system: run["ends"] for system, run in runs.items()}
        ours, eager = runs["torch_lazy"]["ends"], runs["eager"]["ends"]
        behind = [i for i, pair in enumerate(zip(ours, eager, strict=False)) if pair[0] >= pair[1]]
        is_ahead = behind[-1] + 1 < min(len(ours), len(eager))
        lead = f"ahead of eager from {ours[behind[-1] + 1]:.0f} s" if is_ahead else "behind eager"
        steps = ", ".join(f"{system} {len(run['ends']) - 1}" for system, run in runs.items())
        yield f"{name}: {compiled_from(runs['torch_lazy'])}; {lead}; steps in all: {steps}"
    if args.chart:
        args.chart.write_text(warm_up_chart.svg(charts, FINE_TUNING_SECONDS))


def against_compile(args):
    for name in args.models or ("bert_base", *QUICK_PRETRAINED):
        runs = (in_new_process(reach_compiled, x, name) for x in ("torch_lazy", "compile"))
        ours, theirs = (each["total"] for each in runs)
        yield f"{name}: {ours:.1f} s, and torch.compile {theirs:.1f} s: {ours / theirs:.2f}"


def short_script(args):
    with empty_caches() as caches:
        for number in range(1, SHORT_RUNS + 1):
            run = in_new_process(train, "torch_lazy", "llama", SHORT_SECONDS, caches=caches)
            yield f"run {number}: {len(run['ends']) - 1} steps, {compiled_from(run)}"


def steady(args):
    for name in args.models or ("llama_12", *QUICK_PRETRAINED):
        with contextlib.ExitStack() as stack:
            workers = [
                stack.enter_context(Worker(command, env=stack.enter_context(empty_caches())))
                for command in (command_for(steady_turns, x, name) for x in ("default", "whole"))
            ]
            for turn in range(3 + STEADY_ROUNDS):
                for worker in workers[:: (-1) ** turn]:
                    worker.take_turn()
        ours, whole = ([statistics.median(x["ms"]) for x in w.figures[3:]] for w in workers)
        ratios = [a / b for a, b in zip(ours, whole, strict=True)]
        ours, whole = (worker.figures[-1]["megabytes"] for worker in workers)
        yield f"{name}: {spread(ratios)} of the time; {ours:.0f} MB against {whole:.0f} MB"


SERVED = {each.__name__: each for each in (train, reach_compiled, steady_turns)}
RUNS = {each.__name__: each for each in (depth, fine_tuning, against_compile, short_script, steady)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"any of {', '.join(RUNS)}")
    parser.add_argument("--models", nargs="+", choices=ALL)
    parser.add_argument("--chart", type=Path, help="draw fine_tuning, with torch.compile, as SVG")
    parser.add_argument("--serve", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.runs) - set(RUNS):
        parser.error(f"there is no run {unknown.pop()!r}; choose from {', '.join(RUNS)}")
    if args.serve:
        print(json.dumps(SERVED[args.serve[0]](*args.serve[1:])))
        return
    for name in args.runs or RUNS:
        for line in RUNS[name](args):
            print(f"{name}, {line}", flush=True)


if __name__ == "__main__":
    main()
