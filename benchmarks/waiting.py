"""What a program waits for with the default settings and empty caches, against eager.

A first run has a process to itself, between two of eager's: a compile in the background would slow
eager down too if they took turns. Compiled runs take turns with eager's in one process.
"""

import argparse
import copy
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("USE_HUB_KERNELS", "0")

import torch
from systems import System
from turns import spread
from workloads import llama

import torch_lazy
from torch_lazy.device import native_path

TOKENS = 100
TURNS = 5


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def count(name):
    return torch_lazy.metrics.counter_value(name) or 0


def llama_step(device):
    torch.manual_seed(0)
    workload = llama(1)
    return System(device).step_function(workload), workload.next_batch


def first_steps(device, args):
    step, next_batch = llama_step(device)
    seconds, losses = zip(*(timed(step, *next_batch()) for _ in range(100)), strict=True)
    notes = (
        f"the longest step took {max(seconds):.2f} s, and {count('ExecuteCompiled')} ran compiled"
    )
    return {"seconds": sum(seconds), "result": [losses[-1].item()], "notes": notes}


def generator(device, model):
    model = copy.deepcopy(model).to(device)
    prompt = torch.tensor([[464, 31371, 28356, 19952, 262, 16046, 290]]).to(device)
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}
    return lambda: model.generate(prompt, do_sample=False, **options)[0].tolist()


def language_model(args):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)


def first_generate(device, args):
    seconds, tokens = timed(generator(device, language_model(args)))
    return {"seconds": seconds, "result": tokens, "notes": f"{count('UncachedCompile')} graphs"}


def in_turns(eager, lazy):
    """After one lazy run, a wait for its compiles, and another run."""
    eager(), lazy(), torch_lazy.wait_compiles()
    eager(), lazy()
    interpreted = count("ExecuteInterpreted")
    pairs = [(timed(eager), timed(lazy)) for _ in range(TURNS)]
    for (_, expected), (_, actual) in pairs:
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    ratios = [ours / theirs for (theirs, _), (ours, _) in pairs]
    return (
        f"{spread(ratios)} of eager's {statistics.median(x[0][0] for x in pairs):.2f} s; "
        f"{count('BackendCompile')} compiles in all; "
        f"{count('ExecuteInterpreted') - interpreted} graphs interpreted while timing"
    )


def compiled_generate(device, args):
    model = language_model(args)
    return in_turns(generator("cpu", model), generator(device, model))


def forty_lengths(device, args):
    def epoch_on(device):
        step, _ = llama_step(device)
        lengths = random.Random(0).sample(range(40, 120, 2), 40)
        batches = [(torch.rand(4, length) ** 4 * 4096).long() for length in lengths]
        return lambda: statistics.mean(step(tokens, tokens).item() for tokens in batches)

    return in_turns(epoch_on("cpu"), epoch_on(device))


def without_barrier(iterations):
    def measure(device, args):
        torch.manual_seed(0)
        x, weight = torch.rand(32, 32).to(device), torch.rand(32, 32).div(32).to(device)
        start = time.perf_counter()
        for _ in range(iterations):
            x = (x @ weight).tanh() * 0.5 + 0.1
        total = x.sum().item()
        seconds = time.perf_counter() - start
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        notes = f"peak memory {megabytes:.0f} MB, {count('UncachedCompile')} graphs"
        return {"seconds": seconds, "result": [total], "notes": notes}

    return measure


RUNS = {
    "first_steps": first_steps,
    "first_generate": first_generate,
    "compiled_generate": compiled_generate,
    "forty_lengths": forty_lengths,
    "ops_100k": without_barrier(25_000),
    "ops_1m": without_barrier(250_000),
}


def in_new_process(name, device, args):
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as inductors:
        native_path.copy_library_to(Path(ours))
        caches = {"TORCH_LAZY_CACHE_DIR": ours, "TORCHINDUCTOR_CACHE_DIR": inductors}
        command = [sys.executable, __file__, name, "--model", args.model, "--serve", device]
        done = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def against_eager(name, args):
    """Gives the lazy runs' median time."""
    eager, lazy = [in_new_process(name, "cpu", args)], []
    for _ in range(args.rounds):
        lazy.append(in_new_process(name, "lazy", args))
        eager.append(in_new_process(name, "cpu", args))
        torch.testing.assert_close(lazy[-1]["result"], eager[-1]["result"], rtol=1e-3, atol=0)
    theirs = [each["seconds"] for each in eager]
    ratios = [2 * x["seconds"] / sum(theirs[i : i + 2]) for i, x in enumerate(lazy)]
    typical = statistics.median(theirs)
    print(f"{name}: {spread(ratios)} of eager's {typical:.2f} s; {lazy[-1]['notes']}")
    return statistics.median(each["seconds"] for each in lazy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"any of {', '.join(RUNS)}")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=3, help="of each first run")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.runs) - set(RUNS):
        parser.error(f"there is no run {unknown.pop()!r}; choose from {', '.join(RUNS)}")
    if args.serve:
        print(json.dumps(RUNS[args.runs[0]](args.serve, args)))
        return

    seconds = {}
    for name in args.runs or RUNS:
        if name in ("compiled_generate", "forty_lengths"):
            print(f"{name}: {in_new_process(name, 'lazy', args)}")
        else:
            seconds[name] = against_eager(name, args)
        sys.stdout.flush()
    if {"ops_100k", "ops_1m"} <= set(seconds):
        print(f"10 times the ops take {seconds['ops_1m'] / seconds['ops_100k']:.1f} times the time")


if __name__ == "__main__":
    main()
