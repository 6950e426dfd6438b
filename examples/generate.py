"""Continue a prompt with transformers' `generate` on the lazy device."""

import argparse

import torch
import transformers

import torch_lazy  # noqa: F401


def main(arguments: list[str] | None = None) -> str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The keeper of the lighthouse")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add")
    parser.add_argument("--device", default="lazy")
    args = parser.parse_args(arguments)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).to(args.device)
    inputs = tokenizer(args.prompt, return_tensors="pt").to(args.device)
    torch.manual_seed(0)  # The same seed samples the same text with --device cpu.
    output = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=True, top_p=0.9)
    return tokenizer.decode(output[0], skip_special_tokens=True)


if __name__ == "__main__":
    print(main())
