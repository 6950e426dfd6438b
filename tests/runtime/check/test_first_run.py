"""No executable is trusted before it has agreed with the interpreter."""

import errno
import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    INDUCTOR,
    LAZY,
    CheckingBackend,
    assert_same,
    count,
    fallbacks,
    ramp,
    run_script,
    use,
)
from models import MODELS, training_losses
from planted_fault import CosineForSine

import torch_lazy
from torch_lazy import MismatchError, MismatchWarning, UncompiledOpWarning, config, mark_step
from torch_lazy.runtime import cuts
from torch_lazy.runtime.check import blame, trial
from torch_lazy.runtime.execute import stash

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def default_check(compiled_results_are_seen, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    config.check = "first"


def choose(kind, compile="blocking"):
    torch_lazy.register_backend("suspect", kind)
    use("suspect", compile)


def rewriting(change):
    """A backend that passes each node's result through `change(node, result)`."""

    class Rewriting(torch_lazy.Backend):
        def compile(self, graph):
            class Run(torch.fx.Interpreter):
                def run_node(self, node):
                    return change(node, super().run_node(node))

            return Run(graph.to_fx()).run

    return Rewriting


def scaling(op, factor):
    return rewriting(lambda node, result: result * factor if node.target is op else result)


class Stored(CosineForSine):
    def serialize(self, executable):
        return b""

    def deserialize(self, payload, graph):
        return self.compile(graph)


def train(device, steps, after_step=lambda: None):
    weight = ramp(4, 4).to(device).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = ((ramp(3, 4) + step).to(device) @ weight).sin().square().mean()
        loss.backward()
        optimizer.step()
        mark_step()
        losses.append(loss.cpu())
        after_step()
    return losses, weight


def test_the_first_run_is_checked_by_default():
    assert run_script("import torch_lazy; print(torch_lazy.config.check)").stdout == "first\n"


@pytest.mark.parametrize("compile", ["background", "blocking"])
def test_a_miscompiled_op_is_named_once_and_left_to_pytorch(compile):
    choose(CosineForSine, compile)
    with pytest.warns(MismatchWarning) as caught:
        assert_same(train(LAZY, 8, torch_lazy.wait_compiles), train(CPU, 8))
    (message,) = (str(each.message) for each in caught)
    assert f"aten::sin, recorded at {__file__}:{train.__code__.co_firstlineno + 6}" in message
    assert fallbacks() == ["aten::sin"]
    assert count("CheckMismatch") == 1
    assert count("ExecuteCompiled") - count("ExecuteChecked") >= 3

    (finding,) = (each for each in torch_lazy.explain().findings if each.kind == "mismatch")
    script = message.rpartition("python ")[2]
    assert "aten::sin" in finding.summary and script in str(torch_lazy.explain())
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(script)


def test_the_graph_is_interpreted_while_the_op_is_sought(monkeypatch):
    monkeypatch.setattr(blame, "PATIENCE_SECONDS", 0)
    choose(CosineForSine, "background")
    train(LAZY, 3)
    torch_lazy.wait_compiles()
    with pytest.warns(MismatchWarning, match="aten::sin"):
        assert_same(train(LAZY, 4), train(CPU, 4))
        assert count("ExecuteCompiled") == 1
        torch_lazy.wait_compiles()


def test_only_the_first_run_is_checked_and_it_gives_the_interpreters_bits():
    choose(scaling(aten.exp.default, 1 + 1e-6))
    first, second = (ramp(50).to(LAZY).exp().cpu() for _ in range(2))
    assert torch.equal(first, ramp(50).exp()) and not torch.equal(first, second)
    assert (count("ExecuteChecked"), count("ExecuteCompiled")) == (1, 2)


def test_a_fault_that_needs_neighbours_spares_the_op_elsewhere():
    def fuse_wrongly(node, result):
        is_fused = node.target is aten.tanh.default and node.args[0].target is aten.cos.default
        return -result if is_fused else result

    def program(device):
        x = ramp(5).to(device)
        for _ in range(3):
            x = x.mul(2).cos().tanh().add(1)
        return x.tanh().cpu()

    choose(rewriting(fuse_wrongly))
    with pytest.warns(MismatchWarning, match="aten::tanh") as caught:
        assert_same([program(LAZY) for _ in range(3)], [program(CPU)] * 3)
    assert len(caught) == 1 and count("aten::tanh") == 2 * 3


def test_a_backend_that_gets_everything_wrong_is_given_up_with_one_warning():
    choose(rewriting(lambda node, result: result + 1 if node.op == "call_function" else result))
    with pytest.warns(MismatchWarning, match="interpreted from now on") as caught:
        for _ in range(3):
            assert_same(ramp(4).to(LAZY).exp().sum().neg(), ramp(4).exp().sum().neg())
    assert len(caught) == count("ExecuteCompiled") == 1


@pytest.mark.parametrize(
    ("program", "op", "change"),
    [
        (lambda x: x.exp(), aten.exp.default, lambda y: y * 1.002),
        (lambda x: (x * 1e-9).expm1(), aten.expm1.default, torch.zeros_like),
        (lambda x: x.abs().ceil() // 0.1, aten.div.Tensor_mode, lambda y: y + 1),
        (lambda x: x.relu().argmax(), aten.argmax.default, lambda y: y + 1),
        (lambda x: x * (x.exp() == x.exp().amax()), aten.eq.Tensor, torch.zeros_like),
        (lambda x: x.tanh().masked_fill(x < 0, -1e30), aten.tanh.default, lambda y: y / 2),
        (lambda x: x.sin().log(), aten.log.default, torch.nan_to_num),
        (lambda x: x.bfloat16().exp(), aten.exp.default, lambda y: y * 1.1),
        (lambda x: x.double().exp(), aten.exp.default, lambda y: y.float().double()),
    ],
)
def test_faults_are_not_taken_for_rounding(program, op, change):
    same = (op, aten.floor_divide.default) if op is aten.div.Tensor_mode else (op,)
    choose(rewriting(lambda node, result: change(result) if node.target in same else result))
    with pytest.warns(MismatchWarning):
        assert_same(program(ramp(40).to(LAZY)), program(ramp(40)), rtol=0, atol=0)


def test_a_small_fault_in_an_update_is_found_beside_large_weights():
    choose(scaling(aten.tanh_backward.default, 1.05))
    weight = (ramp(64) * 0.5).to(LAZY).requires_grad_()
    with pytest.warns(MismatchWarning, match="tanh_backward"):
        weight.data.sub_(torch.autograd.grad(weight.tanh().sum(), weight)[0], alpha=1e-4)
        mark_step()


def round_otherwise(node, result):
    """Sound: each inexact result is off by a step at most."""
    inexact = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default)
    if node.target not in (*inexact, aten.sin.default, aten.sum.default):
        return result
    away = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)) * torch.inf
    return torch.nextafter(result, away.to(result.dtype))


