"""PyTorch's modes, autograd and extension points, on the lazy device as on the CPU."""

import pytest
import torch
from helpers import LAZY, assert_matches_eager, assert_same, fallbacks, ramp
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_lazy


def mlp(device, *middle):
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), *middle, nn.Linear(5, 2)).to(device)


def grads(model):
    return [p.grad for p in model.parameters()]


def test_inference_mode(backend):
    def program(device):
        model, before = mlp(device), ramp(3, 4).to(device) * 2
        with torch.inference_mode():
            y = model(before)
            y[0].add_(1)
            uploaded = ramp(3, 2).to(device)
            torch_lazy.mark_step()
            z = y + uploaded
        assert z.is_inference() and uploaded.is_inference() and not before.is_inference()
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            z.add_(1)
        model(before.mul_(2)).sum().backward()
        return y, z * 2, grads(model)

    assert_matches_eager(program)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_replays_dropout(backend, reentrant):
    def program(device):
        model, x = mlp(device, nn.Dropout(0.5)), ramp(6, 4).to(device).requires_grad_()
        y = checkpoint(model, x, use_reentrant=reentrant)
        between = torch.rand(3, device=device)
        torch_lazy.mark_step()
        y.square().sum().backward()
        return y, between, torch.rand(3, device=device), x.grad, grads(model)

    assert_matches_eager(program)


def test_hooks(backend):
    def program(device):
        model, seen = mlp(device), []
        model[0].register_forward_pre_hook(lambda _, args: args[0] * 2)
        model[1].register_forward_hook(lambda _, args, y: seen.append(y.mean().item()))
        model[2].register_full_backward_hook(lambda _, to, given: seen.append(to[0].clone()))
        model[0].weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        model[0].bias.register_post_accumulate_grad_hook(lambda p: torch_lazy.mark_step())
        with torch.autograd.graph.save_on_cpu():
            y = model(ramp(3, 4).to(device))
        y.retain_grad()
        y.square().sum().backward()
        return seen, y.grad, grads(model)

    assert_matches_eager(program)


def test_training_goes_on_after_a_hook_raises(backend):
    def program(device):
        model, x = mlp(device), ramp(3, 4).to(device)
        handle = model[0].weight.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(x).sum().backward()
        handle.remove()
        model(x).sum().backward()
        return grads(model)

    assert_matches_eager(program)


def test_autograd_still_catches_its_errors():
    y = torch.ones(2, device=LAZY, requires_grad=True).exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    x = torch.zeros(2, device=LAZY, requires_grad=True)
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly():  # noqa: SIM117
        with pytest.raises(RuntimeError, match="returned nan"):
            (x.sqrt() * 0).sum().backward()


def test_double_backward(backend):
    def program(device):
        model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.LayerNorm(3), nn.SiLU()).to(device)
        x = ramp(2, 2, 4).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad, grads(model)

    assert_matches_eager(program, atol=1e-4, rtol=1e-4)


TRANSFORMS = {
    "grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "vmap": lambda f, x: func.vmap(f)(x),
    "vmap_of_grad": lambda f, x: func.vmap(func.grad(lambda x: f(x).sum()))(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).sum())(x[0]),
    "random_vmap": lambda f, x: func.vmap(lambda x: F.dropout(f(x)), randomness="different")(x),
    "functionalize": lambda f, x: func.functionalize(lambda x: f(x.clone().mul_(2)).t())(x),
    "batched_grad": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(backend, name):
    def program(device):
        model = mlp(device)

        def f(x):
            y = model(x * torch.arange(4, device=device) + torch.tensor([1.0], device=device))
            torch_lazy.mark_step()
            return y * y.new_ones(2)

        return TRANSFORMS[name](f, ramp(3, 4).to(device))

    assert_matches_eager(program)


def test_reading_a_value_inside_grad(backend):
    def f(x):
        return (x * x.sum().item() * x.cpu().to(x.device)).sum() + x[x > 0].sum()

    assert_matches_eager(lambda device: func.grad(f)(ramp(4).to(device)))


def test_per_sample_gradients(backend):
    def program(device):
        model = mlp(device)

        def loss(params, x, label):
            return F.cross_entropy(func.functional_call(model, params, x), label)

        batch = ramp(3, 4).to(device), torch.tensor([0, 1, 1], device=device)
        return func.vmap(func.grad(loss), (None, 0, 0))(dict(model.named_parameters()), *batch)

    assert_matches_eager(program)


def test_forward_mode(backend):
    def program(device):
        x = ramp(3, 4).to(device)
        with forward_ad.dual_level():
            y = mlp(device)(forward_ad.make_dual(x, x.sin()))
            y[0].mul_(x[0, :2])
            return tuple(forward_ad.unpack_dual(y))

    assert_matches_eager(program)


def test_channels_last(backend):
    def program(device):
        model = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2),
            nn.Upsample(scale_factor=2), nn.GroupNorm(2, 4),
        ).to(device, memory_format=torch.channels_last)  # fmt: skip
        y = model(ramp(2, 3, 4, 4).to(device, memory_format=torch.channels_last))
        (y * ramp(4).to(device)).sum().backward()
        return y, y.stride(), grads(model), [each.stride() for each in grads(model)]

    assert_matches_eager(program, atol=1e-4, rtol=1e-4)
    assert not fallbacks()


