"""Fine-tune a causal language model on a text, on the lazy device and in eager, and compare."""

import argparse
import copy
import os
import statistics
import sys
import time
from pathlib import Path

# With the `kernels` package installed, transformers rejects devices that it does not know.
os.environ.setdefault("USE_HUB_KERNELS", "0")

import torch
import transformers
from tqdm import tqdm

import torch_lazy

WARM_UP = 3
"""The first steps, which are interpreted, are left out of the medians."""


def train(model, batches: torch.Tensor, device: str) -> tuple[list[float], list[float]]:
    """The same loop for both devices. Gives each step's loss and its seconds."""
    torch.manual_seed(0)
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    losses, seconds = [], []
    progress = tqdm(batches, desc=f"{device:>4}", unit="step")
    for batch in progress:
        start = time.perf_counter()
        batch = batch.to(device)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        torch_lazy.mark_step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
        if len(losses) == WARM_UP < len(batches):
            # A real run would carry on meanwhile, but this one would end before the compile does.
            torch_lazy.wait_compiles()
    return losses, seconds


def report(lazy: tuple[list[float], list[float]], eager: tuple[list[float], list[float]]) -> None:
    print(f"\n{'step':>4} {'lazy loss':>11} {'eager loss':>11} {'lazy ms':>9} {'eager ms':>9}")
    for step, (loss, seconds, eager_loss, eager_seconds) in enumerate(
        zip(*lazy, *eager, strict=True), 1
    ):
        times = f"{seconds * 1e3:>9.0f} {eager_seconds * 1e3:>9.0f}"
        print(f"{step:>4} {loss:>11.5f} {eager_loss:>11.5f} {times}")
    if len(lazy[1]) > WARM_UP:
        ours, theirs = (statistics.median(seconds[WARM_UP:]) for _, seconds in (lazy, eager))
        print(
            f"\nMedian step after the first {WARM_UP}: lazy {ours * 1e3:.0f} ms, "
            f"eager {theirs * 1e3:.0f} ms ({theirs / ours:.2f} times as fast)"
        )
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
    parser.add_argument("--steps", type=positive, default=20)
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
    if args.steps > WARM_UP:
        print("After three steps the lazy run waits for its compile, which can take a minute.")
    report(train(model, batches, "lazy"), eager)


if __name__ == "__main__":
    main()
