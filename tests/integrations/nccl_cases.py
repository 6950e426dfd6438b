"""One rank on a GPU. The simulated one has PyTorch's fake group in place of NCCL."""

import importlib
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import LAZY, assert_same, ramp
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

IS_SIMULATED = "simulated_gpu" in sys.modules


@pytest.fixture(autouse=True, scope="module")
def group():
    torch.empty(0).to(LAZY)
    if IS_SIMULATED:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group(
        "fake" if IS_SIMULATED else "nccl", store=dist.HashStore(), rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


def test_collectives_take_pending_tensors_and_views():
    x, gathered = ramp(4, 3).to(LAZY) * 2, torch.zeros(4, 3, device=LAZY)
    dist.all_reduce(x)
    dist.all_reduce(x[:, 1], async_op=True).wait()
    dist.broadcast(x, 0)
    dist.all_gather_into_tensor(gathered, x + 1)
    assert_same([x, gathered], [ramp(4, 3) * 2, ramp(4, 3) * 2 + 1])


@pytest.mark.skipif(IS_SIMULATED, reason="the fake group sends nothing")
def test_a_batch_of_sends_keeps_its_copies():
    sent = [ramp(1000).to(LAZY) * i for i in range(4)]
    received = torch.zeros(4, 1000, device=LAZY)
    calls = [dist.P2POp(dist.isend, each, 0) for each in sent]
    for work in dist.batch_isend_irecv(calls + [dist.P2POp(dist.irecv, x, 0) for x in received]):
        work.wait()
    assert_same(received, torch.stack([ramp(1000) * i for i in range(4)]))


def losses(device, wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    for _ in range(3):
        loss = model(ramp(5, 4).to(device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.parametrize(
    "wrap",
    [
        nn.parallel.DistributedDataParallel,
        lambda model: fully_shard(model, offload_policy=OffloadPolicy()),
        lambda model: fully_shard(model, offload_policy=CPUOffloadPolicy()),
    ],
    ids=["ddp", "fsdp", "fsdp_with_offload"],
)
def test_training_gives_eagers_losses(wrap):
    assert_same([*losses(LAZY, wrap)], [*losses("cpu", lambda x: x)], rtol=1e-4, atol=1e-4)


def test_a_checkpoint_is_saved_and_loaded(tmp_path):
    dcp.save({"x": ramp(3).to(LAZY) + 1}, checkpoint_id=tmp_path, no_dist=True)
    state = {"x": torch.zeros(3, device=LAZY)}
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert_same(state["x"], ramp(3) + 1)
