"""`torch.compile(fn, backend="lazy")`. Dynamo is slow to start, so all its tests are here."""

import copy
import gc
import inspect
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    LAZY,
    CheckingBackend,
    assert_same,
    count,
    fallbacks,
    ramp,
    recorded_ops,
    use,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_lazy


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def bridged(fn, **options):
    return torch.compile(fn, backend="lazy", **options)


def check(program, op_by_op=False, options=None, **tolerances):
    """`program(wrap, device)` gives eager's results through the bridge, on both kinds of run."""
    torch.manual_seed(0)
    expected = program(lambda fn: fn, CPU), torch.get_rng_state()
    for backend in ("interpreter", "checking"):
        use(backend)
        torch_lazy.metrics.reset()
        torch.manual_seed(0)
        actual = program(lambda fn: bridged(fn, **(options or {})), LAZY), torch.get_rng_state()
        assert_same(actual, expected, **tolerances)
        assert bool(count("BridgeOpByOp")) is op_by_op
        assert count("BridgeEntry") or op_by_op


def training(make_model, shapes, optimizer=torch.optim.SGD):
    def program(wrap, device):
        model = make_model().to(device)
        step, run = optimizer(model.parameters(), lr=0.01), wrap(model)
        losses = []
        for i, shape in enumerate(shapes):
            loss = run((ramp(*shape) + i).to(device)).float().square().mean()
            loss.backward()
            step.step()
            step.zero_grad()
            torch_lazy.mark_step()
            losses.append(loss)
        return losses, dict(model.state_dict())

    return program


def gradients(fn, *shapes, calls=2):
    def program(wrap, device):
        run, seen = wrap(fn), []
        for i in range(calls):
            inputs = [(ramp(*shape) + i).to(device).requires_grad_() for shape in shapes]
            outputs = run(*inputs)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            sum(each.square().sum() for each in outputs).backward()
            seen.append((outputs, [each.grad for each in inputs]))
        return seen

    return program


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 2))


def test_a_training_step_is_one_graph_from_the_first_call():
    check(training(mlp, [(3, 4)] * 3))
    assert count("BridgeEntry") == 6
    assert count("BackendCompile") == 1 and not fallbacks()
    # Four parameters and the loss: no saved activation is stored.
    assert len(CheckingBackend.graphs[-1].outputs) == 5


@pytest.mark.parametrize("name", ["torchscript", "xla"])
def test_other_lazy_backends(name):
    if name == "xla":
        pytest.importorskip("jax")
    program = gradients(lambda x, w: (x @ w).tanh(), (3, 4), (4, 2), calls=1)
    use(name)
    assert_same(program(bridged, LAZY), program(lambda fn: fn, CPU))
    assert (count("BridgeEntry"), count("ExecuteCompiled")) == (2, 1)


def test_a_known_call_records_no_op_of_its_own():
    model, x = mlp().to(LAZY), ramp(3, 4).to(LAZY)
    run, tangent = bridged(model), ramp(3, 2).to(LAZY)
    for _ in range(2):
        torch_lazy.metrics.reset()
        model.zero_grad()
        run(x).backward(tangent)
    assert (recorded_ops(), count("BridgeEntry")) == (0, 2)


def test_batch_norm_updates_its_statistics():
    def net():
        layers = nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(inplace=True)
        return nn.Sequential(*layers, nn.GroupNorm(1, 3), nn.MaxPool2d(2))

    check(training(net, [(2, 2, 6, 6)] * 3))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 12)

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (2, 6)).transpose(1, 2).chunk(3, -1)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True) / x.shape[1]


def test_changing_shapes():
    check(training(Attention, [(2, n, 4) for n in (3, 5, 6, 3, 5, 6)]))
    assert count("UncachedCompile") <= 3


def test_a_full_table_admits_only_sizes_that_recur(monkeypatch):
    run = bridged(lambda x: x.sin() * x.shape[0], dynamic=True)
    monkeypatch.setattr("torch_lazy.integrations.bridge.calls.MAX_OPS", 1)
    op_by_op = []
    for n in (2, 3, 4, 2, 4, 4):
        assert_same(run(ramp(n).to(LAZY)), ramp(n).sin() * n)
        op_by_op.append(count("BridgeOpByOp"))
    assert op_by_op == [0, 1, 2, 2, 2, 2]


