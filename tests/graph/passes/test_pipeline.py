"""A backend's passes can be printed and turned off."""

import re

import pytest
import torch
from helpers import LAZY, CheckingBackend, assert_same, count, ramp, use

import torch_lazy
from torch_lazy import config
from torch_lazy.backends import settings
from torch_lazy.backends.inductor import backend as inductor


@pytest.fixture(autouse=True)
def inductors_passes_without_its_compiler(fresh_device):
    class Rewriting(CheckingBackend):
        def compile(self, graph):
            return super().compile(inductor._rewritten(graph))

    torch_lazy.register_backend("rewriting", Rewriting)
    use("rewriting")


def rows_multiplied():
    x, weight = ramp(8, 4).double(), ramp(4, 4).double()
    assert_same((x.to(LAZY) @ weight.to(LAZY))[:2] + 1, (x @ weight)[:2] + 1)
    (matmul,) = (x for x in CheckingBackend.graphs[-1].nodes if x.op is torch.ops.aten.mm.default)
    return matmul.results.shape[0]


def test_turning_a_pass_off_compiles_again_without_it(monkeypatch):
    assert rows_multiplied() == 2
    monkeypatch.setattr(config, "skip_passes", "sums, narrowing")
    assert config.skip_passes == ("narrowing", "sums")
    assert rows_multiplied() == 8 and count("BackendCompile") == 2


def test_a_worker_is_told_which_passes_to_skip(monkeypatch):
    monkeypatch.setattr(config, "skip_passes", ["stencils"])
    users = settings.of_this_compile()
    config.skip_passes = ()
    users.apply()
    assert config.skip_passes == ("stencils",)


@pytest.mark.parametrize("name", ["narowing", "workarounds", None])
def test_only_an_optimisation_can_be_turned_off(name):
    with pytest.raises(ValueError, match=r"not a valid skip_passes.*choose from 'narrowing'"):
        config.skip_passes = name
    assert config.skip_passes == ()


def test_the_graph_is_printed_after_each_pass_that_runs(monkeypatch, capsys):
    monkeypatch.setattr(config, "print_passes", True)
    monkeypatch.setattr(config, "skip_passes", "sums")
    rows_multiplied()
    _, *parts = re.split(r"# After (\w+)\n", capsys.readouterr().err)
    graphs = dict(zip(parts[::2], parts[1::2], strict=True))
    wanted = ["lowering", *inductor.OPTIMISATIONS, "workarounds"]
    assert [*graphs] == [name for name in wanted if name != "sums"]
    assert "[8, 4] = aten.mm" in graphs["lowering"] and "[2, 4] = aten.mm" in graphs["narrowing"]
