"""Whole training steps through Inductor's Triton kernels, on a real or a simulated GPU."""

import dataclasses
import functools
import os
import re
import sys
import types

import pytest
import torch
from helpers import LAZY, SUPPORT, assert_same, count, fallbacks, ramp, use
from models import bert, conv_net, llama, training_losses
from torch._inductor.fx_passes import pad_mm

import torch_lazy
from torch_lazy.backends.inductor import backend
from torch_lazy.backends.inductor.cuda.early_results import HOOK
from torch_lazy.backends.inductor.cuda.executable import Module
from torch_lazy.graph import Device
from torch_lazy.memory import graph_pool, hardware
from torch_lazy.runtime import cuts, regions

CLOSE = {"rtol": 1e-3, "atol": 1e-3}
IS_SIMULATED = "simulated_gpu" in sys.modules


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """Each graph that this process compiles, with its module."""
    torch.backends.cudnn.allow_tf32 = False
    use("inductor")
    torch.empty(0).to(LAZY)
    made, stock = [], backend._build
    monkeypatch.setattr(backend, "_build", lambda x: made.append((x, stock(x))) or made[-1][1])
    yield made
    assert not fallbacks()


@pytest.fixture
def in_the_background(monkeypatch, tmp_path):
    """With the default settings, so in a worker."""
    use("inductor", "background")
    torch_lazy.config.check = "first"
    monkeypatch.setattr(backend, "_build", STOCK_BUILD)
    if IS_SIMULATED:
        (tmp_path / "sitecustomize.py").write_text("import simulated_triton")
        paths = tmp_path, SUPPORT, os.environ.get("PYTHONPATH")
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, filter(None, paths))))


def losses_after_compiles(model, steps):
    for step, loss in enumerate(training_losses(model, LAZY, steps)):
        yield loss
        if step == 2:
            torch_lazy.wait_compiles()
            assert count("BackendCompile")
            torch_lazy.metrics.reset()
    assert count("ExecuteCompiled") == steps - 3 and not count("ExecuteInterpreted")


def test_a_transformer_trains_as_on_the_cpu_and_is_replayed(in_the_background):
    model = functools.partial(llama, layers=1)
    losses = list(losses_after_compiles(model, 9))
    assert_same(losses, list(training_losses(model, "cpu", 9)), **CLOSE)
    assert graph_pool.holders


def test_dropout_and_masks_give_the_interpreters_losses_and_are_replayed(compiled):
    model = functools.partial(bert, layers=1)
    losses = list(training_losses(model, LAZY, 6))
    assert not count("ExecuteInterpreted") and graph_pool.holders
    assert compiled[-1][1].source.count(f"{HOOK}(") == 2
    use("interpreter")
    assert_same(losses, list(training_losses(model, LAZY, 6)), **CLOSE)


@pytest.mark.parametrize("sizes", [(256, 256, 257), (259, 258, 256)])
def test_a_matmul_of_odd_sizes_is_padded(sizes, compiled):
    def results(device, dtype):
        x, *parameters = (
            ramp(*shape).half().div(16).to(device, dtype).requires_grad_()
            for shape in (sizes[:2], sizes[:0:-1], sizes[2:])
        )
        y = torch.nn.functional.linear(x, *parameters)
        return [each.float() for each in (y, *torch.autograd.grad(y, (x, *parameters), y.cos()))]

    assert_same(results(LAZY, torch.float16), results("cpu", torch.float32), rtol=0.02, atol=0.05)
    assert "constant_pad_nd" in compiled[-1][1].source


def test_a_compile_times_no_matmul(monkeypatch):
    """Inductor would for this one, whose sizes are odd and whose dtype our own padding leaves."""
    timed = []
    monkeypatch.setattr(pad_mm, "is_mm_compute_bound", lambda *sizes: timed.append(sizes))
    x = ramp(257, 257).sin()
    assert_same(x.to(LAZY) @ x.cos().to(LAZY), x @ x.cos(), **CLOSE)
    assert count("BackendCompile") and not timed


def test_a_recurrent_layer_is_compiled_for_any_length(compiled):
    def gradients(device):
        torch.manual_seed(0)
        layer = torch.nn.GRU(3, 4, 2, batch_first=True).to(device)
        for length in (5, 6, 7, 9, 11, 10, 13):
            layer(ramp(2, length, 3).sin().to(device))[0].sin().sum().backward()
            torch_lazy.mark_step()
        return [each.grad for each in layer.parameters()]

    assert_same(gradients(LAZY), gradients("cpu"), **CLOSE)
    assert compiled[-1][0].symbols and len(compiled) <= 4 and not count("ExecuteInterpreted")


def test_a_convolutional_net_is_channels_last_both_ways(compiled, monkeypatch):
    losses = list(training_losses(conv_net, LAZY, 3))
    assert_same(losses, list(training_losses(conv_net, "cpu", 3)), **CLOSE)
    source = compiled[-1][1].source
    forward = re.findall(r"(?m)^ *buf\d+ = .*\.convolution\((\w+),", source)
    backward = re.findall(r"(?m)^ *buf\d+ = .*\.convolution_backward\S*?\((\w+), (\w+),", source)
    assert len(forward) == 2
    assert [saved for _, saved in backward] == forward[::-1], "an activation is stored twice"
    for name in [*forward, *(gradient for gradient, _ in backward)]:
        while reuse := re.search(rf"(?m)^ *{name} = (buf\d+)\b", source):
            name = reuse[1]
        made = re.search(rf"(?m)^ *({name} = (empty|reinterpret)|assert_\w+\({name},).*", source)[0]
        assert re.search(r"\), \(\d+, 1, \d+, \d+\)", made), made


@pytest.mark.parametrize(
    ("name", "is_bridged"), [("bert", False), ("bert", True), ("conv_net", False)]
)
def test_a_step_under_autocast_gives_the_interpreters_losses(name, is_bridged):
    def under_autocast():
        model, next_batch = bert(layers=1) if name == "bert" else conv_net()
        forward = torch.compile(model.forward, backend="lazy") if is_bridged else model.forward
        model.forward = torch.autocast("lazy", torch.bfloat16)(forward)
        return model, next_batch

    losses = list(training_losses(under_autocast, LAZY, 5))
    assert not count("ExecuteInterpreted") and count("CudaGraphReplay")
    assert bool(count("BridgeEntry")) is is_bridged
    use("interpreter")
    assert_same(losses, list(training_losses(under_autocast, LAZY, 5)), rtol=0.01, atol=0.01)


def test_regions_give_the_cpus_losses(in_the_background, monkeypatch):
    """A GPU compiles whole steps, so this has to ask for them."""
    monkeypatch.setattr(regions, "hardware", types.SimpleNamespace(on_gpu=False))
    model = functools.partial(llama, layers=8)
    losses = list(losses_after_compiles(model, 5))
    assert any(each.schedule for each in cuts.cache.entries())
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
