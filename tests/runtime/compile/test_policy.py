"""The default policy, with its own thresholds, on a clock that each interpreted run advances."""

from types import SimpleNamespace

import pytest
from helpers import LAZY, CheckingBackend, assert_same, count, ramp, use

import torch_lazy
from torch_lazy.runtime import cuts
from torch_lazy.runtime.compile import queue


class Symbolic(CheckingBackend):
    accepts_sizes = True


@pytest.fixture
def no_decisions_by_the_clock():
    """In place of the suite's, which raises the thresholds."""


@pytest.fixture
def steps(monkeypatch):
    """Call it with each step's length, and the seconds that interpreting one takes."""
    clock, interpret = SimpleNamespace(now=1.0, step=0.0), cuts.interpret

    def interpret_slowly(*args):
        clock.now += clock.step
        return interpret(*args)

    def run(lengths, seconds):
        clock.step = seconds
        for length in lengths:
            assert_same(ramp(length).to(LAZY).cos(), ramp(length).cos())
            queue.wait()

    monkeypatch.setattr(cuts, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(cuts, "interpret", interpret_slowly)
    torch_lazy.register_backend("symbolic", Symbolic)
    use("checking", compile="background")
    torch_lazy.config.check = "first"
    return run


def test_a_graph_is_compiled_once_it_has_cost_a_second_and_checked_once(steps):
    steps([3] * 3, seconds=0.3)
    assert not count("BackendCompile")
    steps([3], seconds=0.3)
    assert (count("BackendCompile"), count("ExecuteCompiled")) == (1, 0)
    steps([3] * 5, seconds=0.3)
    assert (count("BackendCompile"), count("ExecuteCompiled"), count("ExecuteChecked")) == (1, 5, 1)


def test_a_graph_that_runs_once_is_never_compiled(steps):
    steps([3], seconds=100)
    assert not count("BackendCompile")


def test_a_graph_that_only_reads_large_weights_must_have_cost_more(steps):
    steps([], seconds=0.3)
    weights, compiles = ramp(2000, 2000).to(LAZY), []
    for _ in range(14):
        weights.mv(weights[0]).cpu(), queue.wait()
        compiles.append(count("BackendCompile"))
    assert compiles == [0] * 13 + [1]


def test_a_longer_graph_must_have_cost_more(steps):
    steps([], seconds=0.3)
    for turn in range(1, 8):
        assert not count("BackendCompile"), turn
        x = ramp(3).to(LAZY)
        for _ in range(200):
            x = x.neg()
        x.cpu()
        queue.wait()
    assert count("BackendCompile") == 1


def test_each_further_shape_must_cost_more_than_the_last(steps):
    steps([3] * 2, seconds=0.6)
    steps([4] * 3, seconds=0.6)
    assert count("BackendCompile") == 1
    steps([4], seconds=0.6)
    assert count("BackendCompile") == 2


def test_shapes_that_never_repeat_share_one_compile(steps):
    use("symbolic", compile="background")
    steps(range(3, 13), seconds=0.3)
    assert [bool(graph.symbols) for graph in CheckingBackend.graphs] == [True]
    assert (count("ExecuteInterpreted"), count("ExecuteChecked")) == (4, 2)


def test_a_shape_that_takes_nearly_all_the_time_gets_code_of_its_own(steps):
    use("symbolic", compile="background")
    steps([4, 5], seconds=0.01)
    steps([3] * 5, seconds=0.3)
    assert [bool(graph.symbols) for graph in CheckingBackend.graphs] == [False]
    assert CheckingBackend.graphs[0].inputs[0].shape == (3,)
