"""A step's cut does not wait for its error flag, and errors keep their promises."""

import weakref
from typing import ClassVar

import pytest
import torch
from helpers import CPU, LAZY, assert_same, count, ramp, run_script, use
from torch import nn

import torch_lazy
from torch_lazy import mark_step
from torch_lazy.backends import topology
from torch_lazy.runtime.execute import futures
from torch_lazy.trace.device_state import states
from torch_lazy.trace.storage.buffer import buffer_of
from torch_lazy.trace.storage.layout import Layout


class Remote(torch_lazy.Backend):
    """Each download stands for a wait."""

    accepts_donations = True
    downloads: ClassVar[list] = []
    errors: ClassVar[list] = []

    def upload(self, tensor, device):
        return [tensor.clone()]

    def download(self, data):
        if self.errors:
            raise self.errors.pop()
        self.downloads.append(data)
        return data[0]

    def compile(self, graph):
        module = graph.to_fx()

        def run(*inputs):
            results = [[each.clone()] for each in module(*(data[0] for data in inputs))]
            for donor in graph.donations.values():
                inputs[donor].clear()
            return results

        return run


@pytest.fixture(autouse=True)
def remote(monkeypatch):
    monkeypatch.setattr(Remote, "downloads", [])
    torch_lazy.register_backend("remote", Remote)
    use("remote")


class Training:
    def __init__(self, device):
        torch.manual_seed(0)
        self.device, self.model = device, nn.Embedding(5, 3).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def step(self, *tokens, marks=True):
        loss = self.model(torch.tensor(tokens).to(self.device)).square().sum()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if marks:
            mark_step()
        return loss


@pytest.mark.parametrize("marks", [True, False])
def test_a_flag_is_read_only_when_the_next_step_is_cut(marks):
    eager, lazy = Training(CPU), Training(LAZY)
    losses = []
    for step in range(4):
        losses.append(lazy.step(step, 1, marks=marks))
        assert len(Remote.downloads) == max(0, step - (not marks))
    assert_same(losses, [eager.step(step, 1) for step in range(4)])
    assert_same(lazy.model.weight, eager.model.weight)


def test_reading_the_last_steps_result_does_not_cut_the_next():
    loss = Training(LAZY).step(0, 1)
    later = loss * 2
    assert_same(loss, Training(CPU).step(0, 1, marks=False))
    assert count("ExecuteCompiled") == 1 and torch.lazy.memory_allocated() > 0
    assert_same(later, loss.cpu() * 2)


@pytest.mark.parametrize("backend", ["remote", "xla"])
@pytest.mark.parametrize("later_steps", [0, 2])
@pytest.mark.parametrize(
    "waits",
    [
        lambda other: other.cpu(),
        lambda other: other.nonzero(),
        lambda other: torch_lazy.wait_device_ops(),
        lambda other: mark_step(wait=True),
    ],
)
def test_a_bad_step_raises_once_at_the_next_wait_and_updates_nothing(backend, later_steps, waits):
    use(backend)
    eager, lazy, other = Training(CPU), Training(LAZY), ramp(2).to(LAZY)
    lazy.step(0, 1), lazy.step(0, 5)
    for _ in range(later_steps):
        lazy.step(2, 3)
    with pytest.raises(IndexError, match="test_in_flight"):
        waits(other)
    for tokens in [(0, 1), *[(2, 3)] * later_steps]:
        eager.step(*tokens)
    assert_same(lazy.model.weight, eager.model.weight)


def test_a_run_that_fails_in_flight_is_interpreted_unless_it_took_its_inputs():
    table, index = ramp(5).to(LAZY), torch.tensor([1, 3]).to(LAZY)
    picked, lazy = table[index], Training(LAZY)
    for start, outcome in [(mark_step, "broken"), (lambda: lazy.step(0, 1), "are lost")]:
        start()
        Remote.errors.append(ValueError("broken"))
        with pytest.raises((ValueError, RuntimeError), match=outcome):
            torch_lazy.wait_device_ops()
    assert_same(picked, ramp(5)[[1, 3]])
    with pytest.raises(RuntimeError, match="are lost"):
        lazy.model.weight.cpu()


def test_an_error_on_one_device_leaves_anothers_training_state(monkeypatch):
    monkeypatch.setattr(Remote, "devices", lambda _: [torch_lazy.Device("cpu", i) for i in (0, 1)])
    monkeypatch.setattr(topology, "_in_use", set(topology._in_use))
    other = Training(torch.device("lazy", 1))
    other.optimizer.param_groups[0]["momentum"] = 0.9
    other.step(0, 1)
    with pytest.raises(IndexError):
        ramp(3).to(LAZY)[torch.tensor([7]).to(LAZY)].cpu()
    assert len(other.optimizer.state) == 1
    torch_lazy.wait_device_ops()
    del states[1]


def test_a_collectives_write_to_another_part_of_a_buffer_is_not_lost():
    flat, index = torch.zeros(4).to(LAZY), torch.tensor([2, 0]).to(LAZY)
    future = futures.Future("a test", lambda: None, lambda: True)
    write = futures.PendingWrite(future, (Layout.of(flat[:2]), 0), torch.full((2,), 5.0))
    future.awaited, states[0].pending_writes[buffer_of(flat)] = True, [write]
    futures.outstanding.append(future)
    flat[2:].add_(torch.arange(3.0).to(LAZY)[index] + 1)
    mark_step()
    torch_lazy.wait_device_ops()
    assert flat.tolist() == [5, 5, 3, 1]


def test_emptying_the_cache_lets_go_of_what_a_run_in_flight_holds():
    loss = Training(LAZY).step(0, 1)
    buffer = weakref.ref(buffer_of(loss))
    del loss
    torch.lazy.empty_cache()
    assert buffer() is None


def test_an_error_that_is_still_in_flight_at_exit_becomes_a_warning():
    done = run_script(
        """
        import torch, torch_lazy

        class Remote(torch_lazy.Backend):
            def upload(self, tensor, device):
                return tensor

            def compile(self, graph):
                return graph.to_fx()

        torch_lazy.register_backend("remote", Remote)
        torch_lazy.config.backend = "remote"
        kept = torch.ones(3, device="lazy")[torch.tensor([7]).to("lazy")]
        torch_lazy.mark_step()
        """
    )
    assert "an op failed, and nothing was read afterwards" in done.stderr