def chaos(x):
    for _ in range(60):
        x = (x * 4).sin()
    return x


@pytest.mark.parametrize(
    "program",
    [
        chaos,
        lambda x: x[:1].expand(40).sin().argmax(),
        lambda x: (x.sin() - x.double().sin().float()).sign(),
        lambda x: (x.sin() * 1e6).floor() % 2,
        lambda x: (y := x.sin().sum() - x.double().sin().sum().float()) / (y.abs() + 1e-9),
    ],
)
def test_ties_and_chaos_do_not_cost_the_compile(program):
    choose(rewriting(round_otherwise))
    first, second = (program(ramp(40).to(LAZY)).cpu() for _ in range(2))
    assert torch.equal(first, program(ramp(40)))
    assert not torch.allclose(first, second, rtol=1e-2)
    assert (count("ExecuteChecked"), count("ExecuteCompiled")) == (1, 2)


@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_training_raises_no_false_alarm(name, in_bfloat16):
    choose(rewriting(round_otherwise))
    with torch.autocast("lazy", torch.bfloat16, enabled=in_bfloat16, cache_enabled=False):
        assert len(list(training_losses(MODELS[name], LAZY, 2))) == 2
    assert count("ExecuteChecked") == count("BackendCompile") >= 2


def test_a_symbolic_executable_is_checked_at_its_second_shape():
    class KeepsTheFirstSize(torch_lazy.Backend):
        accepts_sizes = True

        def compile(self, graph):
            seen = []

            def run(x, *sizes):
                seen.append(len(x))
                return [x.sum() / seen[0]]

            return run if graph.symbols else graph.to_fx()

    choose(KeepsTheFirstSize)
    with pytest.warns(MismatchWarning, match="compiled again for fixed sizes") as caught:
        for length in range(3, 9):
            assert_same(ramp(length).to(LAZY).mean(), ramp(length).mean())
    assert len(caught) == 1


def test_a_later_process_takes_the_verdict_from_the_disk():
    def as_a_new_process():
        cuts.cache.clear()
        torch_lazy.metrics.reset()
        choose(Stored)
        assert_same(train(LAZY, 4), train(CPU, 4))

    with pytest.warns(MismatchWarning):
        as_a_new_process()
    as_a_new_process()  # It compiles the first step without the op, and does not warn.
    as_a_new_process()
    assert count("ExecuteCompiled") == 4
    assert count("ExecuteChecked") == count("BackendCompile") == 0


