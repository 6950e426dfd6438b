"""Tests that start torchrun or a compiler, and so are slow: `make test-distributed`."""

import os
import subprocess
import sys

import pytest
import test_collectives
import test_distributed_training
import torch
from helpers import ROOT, assert_same
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

EXAMPLE = ROOT / "examples" / "distributed.py"
ENVIRONMENT = {
    "TORCH_LAZY_BACKEND": "interpreter",
    "GLOO_SOCKET_IFNAME": "lo",
    # Otherwise restarted ranks find the dead ones' addresses in torchrun's store.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}

# The example, but in its first attempt rank 1 is killed after its sixth update.
KILLED_ONCE = f"""
import itertools, os, runpy, signal
from torch.optim.optimizer import register_optimizer_step_post_hook

def die_in_time(*step, updates=itertools.count(1)):
    if next(updates) == 6:
        os.kill(os.getpid(), signal.SIGKILL)

if os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    register_optimizer_step_post_hook(die_in_time)
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def torchrun(script, folder, *options):
    """Gives the output, and the last checkpoint."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ("--steps=8", "--save-every=4", f"--checkpoints={folder}", *options)
    done = subprocess.run(
        [*launcher, "--max-restarts=1", script, *options],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    dcp_to_torch_save(folder / "8", folder / "last.pt")
    return done.stdout, torch.load(folder / "last.pt")


@pytest.mark.parametrize("options", [(), ("--fsdp",)], ids=["ddp", "fsdp"])
def test_torchrun_restarts_the_example_from_its_checkpoint(tmp_path, options):
    script = tmp_path / "killed_once.py"
    script.write_text(KILLED_ONCE)
    output, actual = torchrun(script, tmp_path / "lazy", *options)
    assert [x[-1] for x in output.splitlines() if "start after step" in x] == ["0", "4"]
    _, expected = torchrun(EXAMPLE, tmp_path / "cpu", "--device=cpu", *options)
    assert_same(dict(sorted(actual["model"].items())), dict(sorted(expected["model"].items())))


@pytest.mark.parametrize("backend", ["torchscript", "xla"])
@pytest.mark.parametrize("program", ["each_collective", "views", "point_to_point"])
def test_collectives_match_eager(ranks, program, backend):
    ranks.run(test_collectives.compare, program, backend=backend)


@pytest.mark.parametrize("backend", ["torchscript", "xla", "inductor"])
@pytest.mark.parametrize("program", ["ddp", "fsdp"])
def test_one_rank_compiles_while_the_other_interprets(ranks, program, backend):
    ranks.run(test_distributed_training.compare, program, "uneven", backend=backend)


@pytest.mark.parametrize("backend", ["xla", "inductor"])
def test_ddp_reaches_eagers_weights_in_regions(ranks, backend):
    ranks.run(test_distributed_training.compare_in_regions, backend)
