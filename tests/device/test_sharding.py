"""Sharding: on XLA in processes that have several devices, and on a third party's backend."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from helpers import INDUCTOR, LAZY, ROOT, assert_same, ramp, run_python, use

import torch_lazy

EXAMPLE = ROOT / "examples" / "sharded_llama.py"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("devices", "marks"),
    [(4, "not slow"), pytest.param(4, "slow", marks=slow), pytest.param(8, "", marks=slow)],
)
def test_on_xla(devices, marks):
    cases = Path(__file__).with_name("sharding_cases.py")
    options = {"preloaded": INDUCTOR, "JAX_NUM_CPU_DEVICES": str(devices)}
    run_python("-m", "pytest", "-q", "-m", marks, cases, **options)


@slow
@pytest.mark.parametrize(
    "options",
    ["--data 4", "--model 4", "--data 4 --shard-weights", "--data 2 --model 2 --layers 4"],
)
def test_two_processes_form_one_mesh_and_give_eagers_losses(options):
    example = runpy.run_path(str(EXAMPLE))
    model = example["make_model"](4 if "layers" in options else 2, "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    wanted = [example["train_step"](model, optimizer, x).item() for x in example["batches"](4)]
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--tee", "1"
    here = "--standalone", "--local-addr", "127.0.0.1"
    done = subprocess.run(
        [*torchrun, *here, EXAMPLE, "--steps", "4", *options.split()],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, capture_output=True, text=True, timeout=600,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-5000:]
    for rank in range(2):
        losses = re.findall(rf"{rank}\]:loss (\S+)", done.stdout)
        assert [*map(float, losses)] == pytest.approx(wanted, abs=2e-4)


class Held(NamedTuple):
    tensor: torch.Tensor
    sharding: torch_lazy.Sharding | None = None


class Pretending(torch_lazy.Backend):
    """It computes with whole tensors, and checks that they come labelled as the graph says."""

    def upload(self, tensor, device):
        return Held(tensor)

    def download(self, data):
        return data.tensor

    def open_mesh(self, size):
        assert size == 4

    def shard(self, data, sharding):
        return Held(data.tensor if isinstance(data, Held) else data, sharding)

    def sharding_of(self, data):
        return data.sharding

    def compile(self, graph):
        self.graph, module = graph, graph.to_fx()

        def run(*inputs):
            assert inputs[0].sharding == graph.input_shardings[0]
            outputs = module(*(each.tensor for each in inputs))
            pairs = zip(outputs, graph.output_shardings, strict=True)
            return [Held(tensor, sharding or graph.mesh) for tensor, sharding in pairs]

        return run


def test_a_third_partys_backend_takes_part(monkeypatch):
    monkeypatch.setattr(torch_lazy.runtime.sharding, "is_in_use", False)
    torch_lazy.register_backend("pretending", Pretending)
    use("pretending")
    mesh = torch_lazy.Mesh((2, 2), ("rows", "columns"))
    x = torch_lazy.mark_sharding(ramp(4, 6).to(LAZY), mesh, (None, "columns"))
    assert_same([x.exp_(), x.sin()], [ramp(4, 6).exp(), ramp(4, 6).exp().sin()])
    graph = torch_lazy.get_backend("pretending").graph
    wanted = torch_lazy.Sharding((2, 2), ("rows", "columns"), ((), ("columns",)))
    assert (graph.input_shardings, graph.output_shardings) == ((wanted,), (wanted, None))
