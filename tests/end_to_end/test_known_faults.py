"""Faults that other lazy tensor systems have been reported to have, each as a small program."""

import copy
import gc
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import LAZY, CheckingBackend, assert_matches_eager, count, ramp, use
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_lazy import mark_step
from torch_lazy.trace.storage.buffer import buffer_of

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def a_view_and_its_base_stay_linked_across_steps(device):
    grid = ramp(3, 2).to(device)
    column = grid[:, 1]
    mark_step()
    column[2] = 40
    mark_step()
    snapshot = grid + 0
    grid -= 1
    return snapshot, grid, column


@program
def as_strided_starts_at_the_views_offset(device):
    suffix = ramp(10).to(device)[4:]
    mark_step()
    return (
        suffix.storage_offset(),
        suffix.as_strided((2, 3), (1, 2)) + 0,
        suffix.as_strided((4,), (2,), 0) + 0,
    )


@program
def a_write_through_a_broadcast_changes_one_element(device):
    base = ramp(3, 1).to(device)
    wide = base.expand(3, 5)
    wide[1, 4] = 8
    mark_step()
    return base, wide * 1


@program
def a_long_lived_view_is_written_each_step(device):
    log = torch.zeros(3, 3, device=device)
    middle = log.flatten()[2:7]
    for step in range(6):
        middle.copy_((ramp(5) * step).to(device))
        mark_step()
    return log


@program
def assigning_data_leaves_old_views_on_the_old_memory(device):
    x = ramp(5).to(device)
    head = x[:3]
    x.data.neg_()
    x.data = x * 10
    mark_step()
    return x, head


@program
def tied_weights_stay_tied(device):
    embed, unembed = nn.Embedding(6, 2), nn.Linear(2, 6)
    unembed.weight = embed.weight
    model = nn.Sequential(embed, unembed).to(device)
    tokens = torch.tensor([5, 1, 1], device=device)
    F.cross_entropy(model(tokens), tokens).backward()
    mark_step()
    return embed.weight is unembed.weight, [p.grad for p in model.parameters()]


@program
def a_deep_copy_is_independent(device):
    model = nn.Linear(3, 1).to(device).requires_grad_(False)
    model.weight.exp_()
    clone = copy.deepcopy(model)
    model.weight.zero_()
    mark_step()
    return model.state_dict(), clone.state_dict()


@program
def wiring_is_part_of_the_graph(device):
    results = []
    for order in ("abc", "cab", "bca", "aac"):
        tensors = {name: (ramp(2) + 4 + i).to(device) for i, name in enumerate("abc")}
        first_met = [x.abs() for x in tensors.values()]
        x, y, z = map(tensors.get, order)
        results.append((first_met, x / y - z))
        mark_step()
    return results


@program
def a_read_of_an_updated_tensor_spares_what_needs_its_old_value(device):
    x = ramp(3).to(device)
    old_doubled = x * 2
    x.add_(10)
    return x.cpu(), old_doubled


@program
def gradients_accumulate(device, after_step=lambda weight: None):
    weight = ramp(2, 2).to(device).requires_grad_()
    for step in range(8):
        (weight @ (ramp(2) + step).to(device)).sin().sum().backward()
        mark_step()
        if step % 4 == 3:
            weight.data.mul_(0.5).add_(weight.grad, alpha=-0.2)
            weight.grad.zero_()
            mark_step()
        after_step(weight)
    return weight


@program
def checkpointing_replays_the_dropout_mask(device):
    results = []
    for reentrant in (False, True):
        x = ramp(40).to(device).requires_grad_()
        y = checkpoint(nn.Dropout(0.25), x, use_reentrant=reentrant)
        mark_step()
        y.sum().backward()
        results += [y, x.grad]
    return results


@program
def manual_seed_restarts_the_draws(device):
    draws = []
    for seed in (3, 4, 3):
        torch.manual_seed(seed)
        draws.append(torch.randn(5, device=device))
    mark_step()
    return draws


@program
def python_scalars_promote_as_in_eager(device):
    whole, short = torch.arange(1, 4, device=device), ramp(3, dtype=torch.bfloat16).to(device)
    return 1.5**whole, whole**1.5, whole * 0.5, short**2.0, short + 0.25, (whole > 1) + 1


@program
def a_cpu_scalar_tensor_is_read_at_the_call(device):
    scale, x = torch.tensor(2.0), ramp(3).to(device)
    results = scale / x, scale - x, x * scale
    scale.zero_()
    return results


@program
def a_negative_embedding_index_raises(device):
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([1, -2], device=device), ramp(4, 2).to(device)).tolist()
    return ramp(3).to(device) + 1


@program
def autocast_passes_through_batch_norm(device):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Linear(3, 2)).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        y = model(ramp(4, 2, 4).to(device))
    mark_step()
    return y, model[1].running_var.dtype


