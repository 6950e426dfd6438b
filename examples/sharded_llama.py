"""Train a small Llama on a mesh of XLA's devices, to continue a text byte by byte.

JAX_NUM_CPU_DEVICES=4 python sharded_llama.py --data 2 --model 2
JAX_NUM_CPU_DEVICES=2 torchrun --nproc-per-node 2 sharded_llama.py --data 4 --shard-weights
"""

import argparse
from pathlib import Path

import torch
import transformers

import torch_lazy

SPLIT_BY_OUTPUT = "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head"
SPLIT_BY_INPUT = "o_proj", "down_proj"


def make_model(layers: int, device: str) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=8,
        use_cache=False,
    )
    torch.manual_seed(0)  # Every process must make the same weights and batches.
    with torch.device(device):
        return transformers.LlamaForCausalLM(config)


def shard(model: torch.nn.Module, mesh: torch_lazy.Mesh, shard_weights: bool) -> None:
    """Tensor parallelism along the axis "model" and, if asked, full sharding along "data"."""
    data = "data" if shard_weights else None
    for name, weight in model.named_parameters():
        layer = name.split(".")[-2]
        if layer in SPLIT_BY_OUTPUT:
            torch_lazy.mark_sharding(weight, mesh, ("model", data))
        elif layer in SPLIT_BY_INPUT:
            torch_lazy.mark_sharding(weight, mesh, (data, "model"))
        else:
            torch_lazy.mark_sharding(weight, mesh, (data, None)[: weight.dim()])


def batches(steps: int) -> list[torch.Tensor]:
    text = torch.tensor([*Path(__file__).with_name("lighthouse.txt").read_bytes()])
    windows = text.unfold(0, 16, 1)
    return [windows[torch.randint(len(windows), (8,))] for _ in range(steps)]


def train_step(model, optimizer, tokens: torch.Tensor) -> torch.Tensor:
    loss = model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=int, default=1, help="how many devices divide the batch")
    parser.add_argument("--model", type=int, default=1, help="how many divide each layer")
    parser.add_argument("--shard-weights", action="store_true", help="along the data axis too")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(arguments)

    torch_lazy.config.backend = "xla"
    mesh = torch_lazy.Mesh((args.data, args.model), ("data", "model"))
    model = make_model(args.layers, "lazy")
    shard(model, mesh, args.shard_weights)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for tokens in torch_lazy.DeviceLoader(batches(args.steps)):
        loss = train_step(model, optimizer, torch_lazy.mark_sharding(tokens, mesh, ("data", None)))
        torch_lazy.add_step_closure(lambda loss: print(f"loss {loss.item():.4f}"), (loss,))


if __name__ == "__main__":
    main()
