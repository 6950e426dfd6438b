"""Graphs that differ only in sizes share one executable."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import LAZY, CheckingBackend, assert_matches_eager, count, ramp, use
from models import llama

import torch_lazy
from torch_lazy.graph.sizes import NotPolynomial, Symbols
from torch_lazy.lowering.fitting import Fit


class Symbolic(CheckingBackend):
    accepts_sizes = True


torch_lazy.register_backend("symbolic", Symbolic)


def test_polynomials_agree_with_integers_wherever_their_assumptions_hold():
    chooser, compared = random.Random(0), 0
    for _ in range(300):
        a, b, c = (chooser.randint(1, 6) for _ in range(3))

        def compute(s, t, a=a, b=b, c=c):
            whole = (s * a + b) * (t - 1)
            return (
                whole // (t - 1),
                (whole * 4 + c) % 4,
                (s * t * a + b) // t,
                s * c > t + a,
                -whole,
            )

        symbols = Symbols([chooser.randint(2, 20), chooser.randint(2, 20)])
        try:
            results = compute(symbols[0], symbols[1])
        except NotPolynomial:
            continue
        values = [chooser.randint(2, 20), chooser.randint(2, 20)]
        if symbols.allow(values):
            compared += 1
            assert [x if isinstance(x, int) else x.at(values) for x in results] == [
                *compute(*values)
            ]
    assert compared > 100


def test_a_fit_finds_the_symbols_and_refuses_what_it_does_not_describe():
    def integers(b, s):
        return [(b, s, 64), (s + 1, 64 * b * s), (s * s * 8, 7)]

    fit = Fit([integers(2, 10), integers(3, 17), integers(5, 12), integers(4, 31)])
    assert fit.sizes_for(integers(9, 100)) == (9, 100)
    assert fit.sizes_for([(9, 100, 65), *integers(9, 100)[1:]]) is None


def strided_writes(x):
    x[:, 1:] += x[:, :-1].clone()
    x[:, -1] = 5.0
    x.t()[::1, 0].mul_(2)
    return x


PROGRAMS = {
    "pointwise": lambda x: (x * 2.5 + x.t().contiguous().t()).sum(0) / x.shape[1],
    "windows": lambda x: (x[:, -1] + x[-1, 0], x[:, 1:].flatten().cos(), x.unfold(0, 2, 1) + 1),
    "writes": strided_writes,
    "square": lambda x: (x.t() @ x).tril().softmax(-1).diagonal().clone(),
    "cat": lambda x: torch.cat([x, x[:, :1], x], 1).exp(),
    "halves": lambda x: x[:, ::2].sin(),
    "arange": lambda x: x + torch.arange(x.shape[1], device=x.device) * x.shape[1],
    "index": lambda x: x[:, torch.full((3,), x.shape[1] - 1).to(x.device)],
    "pool": lambda x: F.max_pool1d(F.pad(x, (1, 1)), 2).cumsum(1),
    "unbind": lambda x: sum(torch.stack([x, x * x, x + 1]).unbind()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_length_gives_eagers_answer(name):
    use("symbolic")

    def program(device):
        results = []
        for length in (6, 9, 12, 7, 8, 4, 5, 64, 3, 2, 1, 33, 10):
            results.append(PROGRAMS[name](ramp(4, length).to(device)))
            torch_lazy.mark_step()
        return results

    assert_matches_eager(program)
    assert any(graph.symbols for graph in CheckingBackend.graphs)
    assert count("BackendCompile") <= 8


def test_two_sizes_that_vary_are_two_symbols():
    use("symbolic", compile="background")

    def program(device):
        results = []
        for step, shape in enumerate([(2, 5), (3, 9), (7, 6), (4, 4), (8, 20), (30, 3)]):
            results.append(ramp(*shape, 3).to(device).flatten(0, 1).relu().sum(1).cpu())
            if step == 2:
                torch_lazy.wait_compiles()
        return results

    assert_matches_eager(program)
    assert (count("BackendCompile"), count("ExecuteCompiled")) == (1, 3)
    assert str(CheckingBackend.graphs[0]).startswith("graph(%0: float32[s0, s1, 3], s0: int, s1")


def fine_tune(device):
    model = llama(layers=1)[0].to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for step, length in enumerate(random.Random(0).sample(range(5, 45), 40)):
        tokens = torch.randint(96, (2, length)).to(device)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == 4:
            torch_lazy.wait_compiles()
            interpreted = count("ExecuteInterpreted")
    assert count("ExecuteInterpreted") == interpreted
    return losses


def test_forty_lengths_take_a_few_compiles():
    use("symbolic", compile="background")
    assert_matches_eager(fine_tune, atol=1e-4, rtol=1e-4)
    assert 1 <= count("BackendCompile") <= 3


@pytest.mark.parametrize("backend_name", ["symbolic", "inductor"])
def test_a_growing_cache_is_compiled_once(backend_name):
    use(backend_name, compile="background")

    def program(device):
        keys, x = ramp(2, 2, 8).to(device), ramp(2, 1, 8).to(device)
        for step in range(20):
            keys = torch.cat([keys, x], 1)
            x = (x @ keys.transpose(1, 2)).softmax(-1) @ keys + keys[:, -2:-1] * 0.5
            torch_lazy.mark_step()
            if step == 3:
                torch_lazy.wait_compiles()
        return x

    assert_matches_eager(program, atol=1e-4, rtol=1e-4)
    assert (count("BackendCompile"), count("ExecuteCompiled")) == (1, 16)


def test_sizes_that_the_compiler_refuses_are_interpreted_and_then_get_a_compile_of_their_own():
    class Ranged(Symbolic):
        def compile(self, graph):
            executable = super().compile(graph)
            executable.is_long = graph.symbols[0] > 10
            return executable

        def fits_sizes(self, executable, sizes):
            return executable.is_long == (sizes[0] > 10)

    torch_lazy.register_backend("ranged", Ranged)
    use("ranged", compile="background")
    runs = []
    for size in (3, 4, 5, 6, 20, 30, 7):
        ramp(size).to(LAZY).cos().cpu()
        torch_lazy.wait_compiles()
        runs.append(count("ExecuteCompiled"))
    assert (runs, count("BackendCompile")) == ([0, 0, 0, 1, 1, 2, 3], 2)


def test_a_backend_without_symbols_compiles_no_shape_that_was_seen_once():
    use("checking", compile="background")
    for size in range(2, 40):
        ramp(size).to(LAZY).cos().cpu()
        torch_lazy.wait_compiles()
    assert count("BackendCompile") == 0


def test_a_moving_index_makes_no_new_graph_and_at_most_one_more_compile():
    use("checking", compile="background")

    def program(device):
        cache = torch.zeros(2, 12, 3).to(device)
        for t in (0, 0, 0, *range(1, 12)):
            cache[:, t] = ramp(2, 3).to(device) + cache[:, t - 1]
            torch_lazy.mark_step()
            torch_lazy.wait_compiles()
        return cache

    assert_matches_eager(program)
    assert (count("UncachedCompile"), count("BackendCompile")) == (1, 2)
    assert count("ExecuteInterpreted") == 3


def test_a_family_keeps_each_backends_executables_apart():
    runs = []

    class Logging(Symbolic):
        def compile(self, graph):
            executable = super().compile(graph)
            return lambda *inputs: runs.append(inputs[0].numel()) or executable(*inputs)

    torch_lazy.register_backend("logging", Logging)
    for name, sizes in [("symbolic", [3]), ("logging", [4, 5, 6]), ("symbolic", [3])]:
        use(name)
        for size in sizes:
            ramp(size).to(LAZY).cos().cpu()
    assert runs == [4, 5, 6]
