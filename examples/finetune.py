"""Fine-tune a causal language model on a text, on the lazy device and in eager, and compare."""

import argparse
import copy
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tqdm import tqdm

import torch_lazy


class Step(NamedTuple):
    loss: float
    seconds: float
    is_compiled: bool


def runs_not_compiled() -> list[int | None]:
    return [torch_lazy.metrics.counter_value(x) for x in ("ExecuteInterpreted", "ExecuteMixed")]


def train(model, batches: torch.Tensor, device: str) -> list[Step]:
    """The same loop for both devices. It never waits for the compiler."""
    torch.manual_seed(0)
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    steps = []
    progress = tqdm(batches, desc=f"{device:>4}", unit="step")
    for batch in progress:
        start, before = time.perf_counter(), runs_not_compiled()
        batch = batch.to(device)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        torch_lazy.mark_step()
        steps.append(Step(loss.item(), time.perf_counter() - start, runs_not_compiled() == before))
        progress.set_postfix(loss=f"{steps[-1].loss:.3f}")
    return steps


def report(lazy: list[Step], eager: list[Step]) -> None:
    print(f"\n{'step':>4} {'lazy loss':>11} {'eager loss':>11} {'lazy ms':>9} {'eager ms':>9}")
    for number, (ours, theirs) in enumerate(zip(lazy, eager, strict=True), 1):
        times = f"{ours.seconds * 1e3:>9.0f} {theirs.seconds * 1e3:>9.0f}"
        state = "  compiled" * ours.is_compiled
        print(f"{number:>4} {ours.loss:>11.5f} {theirs.loss:>11.5f} {times}{state}")
    ours, theirs = (sum(each.seconds for each in steps) for steps in (lazy, eager))
    print(f"\nIn all: lazy {ours:.1f} s, eager {theirs:.1f} s")
    if compiled := [each for each in lazy if each.is_compiled]:
        ours, theirs = (statistics.median(x.seconds for x in steps) for steps in (compiled, eager))
        print(
            f"Median step: compiled {ours * 1e3:.0f} ms, eager {theirs * 1e3:.0f} ms "
            f"({theirs / ours:.2f} times as fast)"
        )
    else:
        print("The run ended before the compiles did. Run it again, or with more --steps.")
    count = torch_lazy.metrics.counter_value
    fallbacks = {
        name: count(name)
        for name in torch_lazy.metrics.counter_names()
        if name.startswith("aten::")
    }
    print(f"Distinct graphs: {count('UncachedCompile')}; compiled: {count('BackendCompile') or 0}")
    print(f"Fallbacks: {sum(fallbacks.values())}", *([fallbacks] if fallbacks else []))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a Hugging Face name or a local folder"
    )
    parser.add_argument(
        "--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"), help="a UTF-8 file"
    )
    parser.add_argument("--steps", type=positive, default=60)
    parser.add_argument("--batch-size", type=positive, default=2)
    parser.add_argument("--length", type=positive, default=64, help="tokens in each sequence")
    args = parser.parse_args()

    try:
        text = args.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {args.text}: {error}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {args.model!r} as a causal language model: {error}")
    tokens = torch.tensor(tokenizer(text)["input_ids"])
    if len(tokens) < args.length:
        sys.exit(f"{args.text} has {len(tokens)} tokens, fewer than --length {args.length}")
    windows = tokens.unfold(0, args.length, 1)
    generator = torch.Generator().manual_seed(0)
    batches = windows[
        torch.randint(len(windows), (args.steps, args.batch_size), generator=generator)
    ]

    eager = train(copy.deepcopy(model), batches, "cpu")
    report(train(model, batches, "lazy"), eager)


if __name__ == "__main__":
    main()
