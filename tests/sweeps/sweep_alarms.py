"""Sound programs under the first-run check, which must not find fault with any.

They are the benchmark's workloads and the test programs, in float32 and under bfloat16 autocast.
"""

import argparse
import functools
import runpy
import sys
import tempfile
import warnings

import torch
from helpers import LAZY, ROOT, count, use
from programs import PROGRAMS

import torch_lazy

GROUPS = runpy.run_path(str(ROOT / "benchmarks/workloads.py"))
WORKLOADS = GROUPS["SMALL_NETWORKS"] | GROUPS["ELEMENTWISE"] | GROUPS["TOWERS"]
DTYPES = ("float32", "bfloat16")


def take_steps(make_workload, device):
    workload = make_workload(1.0)
    model = workload.model.to(device).train(workload.optimizer is not None)
    optimizer = workload.optimizer and workload.optimizer(model.parameters())
    for step in range(4):
        # The first step has a graph of its own, which no default run would compile.
        torch_lazy.config.compile = "blocking" if step > 1 else "background"
        with torch.set_grad_enabled(optimizer is not None):
            result = model(*(each.to(device) for each in workload.next_batch()))
        if optimizer:
            result.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch_lazy.mark_step()


SUBJECTS = {name: functools.partial(take_steps, make) for name, make in WORKLOADS.items()}
SUBJECTS |= PROGRAMS


def run(subject, device, dtype):
    torch.manual_seed(0)
    # The cache of casts would outlive the weights' updates.
    with torch.autocast(device.type, torch.bfloat16, dtype == "bfloat16", cache_enabled=False):
        results = subject(device)
    torch_lazy.mark_step(wait=True)
    return results


def eager_takes(subject, dtype):
    try:
        run(subject, torch.device("cpu"), dtype)
    except (RuntimeError, TypeError):
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    options = parser.parse_args()
    torch_lazy.config.check = "first"
    checked = alarms = 0
    for name in options.only:
        for dtype in options.dtypes:
            if name in PROGRAMS and not eager_takes(SUBJECTS[name], dtype):
                print(f"{name} in {dtype}: eager refuses it")
                continue
            use(options.backend)
            torch_lazy.metrics.reset()
            with (
                tempfile.TemporaryDirectory() as torch_lazy.config.cache_dir,
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("always", torch_lazy.MismatchWarning)
                run(SUBJECTS[name], LAZY, dtype)
            runs, mismatches = count("ExecuteChecked"), count("CheckMismatch")
            print(f"{name} in {dtype}: {runs} checked, {mismatches} mismatches", flush=True)
            checked, alarms = checked + runs, alarms + mismatches
    print(f"{alarms} mismatches in {checked} checked runs")
    return bool(alarms) or not checked


if __name__ == "__main__":
    sys.exit(main())
