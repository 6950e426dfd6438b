"""`fused=True` optimizers and GradScaler."""

import pytest
import torch
from helpers import LAZY, assert_matches_eager, count, fallbacks, ramp, use
from torch import optim

import torch_lazy

OPTIMIZERS = [
    (optim.Adam, {}),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    (optim.AdamW, {"betas": (0.0, 0.9)}),
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    (optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
]
every_optimizer = pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)


def parameters(device, dtype=torch.float32):
    return [ramp(*shape, dtype=dtype).to(device).requires_grad_() for shape in [(3, 5), (4,), ()]]


def loss_of(params):
    return sum((p.float() - 0.3).square().sum() for p in params)


@every_optimizer
@pytest.mark.parametrize(
    ("dtype", "rate"), [(torch.float32, float), (torch.float64, torch.tensor), (torch.half, float)]
)
def test_fused_step_matches_eager(backend, kind, options, dtype, rate):
    def program(device):
        params = parameters(device, dtype)
        optimizer = kind(params, lr=rate(0.0625), fused=True, **options)
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(params).backward()
            optimizer.step()
            torch_lazy.mark_step()
        return params, optimizer.state_dict()["state"]

    assert_matches_eager(program, **({"atol": 4e-3, "rtol": 4e-3} if dtype is torch.half else {}))
    assert not fallbacks()


@every_optimizer
def test_schedule_makes_no_new_graph(kind, options):
    use("checking")
    params = parameters(LAZY)
    optimizer = kind(params, lr=0.1, fused=True, **options)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, [0, 0.5, 1, 1, 10, 0.3, 0, 0].__getitem__)
    for step in range(7):
        if step == 3:
            torch_lazy.metrics.reset()
        optimizer.zero_grad()
        loss_of(params).backward()
        optimizer.step()
        schedule.step()
        torch_lazy.mark_step()
    assert count("UncachedCompile") == count("BackendCompile") == 0


@pytest.mark.parametrize(
    ("kind", "options", "fused"), [(optim.Adam, {}, False), *((*each, True) for each in OPTIMIZERS)]
)
def test_grad_scaler_skips_overflows_and_grows(backend, kind, options, fused):
    def program(device):
        params = parameters(device)
        optimizer = kind(params, lr=0.1, fused=fused, **options)
        scaler = torch.amp.GradScaler(device.type, init_scale=8.0, growth_interval=2)
        scales = []
        for factor in (1.0, torch.inf, 1.0, 1.0, torch.nan, 1.0):
            optimizer.zero_grad()
            scaler.scale(loss_of(params) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [8, 4, 4, 8, 4, 4]
        return params, [p.grad for p in params], scaler.state_dict()

    assert_matches_eager(program)
    assert not fallbacks()


def test_compiler_keeps_the_check_for_overflow(every_backend):
    for bad in (1.0, torch.inf, -torch.inf, torch.nan):
        grads = [torch.tensor([4.0, bad]).to(LAZY), torch.empty(0).to(LAZY)]
        found, inverse_scale = torch.zeros(()).to(LAZY), torch.tensor(0.5).to(LAZY)
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, inverse_scale)
        assert (found.item(), grads[0].tolist()[0]) == (float(bad != 1.0), 2.0)
