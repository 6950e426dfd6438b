"""A step that runs out of memory leaves the weights as they were."""

import pytest
import torch
from helpers import INDUCTOR, LAZY, assert_same, count, ramp, run_script, use

import torch_lazy
from torch_lazy import mark_step
from torch_lazy.runtime.execute import rollback


def install(run):
    class Donating(torch_lazy.Backend):
        accepts_donations = True

        def compile(self, graph):
            return run

    torch_lazy.register_backend("donating", Donating)
    use("donating", "blocking")


def test_a_run_that_fails_before_it_writes_is_interpreted_and_keeps_its_executable():
    errors = [torch.OutOfMemoryError("no room"), None]

    def run(x):
        if error := errors.pop(0):
            raise error
        return [x.neg_()]

    install(run)
    x = ramp(3).to(LAZY)
    assert_same(x.neg_(), -ramp(3))
    assert "ran out of memory" in str(torch_lazy.explain())
    assert_same(x.neg_(), ramp(3))
    assert (errors, count("ExecuteInterpreted")) == ([], 1)


def test_when_memory_looks_short_a_half_made_update_is_undone(monkeypatch):
    def run(x):
        x[0] = 99
        raise MemoryError

    monkeypatch.setattr(rollback, "has_room_for", lambda nbytes: False)
    install(run)
    x = torch.ones(1 << 21).to(LAZY).neg_()
    assert_same(x, -torch.ones(1 << 21))


def test_donors_are_copied_only_until_the_room_has_proved_enough(monkeypatch):
    backups, room = [], 200 << 20
    monkeypatch.setattr(rollback, "has_room_for", lambda nbytes: nbytes <= room)
    monkeypatch.setattr(rollback, "Backup", lambda *args: backups.append(room >> 20))
    install(lambda x: [x.neg_()])
    x = torch.ones(1 << 21).to(LAZY)
    for megabytes in (200, 200, 199, 100, 100, 200):
        room = megabytes << 20
        x.neg_()
        mark_step()
    assert backups == [200, 100]


@pytest.mark.parametrize("backend", ["inductor", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_program_can_catch_the_error_and_try_a_smaller_batch(backend):
    source = """
        import copy, resource, torch, torch_lazy
        from torch import nn

        torch.manual_seed(0)
        eager = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 4096), nn.ReLU(), nn.Linear(4096, 1))
        lazy = copy.deepcopy(eager).to("lazy")
        optimizers = {x: torch.optim.SGD(x.parameters(), 1e-4) for x in (eager, lazy)}

        def train(model, rows):
            optimizers[model].zero_grad()
            x = torch.arange(2.0 * rows).sin().view(rows, 2).to(model[1].weight.device)
            model(x).square().mean().backward()
            optimizers[model].step()
            optimizers[model].zero_grad()
            torch_lazy.mark_step()

        train(lazy, 8192)
        torch.lazy.synchronize()
        train(eager, 8192)  # Second, since XLA frees its workspace a moment after it is done.
        torch.lazy.empty_cache()
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (64 << 20), -1))
        for model in (eager, lazy):
            try:
                train(model, 8192)
            except RuntimeError as error:
                print("can't allocate memory" in str(error))
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        print(torch_lazy.metrics.counter_value("ExecuteCompiled"))
        torch_lazy.config.backend = "interpreter"
        for model in (eager, lazy):
            train(model, 8)
        for got, wanted in zip(lazy.state_dict().values(), eager.state_dict().values()):
            torch.testing.assert_close(got.cpu(), wanted)
    """
    settings = {"TORCH_LAZY_BACKEND": backend, "TORCH_LAZY_COMPILE": "blocking"}
    done = run_script(source, preloaded=INDUCTOR, TORCH_LAZY_CHECK="off", **settings)
    assert done.stdout == "True\nTrue\n2\n"
