"""`export`, in both formats."""

import contextlib
import copy
import os

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import CPU, LAZY, assert_same, ramp, run_script
from models import bert, conv_net
from torch import nn

import torch_lazy
from torch_lazy import export

FORMATS = "torch", "stablehlo"


@pytest.fixture(autouse=True)
def with_64_bits():
    with jax.enable_x64(True):
        yield


def as_function(exported):
    """From tensors to tensors, keeping its state from call to call."""
    if isinstance(exported, torch.export.ExportedProgram):
        return exported.module()
    state = exported.state

    def call(*args, **kwargs):
        args, kwargs = jax.tree.map(torch.Tensor.numpy, (args, kwargs))
        if state:
            results, new_state = exported.call(state, *args, **kwargs)
            state.update(new_state)
        else:
            results = exported.call(*args, **kwargs)
        return jax.tree.map(lambda x: torch.from_numpy(np.array(x)), results)

    return call


def training(device, **options):
    torch.manual_seed(0)
    model, next_batch = conv_net()
    optimizer = torch.optim.AdamW(model.to(device).parameters(), eps=1e-3, **options)

    def step(images, labels):
        loss = model(images, labels)["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch_lazy.mark_step()
        return loss.detach()

    return step, model, optimizer, [(*next_batch().values(),) for _ in range(4)]


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_with_a_mask_gives_eagers_results_for_other_inputs(format):
    model, next_batch = bert(layers=1)
    lazy = copy.deepcopy(model.eval()).to(LAZY)
    exported = export(lazy, (), {name: x.to(LAZY) for name, x in next_batch().items()}, format)
    batch = next_batch()
    assert_same(as_function(exported)(**batch)["logits"], model(**batch).logits)
    if format == "torch":
        assert_same({x: exported.state_dict[x] for x in model.state_dict()}, {**model.state_dict()})


@pytest.mark.parametrize(
    ("format", "option"), [("torch", "capturable"), ("stablehlo", "fused")], ids=FORMATS
)
def test_a_training_step_goes_on_as_eager_does_and_export_changes_nothing(format, option):
    step, _, _, batches = training(CPU)
    wanted = [step(*batch) for batch in batches]
    step, model, optimizer, _ = training(LAZY, **{option: True})
    step(*(x.to(LAZY) for x in batches[0]))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    run = as_function(export(step, batches[1], format=format))
    assert_same((model.state_dict(), optimizer.state_dict()["state"]), before, atol=0, rtol=0)
    assert_same([run(*batch) for batch in batches[1:]], wanted[1:])
    assert_same(step(*(x.to(LAZY) for x in batches[1])), wanted[1])


@pytest.mark.parametrize("format", FORMATS)
def test_random_numbers_stay_random(format):
    def noisy(x):
        return F.dropout(x), torch.randn_like(x)

    generator = torch.get_rng_state()
    run, x = as_function(export(noisy, (torch.ones(500),), format=format)), torch.ones(500)
    assert torch.equal(generator, torch.get_rng_state())
    first, second = run(x), run(x)
    assert not any(map(torch.equal, first, second)) and 0.8 < first[0].mean() < 1.2
    if format == "torch":
        torch.set_rng_state(generator)
        assert_same(first, noisy(x))


def test_writes_to_arguments_and_state_are_mutations_and_a_bad_index_raises():
    total, lstm = torch.zeros(3, device=LAZY), nn.LSTM(3, 3)
    lazy_lstm = copy.deepcopy(lstm).to(LAZY)

    def add_row(table, index):
        total.add_(table[index].sum(0))
        table[0].zero_()
        return {"total": total, "last": lazy_lstm(table)[0], "rows": 2}

    exported = export(add_row, (ramp(2, 3), torch.tensor([1])))
    signature = exported.run_decompositions({}).graph_signature
    assert len(signature.buffers_to_mutate) == len(signature.user_inputs_to_mutate) == 1
    run, table = exported.module(), ramp(2, 3)
    run(table, torch.tensor([1]))
    wanted = {"total": 2 * table[1], "last": lstm(table)[0], "rows": 2}
    assert_same(run(table, torch.tensor([1])), wanted)
    assert not table[0].any() and not total.any()
    with pytest.raises(RuntimeError, match="out of range"):
        run(table, torch.tensor([2]))


@pytest.mark.parametrize(
    "read",
    [
        lambda x, w: x * w.sum().item(),
        lambda x, w: x * w[0].item(),
        lambda x, w: x.cpu(),
        lambda x, w: w.add_(1)[x > 0],
        lambda x, w: x.nonzero(),
    ],
)
def test_a_read_is_refused_with_its_line_and_nothing_is_lost(read):
    weight = ramp(3).to(LAZY) * 2
    with pytest.raises(RuntimeError, match=rf"py:{read.__code__.co_firstlineno}, it reads"):
        export(lambda x: read(x, weight), (ramp(3),))
    assert_same(weight + 1, ramp(3) * 2 + 1)


@pytest.mark.parametrize(
    ("options", "steps", "words"),
    [({}, 1, "keeps its 'step'.*capturable=True"), ({"fused": True}, 0, "one real step first")],
)
def test_an_optimizer_with_python_state_is_refused_and_left_as_it_was(options, steps, words):
    step, model, optimizer, batches = training(LAZY, **options)
    for batch in batches[:steps]:
        step(*(x.to(LAZY) for x in batch))
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(RuntimeError, match=rf"test_export.py:\d+, AdamW.*{words}"):
        export(step, batches[1])
    assert_same(optimizer.state_dict()["state"], before)
    assert all(each.grad is None for each in model.parameters())


def test_what_else_would_be_frozen_is_refused():
    layer = nn.BatchNorm1d(3).to(LAZY)
    optimizer = torch.optim.SGD(layer.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def replace(x):
        layer.running_mean = layer.running_mean + x

    for function, format, words in [
        (replace, "torch", "running_mean is replaced"),
        (lambda x: (optimizer.step(), schedule.step()), "torch", "'lr' is replaced"),
        (lambda x: x + torch.rand(3).to(LAZY), "torch", "draws random numbers on the CPU"),
        (lambda x: x[torch.randperm(3, device=LAZY)], "stablehlo", "randperm"),
        (lambda x: x.add_(1), "stablehlo", "writes to an argument"),
        (
            lambda x: torch.special.airy_ai(x),
            "stablehlo",
            "XLA cannot compile its aten.special_airy",
        ),
        (lambda x: object(), "torch", "returns a object"),
        (torch.sin, "onnx", "not a format"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
            export(function, (ramp(3),), format=format)
    assert not layer.running_mean.any() and optimizer.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize("holder", ["data", "attribute", "dictionary"])
def test_state_that_is_replaced_is_refused_and_put_back(holder):
    layer = nn.Linear(3, 3).to(LAZY)
    layer.hidden, table = ramp(3).to(LAZY), {"mean": ramp(3).to(LAZY)}
    bias = layer.bias.cpu()

    def step(x):
        if holder == "data":
            layer.bias.data = layer.bias.data - x
        elif holder == "attribute":
            layer.hidden = layer.hidden + x
        else:
            table["mean"] = table["mean"] / 2 + x

    with pytest.raises(RuntimeError, match=r"test_export.py:\d+, .*update it in place"):
        export(step, (ramp(3) + 1,))
    assert_same([layer.bias, layer.hidden, table["mean"]], [bias, ramp(3), ramp(3)])


def test_a_schedule_on_a_lazy_rate_is_refused_and_put_back():
    weight = nn.Parameter(ramp(3).to(LAZY))
    optimizer = torch.optim.SGD([weight], lr=torch.tensor(0.5).to(LAZY))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.step()
    with pytest.raises(RuntimeError, match="StepLR counts its steps"):
        export(lambda x: schedule.step(), (ramp(3),))
    assert schedule.last_epoch == 0
    assert schedule.get_last_lr()[0].item() == optimizer.param_groups[0]["lr"].item() == 0.5


@pytest.mark.parametrize("is_refused", [False, True])
def test_results_that_the_call_keeps_have_a_real_calls_values(is_refused):
    def keep(x):
        noise = torch.rand(3, device=x.device)
        kept.extend([x.cos(), torch.ones(3).to(x.device).add_(x), x + noise])
        return x.sum().item() if is_refused else x

    kept = []
    torch.manual_seed(0)
    with pytest.raises(RuntimeError, match="it reads") if is_refused else contextlib.nullcontext():
        export(keep, (ramp(3),))
    keep(ramp(3))
    assert_same(kept[:3], kept[3:])


def test_a_modules_cache_is_put_back_with_its_length():
    class Rotary(nn.Module):
        length, table = 0, None

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.table = len(x), torch.arange(len(x), device=x.device).cos()
            return x * self.table

    model, wanted = Rotary(), Rotary()(ramp(3))
    assert_same(export(model, (ramp(3),)).module()(ramp(3)), wanted)
    assert_same(model(ramp(3).to(LAZY)), wanted)


def run_elsewhere(exported, batches, folder):
    """The first result for each batch, from a process that cannot import torch_lazy."""
    torch.save(batches, folder / "batches")
    if isinstance(exported, torch.export.ExportedProgram):
        torch.export.save(exported, folder / "program.pt2")
        source = """
        run = torch.export.load("program.pt2").module()
        results = [run(*batch) for batch in batches]"""
    else:
        (folder / "program").write_bytes(exported.serialize())
        np.savez(folder / "state", **exported.state)
        source = """
        import jax, numpy as np
        jax.config.update("jax_enable_x64", True)
        run = jax.export.deserialize(bytearray(open("program", "rb").read())).call
        state, results = dict(np.load("state.npz")), []
        for batch in batches:
            batch = [x.numpy() for x in batch]
            result, state = run(state, *batch) if state else (run(*batch), state)
            results.append(torch.tensor(np.array(result)))"""
    run_script(f"""
        import os, sys, torch
        sys.modules["torch_lazy"] = None
        os.chdir({str(folder)!r})
        batches = torch.load("batches"){source}
        torch.save(results, "results")
    """)
    return torch.load(folder / "results")


@pytest.mark.parametrize("format", FORMATS)
def test_a_step_runs_where_torch_lazy_is_not_installed(format, tmp_path):
    weight = ramp(3).to(LAZY).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.5)

    def step(x):
        optimizer.zero_grad()
        (loss := weight @ x).backward()
        optimizer.step()
        return loss

    x = torch.ones(3)
    results = run_elsewhere(export(step, (x,), format=format), [(x,)] * 2, tmp_path)
    assert_same(results, [ramp(3).sum(), ramp(3).sum() - 1.5])


@pytest.mark.slow
@pytest.mark.skipif(os.environ["HF_HUB_OFFLINE"] == "1", reason="set HF_HUB_OFFLINE=0")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "microsoft/resnet-18"])
def test_a_pretrained_model_runs_there_too(name, format, tmp_path):
    def batch():
        if "bert" in name:
            return torch.randint(1000, 9000, (2, 16)), (torch.rand(2, 16) < 0.8).long()
        return (torch.randn(1, 3, 224, 224),)

    model, batches = transformers.AutoModel.from_pretrained(name), [batch(), batch()]
    wanted = [model(*each).pooler_output for each in batches]
    model.to(LAZY)
    exported = export(lambda *x: model(*x).pooler_output, batch(), format=format)
    assert_same(run_elsewhere(exported, batches, tmp_path), wanted, atol=1e-4, rtol=1e-4)
