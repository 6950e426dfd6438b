"""Values on which a compiler's arithmetic is apt to differ from eager's."""

import math

import pytest
import torch
from helpers import assert_matches_eager, count, fallbacks, use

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