def test_a_channels_last_convolution_can_be_viewed():
    def fn(x, w):
        y = F.conv2d(x.contiguous(memory_format=torch.channels_last), w)
        return y.permute(0, 2, 3, 1).view(-1, 4)

    check(gradients(fn, (2, 3, 4, 4), (4, 3, 2, 2), calls=1))


def test_a_loop_that_never_reads_is_cut_into_one_graph(monkeypatch):
    monkeypatch.setattr("torch_lazy.trace.tape.MAX_LENGTH", 300)
    torch_lazy.trace.device_state.states[0].tape.limit = 300

    def relax(x):
        for _ in range(20):
            x = x.sin() + 1
        return x

    run, x, expected = bridged(relax), ramp(3).to(LAZY), ramp(3)
    for _ in range(30):
        x, expected = run(x) / 2, relax(expected) / 2
    assert count("CachedCompile") >= 4 and count("UncachedCompile") <= 2
    assert_same(x, expected)


def test_fused_draws_are_those_of_the_plain_device(monkeypatch):
    monkeypatch.setattr(torch_lazy.config, "rng", "fused")
    program = gradients(lambda x: F.dropout(x, 0.5) + torch.randn_like(x), (4, 5))
    expected = program(lambda fn: fn, LAZY)
    torch.manual_seed(0)
    assert_same(program(bridged, LAZY), expected)
    assert count("BridgeEntry") == 4


def test_a_compiled_step_with_its_optimizer():
    def program(wrap, device):
        model = nn.Linear(4, 2).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_lazy.mark_step()

        run = wrap(step)
        for _ in range(2):
            run(ramp(3, 4).to(device))
        return dict(model.state_dict())

    check(program, op_by_op=True)


def test_dynamo_does_not_trace_a_backend_that_runs_after_a_graph_break():
    use("checking")
    graphs = []

    def noting(module, examples):
        graphs.append([node.target for node in module.graph.nodes if node.op.startswith("call")])
        return module.forward

    def fn(x):
        y = x.sin()
        torch_lazy.mark_step()
        return y.cos()

    assert_same(torch.compile(fn, backend=noting)(ramp(3).to(LAZY)), ramp(3).sin().cos())
    assert graphs == [["sin"], ["cos"]]


def test_graph_breaks_and_a_cut_between_the_passes():
    def fn(x, w):
        y = (x @ w).tanh().exp()
        if y.sum().item() > 0:
            y = y.sin() * x
        torch_lazy.mark_step()
        return y.cos()

    check(gradients(fn, (3, 3), (3, 3)))


def test_slice_writes_follow_an_input_that_moves():
    def sweep(u):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        return u[1:3], u.sum()

    def program(wrap, device):
        run, grid = wrap(sweep), ramp(4, 6).to(device)
        outputs = [run(grid[i]) for i in (1, 0, 3, 1)]
        outputs[0][0].neg_()
        return grid, outputs, grid._version > 0

    check(program)


def test_absolute_offsets_and_aliased_inputs():
    def program(wrap, device):
        data = ramp(12).to(device)
        absolute = wrap(lambda x: x.as_strided((2,), (1,), 1) + x[:2])
        add = wrap(lambda a, b: a.add_(b) * b)
        seen = [absolute(data[i : i + 4]) for i in (0, 2, 5)]
        return seen, add(data[:4], ramp(4).to(device)), add(data[:4], data[:4]), data

    check(program, op_by_op=True)
    assert count("BridgeOpByOp") == 1


def test_draws_come_in_program_order():
    def fn(x):
        torch.rand(3, device=x.device)  # Unused, yet it moves the generator.
        noise = torch.randn_like(x)
        return F.dropout(x + noise, 0.3)[torch.randperm(4, device=x.device)]

    check(gradients(fn, (4, 5)))