def test_an_executable_that_was_never_checked_is_not_trusted_from_the_disk():
    choose(Stored)
    config.check = "off"
    ramp(3).to(LAZY).sin().neg().cpu()
    cuts.cache.clear()
    config.check = "first"
    with pytest.warns(MismatchWarning):
        assert_same(ramp(3).to(LAZY).sin().neg(), ramp(3).sin().neg())
    assert count("DiskCacheHit") == 1


def test_on_raises_for_an_executable_that_has_passed_before():
    choose(rewriting(lambda node, x: x.clamp(max=9) if node.target is aten.exp.default else x))
    ramp(4).to(LAZY).exp().cpu()
    config.check = "on"
    with pytest.raises(MismatchError, match="aten::exp"):
        (ramp(4) + 9).to(LAZY).exp().cpu()


def test_an_input_that_was_not_donated_is_put_back():
    class Scribbling(torch_lazy.Backend):
        def compile(self, graph):
            return lambda x: [x.neg_().clone()]

    choose(Scribbling)
    x = ramp(3).to(LAZY)
    with pytest.warns(MismatchWarning, match="overwrote an input"):
        assert_same([x.neg().cpu(), x], [-ramp(3), ramp(3)])


def test_a_crash_in_the_first_run_loses_nothing():
    class Crashing(CheckingBackend):
        def compile(self, graph):
            def run(x, *rest):
                x.fill_(7)
                raise ArithmeticError("crashed")

            return run

    choose(Crashing)
    x = ramp(3).to(LAZY).add_(1)
    with pytest.raises(ArithmeticError):
        mark_step()
    assert_same(x, ramp(3) + 1)


def test_bad_data_gives_eagers_error_and_no_verdict():
    use("checking")
    table = ramp(4, 2).to(LAZY)
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([9]).to(LAZY), table).cpu()
    for _ in range(2):
        assert_same(F.embedding(torch.tensor([1]).to(LAZY), table), ramp(4, 2)[1:2])
    assert count("ExecuteChecked") == 2


def test_a_full_disk_leaves_the_graph_to_the_interpreter(monkeypatch):
    def put(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stash.Stash, "put", put)
    use("checking")
    x = ramp(3).to(LAZY)
    with pytest.warns(UserWarning, match="could not be checked.*No space") as caught:
        for _ in range(3):
            x.mul_(2)
            mark_step()
    assert len(caught) == 1
    assert_same(x, ramp(3) * 8)


def test_a_graph_that_only_fits_when_compiled_still_runs(monkeypatch):
    def step(self, instruction, values):
        values[instruction.slots[0]].zero_()
        raise MemoryError

    monkeypatch.setattr(trial.Trial, "step", step)
    use("checking")
    x = ramp(3).to(LAZY)
    with pytest.warns(UserWarning, match="runs compiled all the same"):
        for _ in range(3):
            x.mul_(2)
            mark_step()
    assert_same(x, ramp(3) * 8)
    assert count("ExecuteChecked") == 1


def test_the_check_needs_no_second_copy_of_the_weights():
    source = """
        import resource, torch, torch_lazy

        class InPlace(torch_lazy.Backend):
            accepts_donations = True

            def compile(self, graph):
                return lambda *weights: [each.mul_(2) for each in weights]

        torch_lazy.register_backend("in place", InPlace)
        torch_lazy.config.backend, torch_lazy.config.compile = "in place", "blocking"
        torch.ones(1).to("lazy").mul_(2).item()
        weights = [torch.ones(1 << 22).to("lazy") for _ in range(16)]
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (96 << 20), -1))
        for each in weights:
            each.mul_(2)
        torch_lazy.mark_step()
        print(torch_lazy.metrics.counter_value("ExecuteChecked"), weights[-1].cpu()[-1].item())
    """
    done = run_script(source, preloaded=INDUCTOR)
    assert (done.stdout, done.stderr) == ("2 2.0\n", "")


class Choking(torch_lazy.Backend):
    def compile(self, graph):
        for node in graph.nodes:
            if node.op in (aten.sin.default, aten.cos.default):
                raise NotImplementedError(f"no rule for {node.op}")
        return graph.to_fx()


@pytest.mark.parametrize("compile", ["background", "blocking"])
def test_ops_that_fail_the_compile_are_left_to_pytorch(compile):
    choose(Choking, compile)
    with pytest.warns(UncompiledOpWarning) as caught:
        assert_same(train(LAZY, 6, torch_lazy.wait_compiles), train(CPU, 6))
    named = [
        re.search(r"compile aten::(\w+), recorded at .*no rule", str(x.message)) for x in caught
    ]
    assert [each[1] for each in named] == ["sin", "cos"]
    assert sorted(fallbacks()) == ["aten::cos", "aten::sin"]
    assert count("ExecuteCompiled") >= 3
