"""Fine-tune a causal language model with transformers' `Trainer` on the lazy device."""

import argparse
from pathlib import Path

import torch
import transformers

import torch_lazy  # noqa: F401


def main(arguments: list[str] | None = None) -> transformers.Trainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the folder to save the model in")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", default="lazy")
    args = parser.parse_args(arguments)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text = Path(__file__).with_name("lighthouse.txt").read_text(encoding="utf-8")
    windows = torch.tensor(tokenizer(text)["input_ids"]).unfold(0, 32, 8)
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(args.model).to(args.device),
        transformers.TrainingArguments(
            args.output,
            max_steps=args.steps,
            per_device_train_batch_size=2,
            dataloader_drop_last=True,  # A smaller last batch would be another graph.
            dataloader_pin_memory=False,
            logging_steps=5,
        ),
        train_dataset=[{"input_ids": each, "labels": each} for each in windows],
    )
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