@program
def inference_mode_takes_views_of_normal_tensors(device):
    layer, x = nn.Linear(2, 3).to(device), ramp(3, 2, 2).to(device)
    with torch.inference_mode():
        y = layer(x[2]) * layer.weight.t()[1]
        y[1].fill_(1)
        mark_step()
    return y.is_inference(), y.t().is_inference(), y + 0


@program
def scalars_pass_through_zero_and_one(device, after_step=lambda: None):
    model = nn.Linear(2, 2).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.01, 0.001), weight_decay=0.1)
    for rate in (0.1, 0.1, 0.0, 1.0, 1e-12, 0.3):
        optimizer.param_groups[0]["lr"] = rate
        model(ramp(3, 2).to(device)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        mark_step()
        after_step()
    return model.state_dict()


@program
def an_index_moves(device):
    cache, stream = torch.ones(3, 9, device=device), ramp(3, 12).to(device)
    mark_step()
    for t in range(1, 9):
        cache[:, t] = cache[:, t - 1] + stream[:, t : t + 2].mean(1)
        mark_step()
    return cache


@program
def garbage_waits_for_the_collector(device, collect_on=(1, 2, 5)):
    x = ramp(3).to(device)
    for step in range(6):
        cycle = [x.tanh()]
        cycle.append(cycle)
        del cycle
        if step in collect_on:
            gc.collect(0)
        x = x * 0.5
        mark_step()
    return x


@program
def the_loss_is_logged_before_backward(device):
    weight, logged = ramp(2, 2).to(device).requires_grad_(), []
    for _ in range(3):
        loss = weight.mm(weight).sigmoid().sum()
        logged.append(loss.item())
        weight.data -= torch.autograd.grad(loss, weight)[0]
        mark_step()
        repr(weight)
    return logged, weight


@program
def storage_addresses_tell_shared_tensors(device):
    x = ramp(5).to(device).neg()
    y = x.neg()
    mark_step()
    addresses = [each.untyped_storage().data_ptr() for each in (x, x[3:], y)]
    return [each == addresses[0] for each in addresses], x.untyped_storage().nbytes()


@program
def a_loader_thread_uploads_during_cuts(device):
    loaded = []
    loader = threading.Thread(
        target=lambda: loaded.extend((ramp(2, 2) * i).to(device).t() for i in range(10))
    )
    x = ramp(2).to(device)
    loader.start()
    for _ in range(10):
        x = x.cos()
        mark_step()
    loader.join()
    return x, torch.cat(loaded)


def is_slow(name, backend_name):
    """Inductor takes seconds for each graph. Only writes, checks and casts ask much of it."""
    return backend_name == "inductor" and not re.search("writ|view|updated|raises|autocast", name)


@pytest.mark.parametrize(
    ("name", "backend_name"),
    [
        pytest.param(name, each, marks=[pytest.mark.slow] * is_slow(name, each))
        for name in PROGRAMS
        for each in ("interpreter", "checking", "torchscript", "xla", "inductor")
    ],
)
def test_program_matches_eager(name, backend_name):
    use(backend_name)
    # Compilers round 16-bit products at other places than eager does.
    loose = {"rtol": 0.03, "atol": 0.03} if name.startswith("autocast") else {}
    assert_matches_eager(PROGRAMS[name], **loose)


def test_writes_through_a_long_lived_view_do_not_grow_the_graph():
    use("checking")
    a_long_lived_view_is_written_each_step(LAZY)
    assert count("UncachedCompile") == count("BackendCompile") == 2


def test_accumulating_copies_neither_weights_nor_gradients(every_backend):
    seen = set()
    gradients_accumulate(
        LAZY, lambda w: seen.add(tuple(buffer_of(x).data.data_ptr() for x in (w, w.grad)))
    )
    assert len(seen) == 1


def test_zero_and_one_compile_nothing_once_the_optimizer_has_state():
    use("checking")
    compiles = []
    scalars_pass_through_zero_and_one(LAZY, lambda: compiles.append(count("BackendCompile")))
    assert compiles == [1, 2, 2, 2, 2, 2]


def test_a_moving_index_costs_one_more_compile():
    use("checking")
    an_index_moves(LAZY)
    assert (count("UncachedCompile"), count("BackendCompile")) == (2, 3)


@pytest.mark.parametrize("collect_on", [(), (0,), (1, 3), range(6)])
def test_the_collector_does_not_change_the_graph(collect_on):
    use("checking")
    garbage_waits_for_the_collector(LAZY, collect_on)
    assert (count("UncachedCompile"), count("BackendCompile")) == (1, 1)
    assert len(CheckingBackend.graphs[0].outputs) == 1


def test_logging_computes_nothing_twice_and_repr_compiles_nothing():
    use("checking")
    the_loss_is_logged_before_backward(LAZY)
    forward, backward = ([node.op for node in graph.nodes] for graph in CheckingBackend.graphs)
    assert (
        forward.count(torch.ops.aten.mm.default),
        backward.count(torch.ops.aten.mm.default),
    ) == (1, 2)
    assert count("ExecuteCompiled") == 6
