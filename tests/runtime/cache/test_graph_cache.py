"""What makes a new graph or a new compile, and what does not."""

import gc
import math

import pytest
import torch
from helpers import LAZY, CheckingBackend, assert_matches_eager, assert_same, count, ramp, use

from torch_lazy import mark_step, metrics
from torch_lazy.runtime import cuts, events
from torch_lazy.runtime.cache import graphs
from torch_lazy.trace import recorder, source_lines
from torch_lazy.trace.storage import pool

SCALAR_OPS = {
    "add": lambda x, s: x + s,
    "alpha": lambda x, s: torch.add(x, x, alpha=s),
    "rsub": lambda x, s: s - x,
    "mul in place": lambda x, s: x.float().mul_(s),
    "div": lambda x, s: x / s,
    "compare": lambda x, s: x >= s,
    "clamp": lambda x, s: x.clamp(max=s),
    "fill": lambda x, s: torch.full_like(x, s),
    "masked_fill": lambda x, s: x.masked_fill(x > 0, s),
    "where": lambda x, s: torch.where(x > 0, x, s),
    "base": lambda x, s: s ** x.abs(),
    "0-d CPU tensor": lambda x, s: x * torch.tensor(s),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("name", SCALAR_OPS)
def test_a_floats_value_makes_no_graph_and_no_compile(name, dtype):
    use("checking")

    def program(device):
        x, results = ramp(6, dtype=torch.float32 if name == "alpha" else dtype).to(device), []
        for scalar in (0.3, 1.0, 0.0, -0.0, 2.5):
            results.append(SCALAR_OPS[name](x.clone(), scalar))
            mark_step()
        return results

    assert_matches_eager(program)
    assert (count("UncachedCompile"), count("BackendCompile")) == (1, 1)


@pytest.mark.parametrize("op", [torch.add, torch.pow, torch.remainder, torch.eq])
def test_a_constant_is_generalised_once(op):
    use("checking")

    def program(device):
        results = []
        for scalar in (2, 2, 3, 1, 5):
            results.append(op(ramp(6).to(device), scalar))
            mark_step()
        return results

    assert_matches_eager(program)
    assert (count("UncachedCompile"), count("BackendCompile")) == (1, 2)


def test_a_scalar_that_cannot_be_an_input_is_interpreted_when_it_changes():
    use("checking", compile="background")

    def program(device):
        results = []
        for slope in (0.1, 0.1, 0.2, 0.3, 0.4, 0.5):
            results.append(torch.nn.functional.leaky_relu(ramp(6).to(device), slope))
            mark_step()
            torch.lazy.wait_compiles()
        return results

    assert_matches_eager(program)
    assert (count("UncachedCompile"), count("BackendCompile")) == (1, 2)


def test_constants_tell_zeros_apart_and_accept_nan():
    use("checking")
    x = torch.tensor([-1.0]).to(LAZY)
    results = []
    for value in (0.0, -0.0, math.nan, float("nan")):
        results.append(torch.threshold(x, 0, value))
        mark_step()
    assert [str(each.item()) for each in results] == ["0.0", "-0.0", "nan", "nan"]
    assert count("BackendCompile") == 3


def test_the_key_has_sizes_strides_scalar_types_and_aliasing():
    x, y = ramp(2, 2).to(LAZY), ramp(2, 2).to(LAZY)
    for step in (
        lambda: x * y,
        lambda: x * x,
        lambda: x * y.t(),
        lambda: x * y[0],
        lambda: x * 2,
        lambda: x * 2.0,
    ):
        step()
        mark_step()
    assert (count("UncachedCompile"), count("CachedCompile")) == (6, 0)


def test_outputs_grow_to_the_union_of_what_has_been_live():
    use("checking")
    x = ramp(3).to(LAZY)
    for keep in (False, True, False, True):
        middle = x.exp()
        result = middle + 1
        if not keep:
            del middle
        mark_step()
    assert_same([middle, result], [ramp(3).exp(), ramp(3).exp() + 1])
    assert [len(graph.outputs) for graph in CheckingBackend.graphs] == [1, 2]
    assert count("UncachedCompile") == 1


def test_a_loop_without_mark_step_is_cut_after_each_optimizer_step():
    use("checking", compile="background")

    def program(device):
        model = torch.nn.Linear(3, 2).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(10):
            model(ramp(4, 3).to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.weight

    assert_matches_eager(program)
    assert (count("UncachedCompile"), count("CachedCompile"), count("MarkStep")) == (1, 9, 0)


def test_the_graph_cache_drops_what_has_gone_unused_longest(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 3)
    for size in (1, 2, 1, 3, 1, 4, 1, 5, 1, 2):
        ramp(size).to(LAZY).neg()
        mark_step()
    assert len(cuts.cache) == 3
    assert (count("UncachedCompile"), count("CachedCompile")) == (6, 4)


def objects_after(steps, step):
    for i in steps:
        step(i)
    gc.collect()
    return len(gc.get_objects())


def test_ever_new_shapes_fill_no_cache_without_bound(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 8)
    monkeypatch.setattr(recorder, "SIGNATURES_PER_OP", 8)
    monkeypatch.setattr(source_lines, "MAX_BRANCHES", 16)
    monkeypatch.setattr(events, "MAX_SPANS", 16)
    metrics.reset()
    monkeypatch.setattr(pool, "MAX_SHELLS", 16)

    def step(i):
        torch.ones(i, device=LAZY).erfc().erfinv()
        mark_step()

    early = objects_after(range(1, 200), step)
    assert objects_after(range(200, 1200), step) < early + 200


def test_what_recorded_a_graph_goes_with_it(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 8)
    monkeypatch.setattr(events, "MAX_SPANS", 16)
    metrics.reset()

    def step(i):
        for size in (i, 1):
            torch.ones(size, device=LAZY).erfc().erfinv()
            mark_step()

    early = objects_after(range(2, 102), step)
    assert objects_after(range(102, 402), step) < early + 200
    assert count("UncachedCompile") == 401


@pytest.mark.parametrize("steps", [2_000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_thousands_of_training_steps_keep_nothing(monkeypatch, steps):
    monkeypatch.setattr(events, "MAX_SPANS", 16)
    metrics.reset()
    use("checking", compile="background")
    weight = ramp(2, 2).to(LAZY).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.01)

    def step(i):
        optimizer.param_groups[0]["lr"] = 1 / (100 + i)
        (torch.rand(2, 2, device=LAZY) @ weight).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        mark_step()
        if i == 5:
            torch.lazy.wait_compiles()

    early = objects_after(range(100), step)
    assert objects_after(range(100, steps), step) < early + 50
