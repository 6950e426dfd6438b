"""Train a classifier of points on rings in several processes, with DDP or FSDP2.

    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # Restarted ranks need a new store.
    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/distributed.py

It goes on from the last checkpoint, so a restart loses only the steps since. With `--device cpu`
it is a plain PyTorch script. On several machines, `--checkpoints` must be a folder that all share.
"""

import argparse
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_lazy

RINGS = 4


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's share of a step's data, which is the same after a restart."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    labels = torch.randint(RINGS, (128,), generator=generator)
    directions = nn.functional.normalize(torch.randn(128, 2, generator=generator))
    return directions * (1 + labels[:, None]), labels


def build(device: str, sharded: bool) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, RINGS)).to(device)
    if not sharded:
        return DistributedDataParallel(model)
    return fully_shard(model, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Load the last whole checkpoint, whose `.metadata` is written last, and give its step."""
    step = max((int(each.parent.name) for each in folder.glob("*/.metadata")), default=0)
    if step:
        state = state_of(model, optimizer)
        checkpoint.load(state, checkpoint_id=folder / str(step))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="lazy")
    parser.add_argument("--transport", choices=("gloo", "nccl"), default="gloo")
    parser.add_argument("--fsdp", action="store_true", help="shard the model, in place of DDP")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--checkpoints", type=Path, default=Path("build/checkpoints"))
    args = parser.parse_args()

    dist.init_process_group(args.transport, timeout=timedelta(minutes=5))
    model = build(args.device, args.fsdp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    done = resume(model, optimizer, args.checkpoints)
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks start after step {done}", flush=True)
    for step in range(done + 1, args.steps + 1):
        points, labels = (each.to(args.device) for each in batch(step))
        loss = nn.functional.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_lazy.mark_step()
        if step % args.save_every == 0:
            checkpoint.save(state_of(model, optimizer), checkpoint_id=args.checkpoints / str(step))
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
