"""Whole training steps through Inductor's Triton kernels, on a real or a simulated GPU."""

import dataclasses
import functools
import re
import sys
import types

import pytest
import torch
from helpers import LAZY, assert_same, count, fallbacks, ramp, use
from models import bert, conv_net, llama, training_losses

import torch_lazy
from torch_lazy.backends.inductor import backend
from torch_lazy.backends.inductor.cuda.executable import Module
from torch_lazy.graph import Device
from torch_lazy.memory import graph_pool, hardware
from torch_lazy.runtime import regions
from torch_lazy.runtime.compile import build

CLOSE = {"rtol": 1e-3, "atol": 1e-3}
IS_SIMULATED = "simulated_gpu" in sys.modules


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """Each graph that this process compiles, with its module."""
    torch.backends.cudnn.allow_tf32 = False
    use("inductor")
    torch.empty(0).to(LAZY)
    made, stock = [], backend._build
    if IS_SIMULATED:  # A worker would not have the simulation.
        monkeypatch.setattr(build, "_ask_worker", lambda *_: None)
        monkeypatch.setattr(backend, "_in_a_safe_place", lambda work, graph: work(graph))
    monkeypatch.setattr(backend, "_build", lambda x: made.append((x, stock(x))) or made[-1][1])
    yield made
    assert not fallbacks()


def test_a_transformer_trains_as_on_the_cpu_and_is_replayed():
    model = functools.partial(llama, layers=1)
    losses = list(training_losses(model, LAZY, 6))
    assert_same(losses, list(training_losses(model, "cpu", 6)), **CLOSE)
    assert not count("ExecuteInterpreted") and graph_pool.holders


def test_dropout_and_masks_give_the_interpreters_losses():
    model = functools.partial(bert, layers=1)
    losses = list(training_losses(model, LAZY, 3))
    assert not count("ExecuteInterpreted")
    use("interpreter")
    assert_same(losses, list(training_losses(model, LAZY, 3)), **CLOSE)


def test_a_convolutional_net_is_channels_last_both_ways(compiled, monkeypatch):
    losses = list(training_losses(conv_net, LAZY, 3))
    assert_same(losses, list(training_losses(conv_net, "cpu", 3)), **CLOSE)
    lines = compiled[-1][1].source.splitlines()
    calls = [x for x in lines if re.match(r"\s*buf\d+ = .*\.convolution(_backward)?[.(]", x)]
    assert len(calls) == 4
    for call in calls:
        name = re.search(r"\((buf\d+),", call)[1]
        made = next(x for x in lines if re.match(rf"\s*{name} = ", x) or f"stride({name}," in x)
        assert "reuse" in made or re.search(r"\), \(\d+, 1, \d+, \d+\)", made), made


def test_regions_give_the_cpus_losses(monkeypatch):
    """A GPU compiles whole steps, so this has to ask for them."""
    monkeypatch.setattr(regions, "hardware", types.SimpleNamespace(on_gpu=False))
    monkeypatch.setattr(backend, "_build", backend._build if IS_SIMULATED else STOCK_BUILD)
    torch_lazy.config.compile = "background"
    model, losses = functools.partial(llama, layers=8), []
    for step, loss in enumerate(training_losses(model, LAZY, 5)):
        losses.append(loss)
        if step == 2:
            torch_lazy.wait_compiles()
            assert count("BackendCompile") > 2
            torch_lazy.metrics.reset()
    assert count("ExecuteCompiled") and not count("ExecuteInterpreted")
    assert_same(losses, list(training_losses(model, "cpu", 5)), **CLOSE)


@pytest.mark.parametrize("name", ["llama", "conv_net"])
def test_symbolic_sizes_give_the_cpus_losses(name, compiled):
    def changing():
        model = llama(layers=1)[0] if name == "llama" else conv_net()[0]
        sizes = iter([5, 6, 7, 9, 11, 10, 13])

        def next_batch():
            size = next(sizes)
            if name == "llama":
                return dict.fromkeys(["input_ids", "labels"], torch.randint(96, (2, size)))
            return {"images": torch.randn(size, 3, 8, 8), "labels": torch.randint(10, (size,))}

        return model, next_batch

    losses = list(training_losses(changing, LAZY, 7))
    assert_same(losses, list(training_losses(changing, "cpu", 7)), **CLOSE)
    assert compiled[-1][0].symbols


def test_a_modules_source_moves_to_another_gpu(compiled):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    x = ramp(4, 4).to(LAZY)
    (x @ x + torch.arange(4, device=LAZY)).sum().item()
    (graph, built), other = compiled[0], 1 - hardware.device.index
    code = backend._generate(dataclasses.replace(graph, device=Device("cuda", other)))
    wanted = dataclasses.replace(built, source=code.source)
    assert code_in(built, other) == code_in(wanted, other) == code_in(wanted, None)


def code_in(module: Module, ordinal):
    source = module.source if ordinal is None else module.on_gpu(ordinal)
    return [line for line in source.splitlines() if not line.lstrip().startswith("#")]


STOCK_BUILD = backend._build