def test_checkpointing_recomputes_with_the_same_draws():
    def fn(x, w):
        return checkpoint(lambda y: F.dropout((y @ w).sin(), 0.5) @ w, x, use_reentrant=False)

    check(gradients(fn, (3, 4), (4, 4), calls=1))
    assert str(CheckingBackend.graphs[-1]).count("aten.sin.") == 2


def test_a_checkpoint_round_the_compiled_function_sees_each_op():
    def program(wrap, device):
        run = wrap(lambda y: F.dropout(y.sin(), 0.5).exp())
        outer = lambda x: checkpoint(run, x, use_reentrant=False)  # noqa: E731
        return gradients(outer, (3, 4))(lambda fn: fn, device)

    check(program, op_by_op=True)


def test_autocast_inside_and_outside():
    def inside(x, w):
        with torch.autocast(x.device.type):
            y = x @ w
        return y, x @ w

    def outside(wrap, device):
        run, x = wrap(lambda x: x @ x), ramp(3, 3).to(device)
        with torch.autocast(device.type):
            low = run(x)
        return low, run(x)

    check(gradients(inside, (3, 3), (3, 3)))
    check(outside)


def test_outputs_that_alias_stay_views():
    def fn(x):
        y = x.sin() * 2
        return y, y[0], y.detach(), x.t(), y.shape[0]

    def program(wrap, device):
        x = ramp(3, 3).to(device).requires_grad_()
        y, row, detached, turned, size = wrap(fn)(x)
        row.mul_(3)
        (y * turned).sum().backward()
        return y, detached, detached.requires_grad, size, x.grad

    check(program)


def test_unused_outputs_and_inputs_get_no_gradient():
    def program(wrap, device):
        run = wrap(lambda a, b, c: (a.exp(), b.sin(), c > 0))
        seen = []
        for i in (0, 1):
            inputs = [ramp(3).to(device).requires_grad_() for _ in range(3)]
            run(*inputs)[i].sum().backward()
            seen.append([each.grad for each in inputs])
        return seen

    check(program)


def test_gradients_that_share_memory_accumulate_apart():
    def program(wrap, device):
        run = wrap(lambda a, b: (a + b) * 2)
        a, b = (ramp(3).to(device).requires_grad_() for _ in range(2))
        run(a, b).sum().backward()
        a.grad.mul_(5)
        return a.grad, b.grad

    check(program)


def test_constants_floats_and_custom_functions():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def fn(x, scale):
        weights = torch.tensor([1.0, 2.0, 3.0], device=x.device).mul_(scale)
        return Reverse.apply(x) * weights, torch.tensor([7], device=x.device)

    def program(wrap, device):
        run, x = wrap(fn), ramp(3).to(device).requires_grad_()
        seen = []
        for scale in (0.5, 0.25, 2.0, 0.25):
            y, constant = run(x, scale)
            y.sum().backward()
            seen.append((y, constant.add_(1)))
        return seen, x.grad

    check(program)


def test_inference_mode_and_no_grad():
    def program(wrap, device):
        run, x = wrap(mlp().eval().to(device)), ramp(3, 4).to(device)
        with torch.inference_mode():
            first = run(x)
        with torch.no_grad():
            second = run(x)
        return [(y, y.is_inference(), y.requires_grad) for y in (first, second, run(x))]

    check(program)


def unrecordable_within_modes(x):
    with torch.no_grad(), torch.autocast(x.device.type):
        chosen = torch.multinomial(x.abs() + 1, 2)
    return (x @ x).gather(1, chosen)


def draws_on_the_host(x):
    return x * torch.rand(3, 3).to(x.device)


def writes_a_differentiable_input(x):
    y = x * 2
    torch._dynamo.graph_break()
    return y.relu_() + y


@pytest.mark.parametrize(
    "fn", [unrecordable_within_modes, draws_on_the_host, writes_a_differentiable_input]
)
def test_what_cannot_be_repeated_is_recorded_op_by_op(fn):
    check(gradients(fn, (3, 3)), op_by_op=True)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("lazy")


def test_a_counter_on_the_host_keeps_counting():
    def program(wrap, device):
        run = wrap(lambda x, steps: x * steps.add_(1))
        with torch.inference_mode():
            steps = torch.tensor(0)
            return [run(ramp(3).to(device), steps) for _ in range(3)], steps

    check(program, op_by_op=True)


