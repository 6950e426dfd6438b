"""Values on which a compiler's arithmetic is apt to differ from eager's."""

import math

import pytest
import sweep_edges
import torch
from helpers import CheckingBackend, assert_matches_eager, count, fallbacks, use

import torch_lazy


@pytest.fixture(params=["inductor", "xla", "torchscript"])
def compiler(request, monkeypatch):
    if request.param == "xla":
        pytest.importorskip("jax")
    use(request.param)
    monkeypatch.setattr(torch_lazy.config, "check", "off")
    return request.param


def test_quotients_remainders_and_small_arguments(compiler):
    def program(device):
        x = torch.tensor([3.0, 0.7, -0.6, 6e9, 1e12, -4.5, 0.0] * 5).to(device)
        y = torch.tensor([0.1, 0.1, 0.2, 13.0, -3.0, math.inf, -2.0] * 5).to(device)
        small = torch.logspace(-12, -3, 35).to(device)
        results = [x // y, x // 0.1, x.double() // 0.1, x % y, x % 0.3, small.expm1()]
        results += [small.atanh(), small.double().expm1(), torch.nn.functional.elu(-small)]
        torch_lazy.mark_step()
        return results[:3], [each[:3].long() for each in results[:3]], results[3:]

    assert_matches_eager(program, rtol=3e-7, atol=0)
    assert count("BackendCompile") >= 1 and not fallbacks()


def test_a_share_of_the_sweep(compiler):
    chosen = sweep_edges.share_of([torch.float32, torch.bfloat16, torch.int8], 0.02, seed=0)
    found = dict(sweep_edges.sweep(compiler, chosen))
    assert len(found) > 20 and not {name: text for name, text in found.items() if text}


def test_a_share_of_the_sweep_in_scalar_loops():
    chosen = sweep_edges.share_of([torch.float32, torch.int8], 0.01, seed=1)
    with sweep_edges.scalar_loops("inductor"):
        found = dict(sweep_edges.sweep("inductor", chosen))
    assert len(found) > 5 and not {name: text for name, text in found.items() if text}


def test_a_scalar_loop_adds_many_equal_terms_as_closely_as_eager():
    def program(device):
        rows = [torch.full((3, 1100), 0.1, dtype=x).to(device) for x in (torch.float, torch.double)]
        return [x.sum(1) for x in rows]

    use("inductor")
    with sweep_edges.scalar_loops("inductor"):
        single, double = (x.cpu() for x in program("lazy"))
    assert count("ExecuteCompiled") == 1 and not count("ExecuteChecked")
    torch.testing.assert_close(single, program("cpu")[0], rtol=5e-7, atol=0)
    torch.testing.assert_close(double, program("cpu")[1], rtol=1e-15, atol=0)


def test_the_sweep_finds_an_error_of_a_few_last_places():
    class Inexact(CheckingBackend):
        def compile(self, graph):
            run = super().compile(graph)
            return lambda *inputs: [x * (1 + 2**-20) for x in run(*inputs)]

    torch_lazy.register_backend("inexact", Inexact)
    chosen = sweep_edges.share_of([torch.float32], 1, seed=0, only=["tanh"])
    ((_, text),) = sweep_edges.sweep("inexact", chosen)
    assert "gives" in text
