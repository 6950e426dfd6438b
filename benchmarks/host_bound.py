"""Steps whose kernels are short, so that their time is the host's: eager's over ours.

The two take turns in one process, once our code is compiled.
"""

import argparse
import functools
import os
import statistics
import time

os.environ.setdefault("USE_HUB_KERNELS", "0")

import torch
from systems import System
from turns import spread
from workloads import Output, Workload, lstm

import torch_lazy

VOCABULARY, TOKENS = 256, 32
WARM_UP = 5, 4, 2
"""Runs of steps, each followed by a wait for compiles."""


def thin_decoder():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=12,
        num_attention_heads=4,
    )
    return transformers.LlamaForCausalLM(config)


def stepping(workload, device):
    system = System(device, end_step=torch_lazy.mark_step) if device == "lazy" else System(device)
    step, batch = system.step_function(workload), workload.next_batch()
    return lambda: step(*batch)


def thin_training(device, fused=None):
    model = thin_decoder()
    model.config.use_cache = False
    tokens = torch.randint(VOCABULARY, (2, 16))
    optimizer = functools.partial(torch.optim.AdamW, fused=fused)
    model = Output(model, ("input_ids", "labels"), "loss")
    return stepping(Workload(model, lambda: (tokens, tokens), optimizer), device)


def thin_generate(device):
    model, prompt = thin_decoder().eval().to(device), torch.randint(VOCABULARY, (1, 8)).to(device)
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}
    return lambda: model.generate(prompt, do_sample=False, **options).cpu()


RUNS = {
    "thin_training": thin_training,
    "thin_training_fused": functools.partial(thin_training, fused=True),
    "thin_generate": thin_generate,
    "lstm": lambda device: stepping(lstm(1), device),
}


def warmed_up(name):
    """Eager's step and ours, which have had the same history."""
    steps = []
    for device in ("cpu", "lazy"):
        torch.manual_seed(0)
        steps.append(RUNS[name](device))
    for count in WARM_UP:
        for _ in range(count):
            torch.testing.assert_close(*(step() for step in steps), rtol=1e-3, atol=1e-4)
        torch_lazy.wait_compiles()
    return steps


def milliseconds(step, burst):
    step()  # It fills the processor's caches.
    start = time.perf_counter()
    for _ in range(burst):
        step()
    return (time.perf_counter() - start) / burst * 1e3


def one_round(steps, burst):
    torch_lazy.wait_compiles()  # A step in regions goes on to earn a compile of the whole.
    return [milliseconds(step, burst) for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"any of {', '.join(RUNS)}")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--burst", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.runs) - set(RUNS):
        parser.error(f"there is no run {unknown.pop()!r}; choose from {', '.join(RUNS)}")
    for name in args.runs or RUNS:
        steps = warmed_up(name)
        torch_lazy.metrics.reset()
        pairs = [one_round(steps, args.burst) for _ in range(args.rounds)]
        speeds, typical = [eager / ours for eager, ours in pairs], [eager for eager, _ in pairs]
        others = (torch_lazy.metrics.counter_value(f"Execute{x}") for x in ("Mixed", "Interpreted"))
        print(
            f"{name}: {spread(speeds)} of eager's speed, at {statistics.median(typical):.1f} ms; "
            f"{sum(filter(None, others))} cuts were not wholly compiled",
            flush=True,
        )


if __name__ == "__main__":
    main()
