"""Loops without barriers settle on a few graphs."""

import gc

import pytest
import torch
from helpers import LAZY, assert_matches_eager, count, ramp, recorded_ops

from torch_lazy.runtime import cuts
from torch_lazy.trace import tape
from torch_lazy.trace.device_state import states


def sightings():
    return [entry.sightings for entry in cuts.cache.entries()]


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("logging", ["never", "before backward", "after backward", "after step"])
def test_a_training_loop_without_mark_step_settles(logging, accumulation):
    def program(device):
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        log = []
        for i in range(1, 8 * accumulation + 1):
            loss = model(torch.randn(5, 3).to(device)).square().mean()
            log += [loss.item()] if logging == "before backward" else []
            loss.backward()
            log += [loss.item()] if logging == "after backward" else []
            if i % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
                log += [loss.item()] if logging == "after step" else []
        return log, model[0].weight

    assert_matches_eager(program)
    entries = cuts.cache.entries()
    assert sum(entry.sightings > 1 for entry in entries) <= 4
    assert len(entries) <= 6
    assert sum(len(x.program.instructions) * x.sightings for x in entries) == recorded_ops()


def set_limit(monkeypatch, length):
    monkeypatch.setattr(tape, "MAX_LENGTH", length)
    states[0].tape.limit = length


def seven_ops(x, weight):
    return ((x @ weight).tanh() * 0.5 + x.sin()).cos() - 0.1


@pytest.mark.parametrize("limit", [100, 113, 257])
def test_a_loop_that_never_reads_is_cut_where_it_repeats(monkeypatch, limit):
    set_limit(monkeypatch, limit)

    def program(device):
        x, weight = ramp(2, 2).to(device).exp(), ramp(2, 2).to(device)
        for _ in range(300):
            x = seven_ops(x, weight)
        return x

    assert_matches_eager(program)
    # The start, the loop, and what is left at the end.
    assert len(sightings()) == 3
    assert max(sightings()) >= 15


def test_a_loop_longer_than_the_limit_is_found_too(monkeypatch):
    set_limit(monkeypatch, 40)
    x = ramp(2).to(LAZY)
    for _ in range(40):
        for size in range(1, 8):
            x = x.repeat(size).view(size, 2).mean(0)
    assert sum(sightings()[2:]) == 0 < sightings()[1] - 5


def test_a_tape_with_no_loop_is_cut_in_the_end(monkeypatch):
    set_limit(monkeypatch, 10)
    x = ramp(2).to(LAZY)
    for i in torch.randint(6, (60,)).tolist():
        x = (torch.sin, torch.cos, torch.tanh, torch.erf, torch.neg, torch.abs)[i](x)
    assert count("ExecuteInterpreted") >= 1


@pytest.mark.parametrize(
    "batch", [lambda: torch.ones(100).to(LAZY), lambda: torch.rand(100, device=LAZY) * 0 + 1]
)
def test_uploads_and_draws_are_cut_before_they_fill_the_memory(monkeypatch, batch):
    monkeypatch.setattr(tape, "MAX_UPLOADED_BYTES", 1000)
    total = torch.zeros(()).to(LAZY)
    for _ in range(60):
        total += batch().sum()
        assert states[0].tape.hints.uploaded <= 2000
    assert count("UncachedCompile") <= 3 and count("CachedCompile") >= 10
    assert total.item() == 6000


def test_cuts_and_keys_do_not_depend_on_the_collector(monkeypatch):
    set_limit(monkeypatch, 100)

    def run(collect):
        cuts.cache.clear()
        x, weight = ramp(2, 2).to(LAZY), ramp(2, 2).to(LAZY)
        for _ in range(60):
            cycle = [x := seven_ops(x, weight)]
            cycle.append(cycle)
            collect()
        x.cpu()
        return [(len(x.program.instructions), x.sightings) for x in cuts.cache.entries()]

    gc.disable()
    try:
        assert run(lambda: None) == run(lambda: gc.collect(0))
    finally:
        gc.enable()
