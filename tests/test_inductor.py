"""What the Inductor backend adds to Inductor."""

import pytest
import torch
from helpers import CheckingBackend, assert_matches_eager, assert_same, count, fallbacks, ramp, use

import torch_lazy
from torch_lazy.backends.inductor import products, sweeps


def test_a_write_in_place_never_spoils_a_read():
    use("inductor", compile="background")

    def program(device):
        u, v, w, x, y, z = tensors = [ramp(128, 128).add(i).to(device) for i in range(6)]
        large = ramp(256, 256).to(device)
        order = torch.arange(128).flip(0).to(device)
        for t in (1, 2, 3):
            for each in tensors:
                each[0] = 1.5  # Inductor renames a buffer that has been written.
            u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
            SWEEPS["interior"](large)
            v[1:] = v[:-1].clone()
            w[t : t + 6] = w[t - 1 : t + 5] + 1
            x[order] = x * 0.5
            y.copy_(y.flip(0))
            before = z[:-1] * 3
            z[1:] = v[1:] + 1
            torch_lazy.mark_step()
            torch_lazy.wait_compiles()
        return tensors, large, before

    assert_matches_eager(program)
    assert count("ExecuteCompiled") == 1 and not fallbacks()


SWEEPS = {
    "interior": lambda u: u[1:-1, 2:-1].copy_(u[:-2, 1:-2] + u[2:, 3:]),
    "rows": lambda u: u[1:].add_(u[:-1] * 0.5),
    "transposed": lambda u: u.t()[:-1].copy_(u.t()[1:] * 2),
    "own elements": lambda u: u[1:].mul_(2),
    "one row": lambda u: u[0].copy_(u[1] + u[2]),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_is_rewritten_to_the_same_function(name, monkeypatch):
    class Rewriting(CheckingBackend):
        def compile(self, graph):
            return super().compile(sweeps.with_sweeps_out_of_place(graph))

    def program(device):
        u = ramp(24, 24).to(device)
        for _ in range(2):
            SWEEPS[name](u)
        return u

    monkeypatch.setattr(sweeps, "MIN_ELEMENTS", 1)
    torch_lazy.register_backend("rewriting", Rewriting)
    use("rewriting")
    assert_matches_eager(program)
    if name != "transposed":
        assert bool(CheckingBackend.graphs[0].donations) is (name in ("own elements", "one row"))


@pytest.mark.parametrize("bias", [None, ramp(96)])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False)])
def test_every_route_of_a_product_is_right_also_into_part_of_a_buffer(bias, transposed):
    a, b = (ramp(96, 96).t() if each else ramp(96, 96) for each in transposed)
    products._chosen.clear()
    for _ in range(2 * products.TRIALS + 2):
        own, whole = torch.empty(96, 96), torch.zeros(2, 96, 96)
        for out in (own, whole[1], own):
            products.mm(a, b, out=out) if bias is None else products.addmm(bias, a, b, out=out)
        expected = a @ b + (0 if bias is None else bias)
        assert_same(
            [own, whole], [expected, torch.stack([0 * expected, expected])], atol=1e-3, rtol=0
        )
    assert [*products._chosen.values()] in ([products._by_aten], [products._by_onednn])
