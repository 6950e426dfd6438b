"""Random programs of several ops through a compiler, compared with eager.

Many share a graph, since compiles are the cost. One that differs is shrunk and printed. Results
must equal eager's exactly, unless disturbing eager's rounding moves them about as far.
"""

import argparse
import collections
import dataclasses
import gc
import logging
import sys
import tempfile
import warnings
from unittest import mock

import torch
from helpers import CPU, LAZY, count, use
from random_programs import program_for

import torch_lazy
from torch_lazy.runtime.compile import jobs

PER_GRAPH = 30
MARGIN = 4
"""How many times further than a disturbed eager run a result may be."""
DISTURBED_RUNS = 40

tally = collections.Counter()


def read(results):
    return [x.to(CPU, copy=True) for x in results]


def stamped(results):
    """The results after a write to each, which shows any that share memory."""
    for i, x in enumerate(results):
        x.fill_(i % 2 if x.dtype is torch.bool else i)
    return read(results)


def run_compiled(programs, backend):
    use(backend)
    torch_lazy.config.check = "off"
    torch_lazy.metrics.reset()
    # An op that fails the compile is a fault, and is not to be left to PyTorch.
    with mock.patch.object(jobs, "MAX_UNCOMPILED_OPS", 0), warnings.catch_warnings():
        warnings.filterwarnings("error", module="torch_lazy")
        results = [each.run(LAZY) for each in programs]
        torch_lazy.mark_step(wait=True)
    assert not count("ExecuteInterpreted"), "it was not compiled"
    use("interpreter")
    return [(read(each), stamped(each)) for each in results]


def faults_in(programs, backend):
    """For each program, what is wrong, or None."""
    try:
        runs = run_compiled(programs, backend)
    except Exception as error:
        failure = f"raises {type(error).__name__}: {str(error).strip()[:300]}"
    else:
        return [difference(each, *run) for each, run in zip(programs, runs, strict=True)]
    use("interpreter")
    torch_lazy.mark_step()
    if len(programs) == 1:
        return [failure]
    half = len(programs) // 2
    found = faults_in(programs[:half], backend) + faults_in(programs[half:], backend)
    return (
        found if any(found) else [f"with the {len(programs) - 1} after it, {failure}", *found[1:]]
    )


def distance(a, b):
    """The largest gap. It is infinite where only one is NaN, or where integers differ."""
    same = (a == b) | (a.isnan() & b.isnan())
    gaps = (a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf)
    return torch.where(same, 0, gaps if a.is_floating_point() else torch.inf).max().item()


def difference(program, results, stamps):
    expected = program.run(CPU)
    if [(x.dtype, x.shape) for x in results] != [(x.dtype, x.shape) for x in expected]:
        return "differs in dtypes or shapes"
    gaps = [distance(*pair) for pair in zip(results, expected, strict=True)]
    tally.update("exact" if gap == 0 else "rounded" if gap < torch.inf else "tied" for gap in gaps)
    for seed in range(DISTURBED_RUNS):
        if any(gaps):
            moves = map(distance, program.run(CPU, disturber(seed)), expected)
            gaps = [gap if gap > MARGIN * x else 0 for gap, x in zip(gaps, moves, strict=True)]
    if any(gaps):
        return f"differs by {max(gaps):.3g} in result {gaps.index(max(gaps))}"
    if any(map(distance, stamps, stamped(expected))):
        return "differs in which results share memory"
    return None


def disturber(seed):
    """Moves each inexact result and each gradient by about a rounding error of its neighbours."""
    generator = torch.Generator().manual_seed(seed)

    def noise(x):
        size = x.detach().double().abs().nan_to_num(0, 0)
        draws = torch.randn(x.shape, generator=generator, dtype=torch.float64)
        return (draws * torch.finfo(x.dtype).eps * (size + size.mean())).to(x.dtype)

    def disturb(line, value):
        if line.rounds and value.is_floating_point():
            value.data.add_(noise(value))
        if value.requires_grad:
            value.register_hook(lambda slope: slope if slope is None else slope + noise(slope))
        return value

    return disturb


def smaller(program):
    """Programs with less in them: a line's value is an input, or another is the only output."""
    values = program.values(CPU)
    changes = [{"differentiates": False}] * program.differentiates
    for line in program.lines:
        if program.outputs != (line.name,):
            changes.append({"outputs": (line.name,)})
        if line.name not in program.outputs:
            inputs = program.inputs | {line.name: values[line.name].detach().clone()}
            changes.append({"inputs": inputs, "lines": [x for x in program.lines if x != line]})
    for change in changes:
        candidate = pruned(dataclasses.replace(program, **change))
        try:
            candidate.run(CPU)
        except RuntimeError:  # A view needed the strides that the line gave.
            continue
        if size_of(candidate) < size_of(program):
            yield candidate


def pruned(program):
    needed, lines = set(program.outputs), []
    for line in reversed(program.lines):
        if line.name in needed:
            lines.insert(0, line)
            needed.update(line.reads)
    inputs = {name: x for name, x in program.inputs.items() if name in needed}
    return dataclasses.replace(program, inputs=inputs, lines=tuple(lines))


def size_of(program):
    return len(program.lines) + len(program.outputs) + program.differentiates


def shrunk(program, fault, backend):
    while candidates := sorted(smaller(program), key=size_of):
        pairs = zip(candidates, faults_in(candidates, backend), strict=True)
        failing = next((pair for pair in pairs if pair[1]), None)
        if failing is None:
            break
        program, fault = failing
    return program, fault


def sweep(backend, seeds, shrinks=True):
    """Gives a description of each program that fails."""
    for start in range(0, len(seeds), PER_GRAPH):
        print(f"seed {seeds[start]}...", end="\r", file=sys.stderr)
        programs = [program_for(seed) for seed in seeds[start : start + PER_GRAPH]]
        for program, fault in zip(programs, faults_in(programs, backend), strict=True):
            if fault:
                yield "{}\n  {}".format(
                    *shrunk(program, fault, backend) if shrinks else (program, fault)
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0, help="the first program's; others follow it")
    parser.add_argument("--no-shrink", action="store_true")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module=r"torch\b")
    logging.disable()  # A failing compile logs whole stacks and loops.
    gc.set_threshold(100_000)  # Collections would take a tenth of the time.
    seeds, failures = range(options.seed, options.seed + options.count), 0
    with tempfile.TemporaryDirectory() as torch_lazy.config.cache_dir:
        for failure in sweep(options.backend, seeds, not options.no_shrink):
            print(failure, flush=True)
            failures += 1
    print(f"{failures} of {options.count} programs failed; results: {dict(tally)}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