def test_default_device(backend):
    def program(device):
        torch.set_default_device(device)
        try:
            model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2), nn.Dropout(0.5))
            optimizer = torch.optim.Adam(model.parameters())
            y = model(torch.tensor([1, 2])) + torch.randn(2, 2) + torch.eye(2)[torch.randperm(2)]
            y.sum().backward()
            optimizer.step()
            torch_lazy.mark_step()
            assert y.device.type == torch.get_default_device().type == device.type
            return y, y[y > 0].tolist(), repr(y.detach().cpu()), list(model.parameters())
        finally:
            torch.set_default_device(None)

    assert_matches_eager(program)


def test_meta_module_materialises_on_the_device(backend):
    def program(device):
        with torch.device("meta"):
            layer = nn.Linear(3, 2)
        layer.to_empty(device=device).reset_parameters()
        late = nn.LazyLinear(2, device=device)
        return late(layer(ramp(2, 3).to(device)))

    assert_matches_eager(program)


def test_seed_gives_the_cpus_numbers(backend):
    def program(device):
        x = ramp(2, 3, 20).to(device)
        with torch.random.fork_rng(device_type="lazy" if device.type == "lazy" else "cuda"):
            forked = torch.rand(3, device=device)
        drawn = [
            torch.rand(3, device=device), F.dropout(x, 0.3), F.dropout(x.mT, 0.3, inplace=False),
            F.dropout1d(x), F.alpha_dropout(x, training=True), torch.randn_like(x),
            x.abs()[0].multinomial(2), torch.randint(9, (4,), device=device),
            x.sigmoid().bernoulli(), nn.init.trunc_normal_(x.clone()), F.gumbel_softmax(x),
            F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        ]  # fmt: skip
        torch.manual_seed(5)
        own = torch.randn(3, device=device, generator=torch.Generator().manual_seed(1))
        return forked, drawn, own, torch.rand(3, device=device), torch.get_rng_state()

    assert_matches_eager(program)


@torch.library.custom_op("stock_tests::cube", mutates_args=(), device_types="cpu")
def cube(x: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy() ** 3 * scale)


cube.register_fake(lambda x, scale: torch.empty_like(x))
cube.register_autograd(
    lambda context, grad: (grad * 3 * context.scale * context.saved_tensors[0] ** 2, None),
    setup_context=lambda ctx, inputs, output: (
        ctx.save_for_backward(inputs[0]),
        setattr(ctx, "scale", inputs[1]),
    ),
)


@torch.library.custom_op("stock_tests::positives", mutates_args=(), device_types="cpu")
def positives(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    return x[x > 0], int((x > 0).sum())


@torch.library.custom_op("stock_tests::add_all_", mutates_args=["total"], device_types="cpu")
def add_all_(total: torch.Tensor, terms: list[torch.Tensor]) -> None:
    for term in terms:
        total.numpy()[...] += term.numpy()


@torch.library.custom_op("stock_tests::halve", mutates_args=(), device_types="lazy")
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


@torch.library.custom_op("stock_tests::count_to", mutates_args=())
def count_to(n: int, device: torch.device) -> torch.Tensor:
    return torch.arange(n, device=device)


def test_custom_op_with_fake_kernel_and_gradient(backend):
    def program(device):
        x = ramp(4).to(device).requires_grad_()
        y = cube(x * 2, 0.5)
        return y, torch.autograd.grad(y.sum(), x)

    assert_matches_eager(program)


def test_custom_op_for_the_cpu_without_fake_kernel(backend):
    assert_matches_eager(lambda device: positives(ramp(6).to(device) + 1))


def test_custom_op_that_writes_through_a_view(backend):
    def program(device):
        total = ramp(2, 3).to(device) * 2
        before = total + 1
        add_all_(total[:, 1], [before[:, 0], before[:, 2]])
        return before, total, total * 2

    assert_matches_eager(program)


@torch.library.custom_op("stock_tests::swish_", mutates_args=["x"])
def swish_(x: torch.Tensor) -> None:
    x.mul_(x.sigmoid())


def test_custom_op_for_any_device_is_recorded_op_by_op(backend):
    def program(device):
        x = ramp(2, 3).to(device)
        swish_(x[1])
        return x

    assert_matches_eager(program)
    assert not fallbacks()


def test_custom_ops_that_name_the_device(backend):
    results = halve(ramp(3).to(LAZY)), count_to(3, LAZY)
    assert all(each.device.type == "lazy" for each in results)
    assert_same(results, (ramp(3) / 2, torch.arange(3)))


class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls.append(function.__name__)
        return super().__torch_function__(function, types, args, kwargs)


calls = []


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


def test_function_subclass_sees_only_the_users_calls(backend):
    def program(device):
        x = ramp(2, 2).to(device).as_subclass(Logged)
        calls.clear()
        y = torch.cat([x @ x, x.t()]).add_(1)
        z = y[y > 0]
        seen = list(calls)
        return type(y), seen, y.as_subclass(torch.Tensor), z.as_subclass(torch.Tensor)

    assert_matches_eager(program)


def test_wrapper_subclass(backend):
    def program(device):
        x = ramp(2, 2).to(device)
        return (Wrapper(x * 2) @ x).t().sin().inner

    assert_matches_eager(program)


def test_dispatch_mode_counts_each_op_once(backend):
    def program(device):
        model, x = mlp(device), ramp(3, 4).to(device)
        with FlopCounterMode(display=False) as counter:
            loss = model(x).sum()
            loss.backward()
            value = loss.item()
        return value, counter.get_total_flops()

    assert_matches_eager(program)


def test_torchscript_runs_on_lazy_tensors(backend):
    def program(device):
        model, x = mlp(device), ramp(3, 4).to(device)
        scripted, traced = torch.jit.script(model), torch.jit.trace(model, x)
        return [each(x * i) for each in (scripted, traced) for i in range(3)]

    assert_matches_eager(program)