def test_saved_activations_are_stored_only_while_a_backward_pass_may_come():
    run, x = bridged(lambda x: x.sin().sin().sum()), ramp(1000).to(LAZY).requires_grad_()
    gc.collect()
    before = torch.lazy.memory_allocated()
    loss = run(x)
    torch_lazy.mark_step()
    assert torch.lazy.memory_allocated() - before == x.nbytes + 4
    loss.backward()
    x.grad = None
    torch_lazy.mark_step()
    assert torch.lazy.memory_allocated() - before == 4


def test_threads_may_record_while_another_captures():
    stop, totals = threading.Event(), []

    def add_up():
        total, additions = torch.zeros((), device=LAZY), 0
        while not stop.wait(0.001):
            total, additions = total + 1, additions + 1
        totals.append((total.item(), additions))

    thread = threading.Thread(target=add_up)
    thread.start()
    try:
        run = bridged(lambda x: x.sin().cos() * 2, dynamic=True)
        for n in range(2, 30):
            assert_same(run(ramp(n).to(LAZY)), ramp(n).sin().cos() * 2)
    finally:
        stop.set()
        thread.join()
    assert totals[0][0] == totals[0][1] and not count("BridgeOpByOp")


def test_autograd_refuses_what_it_refuses_in_eager():
    run = bridged(lambda x: (x * 2).sin().exp())
    x = ramp(3).to(LAZY).requires_grad_()
    loss = run(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_same(x.grad, 4 * (ramp(3) * 2).cos() * (ramp(3) * 2).sin().exp())
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(x).mul_(2).sum().backward()
    with pytest.raises(RuntimeError, match="create_graph=True; run this function without"):
        torch.autograd.grad(run(x).sum(), x, create_graph=True)


def test_a_saved_tensor_whose_data_is_replaced_is_refused():
    x = ramp(3).to(LAZY).requires_grad_()
    loss = bridged(lambda x: x.sin().sum())(x)
    x.data = ramp(2).to(LAZY)
    with pytest.raises(RuntimeError, match="saved for the backward pass has changed"):
        loss.backward()


def test_a_bad_index_names_its_own_line(backend):
    def fn(x, index):
        y = x + 1
        return y[index] * 2

    line = inspect.getsourcelines(fn)[1] + 2
    run, x = bridged(fn), ramp(3).to(LAZY)
    assert_same(run(x, torch.tensor([1], device=LAZY)), fn(ramp(3), [1]))
    with pytest.raises(IndexError, match=f"test_bridge.py:{line}"):
        run(x, torch.tensor([9], device=LAZY)).cpu()


@pytest.mark.parametrize("name", ["inductor", "eager", "aot_eager"])
def test_other_backends_of_torch_compile(name):
    program = gradients(lambda x, w: (x @ w).relu(), (3, 3), (3, 3))
    actual = program(lambda fn: torch.compile(fn, backend=name), LAZY)
    assert_same(actual, program(lambda fn: fn, CPU))
    assert bool(count("BridgeEntry")) is (name == "inductor")


def test_export_and_cond():
    model, x = mlp().eval(), ramp(3, 4)
    exported = torch.export.export(copy.deepcopy(model).to(LAZY), (x.to(LAZY),))
    assert_same(exported.module()(x.to(LAZY)), model(x))
    for sign in (1, -1):
        y = (sign * x.abs()).to(LAZY)
        chosen = torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))
        assert_same(chosen, y.cpu().sin() if sign > 0 else y.cpu().cos())


def test_cpu_graphs_run_as_they_are_and_options_are_refused():
    assert_same(bridged(lambda x: x.sin())(ramp(3)), ramp(3).sin())
    with pytest.raises(RuntimeError, match="takes no mode; choose the compiler"):
        bridged(lambda x: x.cos(), mode="max-autotune")(ramp(3).to(LAZY))


def test_a_tensor_made_on_the_bare_device_meets_the_inputs():
    def program(wrap, device):
        function = wrap(lambda x: x + torch.arange(3, device=device))
        return [function(ramp(3).to(device)) for _ in range(2)]

    check(program)
