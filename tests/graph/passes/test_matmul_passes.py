"""The Inductor backend's passes over a graph keep its function, and do what they are for."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import CheckingBackend, assert_matches_eager, ramp, use

import torch_lazy
from torch_lazy.graph.passes import narrowing, sums

aten = torch.ops.aten


@pytest.fixture
def matmuls():
    """Runs graphs through the passes. Call it for the last one's matmuls: rows, inner, columns."""

    class Rewriting(CheckingBackend):
        accepts_sizes = True

        def compile(self, graph):
            graph = narrowing.with_matmuls_narrowed(graph)
            return super().compile(sums.with_summed_matmuls_joined(graph))

    torch_lazy.register_backend("rewriting", Rewriting)
    use("rewriting")
    return lambda: [
        (math.prod(node.args[-2].shape[:-1]), *node.args[-1].shape[-2:])
        for node in CheckingBackend.graphs[-1].nodes
        if node.op in (aten.mm.default, aten.addmm.default, aten.bmm.default)
    ]


def encode(device, is_causal=False, length=6):
    x, weight = ramp(2, length, 8).to(device), ramp(8, 8).to(device) / 4
    q, k, v = (F.linear(x, weight + i).view(2, -1, 2, 4).transpose(1, 2) for i in (0, 0.1, 0.2))
    mask = None if is_causal else ramp(2, 1, length, length).to(device)
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)
    x = F.layer_norm(x + F.linear(mixed.transpose(1, 2).flatten(2), weight, weight[0]), [8])
    return F.linear(F.gelu(x) * x.square().mean(-1, keepdim=True), weight)


def test_only_the_token_that_is_read_goes_through_the_last_layer(matmuls):
    assert_matches_eager(lambda device: encode(device)[:, -1] + 1)
    assert sorted(rows for rows, *_ in matmuls()) == [2, 2, 2, 12, 12]


@pytest.mark.parametrize("token", [0, -1])
def test_so_it_does_with_symbolic_lengths(matmuls, token):
    for length in (5, 7, 11, 2, 13):
        assert_matches_eager(lambda device, n=length: encode(device, length=n)[:, token] + 1)
    assert sorted(str(rows) for rows, *_ in matmuls()) == ["2", "2", "2", "2*s0", "2*s0"]


def test_causal_attention_keeps_all_its_queries(matmuls):
    assert_matches_eager(lambda device: encode(device, is_causal=True)[:, 2] + 1)
    assert sorted(rows for rows, *_ in matmuls()) == [2, 2, 12, 12, 12]


@pytest.mark.parametrize("also", [lambda x: x, lambda x: x[:, 1] + 1, lambda x: x.sum()])
def test_a_matmul_that_is_read_elsewhere_too_stays_whole(matmuls, also):
    assert_matches_eager(lambda device: [(x := encode(device))[:, 0] + 1, also(x)])
    assert {rows for rows, *_ in matmuls()} == {12}


STEPS = [
    lambda x, r: x @ ramp(x.shape[-1], 4).to(x.device) / 2,
    lambda x, r: F.linear(x, ramp(6, x.shape[-1]).to(x.device) / 2, ramp(6).to(x.device)),
    lambda x, r: x @ ramp(len(x), x.shape[-1], 4).to(x.device) / 2,
    lambda x, r: x.permute(r.sample(range(3), 3)),
    lambda x, r: x.reshape(r.sample(x.shape, 3)),
    lambda x, r: (
        x.sin() + ramp(*(r.choice([1, n]) for n in x.shape[r.randrange(3) :])).to(x.device)
    ),
    lambda x, r: x.softmax(r.randrange(-3, 3)),
    lambda x, r: x - x.mean(r.randrange(-3, 3), keepdim=True),
    lambda x, r: x.sum(r.randrange(3), keepdim=True).expand(x.shape).cos(),
    lambda x, r: F.layer_norm(x, x.shape[r.randrange(1, 3) :], eps=0.1),
    lambda x, r: x.cumsum(r.randrange(3)),
    lambda x, r: x.double().clone().float(),
]


def test_a_slice_of_a_random_chain_is_eagers(matmuls):
    def program(device, seed):
        r = random.Random(seed)
        x = r.choice(STEPS[:3])(ramp(4, 6, 4).to(device), r)
        for step in r.choices(STEPS, k=4):
            x = step(x, r)
        return x.narrow(r.randrange(3), r.randrange(3), r.randint(1, 2)) + 1

    narrowed = 0
    for seed in range(60):
        assert_matches_eager(functools.partial(program, seed=seed), rtol=1e-4, atol=1e-4)
        narrowed += matmuls()[0] not in [(24, 4, 4), (24, 4, 6)]
    assert narrowed >= 10  # Most chains mix the sliced dimension somewhere.


def recurrent_gradient(device, length, batch=2):
    weight = (ramp(12, 24) / 8).to(device).requires_grad_()
    hidden = ramp(batch, 12).to(device)
    for x in ramp(length, batch, 12).to(device):
        hidden = F.linear(torch.cat([x, hidden], 1), weight).tanh()
    return torch.autograd.grad(hidden.sum(), weight)


def test_a_recurrent_weights_gradient_is_one_matmul_and_the_inputs_is_none(matmuls):
    assert_matches_eager(lambda device: recurrent_gradient(device, 5))
    backward = sorted(matmuls()[5:])
    assert backward[:4] == [(2, 12, 12)] * 4 and [inner for _, inner, _ in backward[4:]] == [10]


def test_so_it_is_with_a_symbolic_batch(matmuls):
    for batch in (2, 3, 5, 7):
        assert_matches_eager(functools.partial(recurrent_gradient, length=5, batch=batch))
    assert [str(inner) for rows, inner, _ in matmuls() if isinstance(rows, int)] == ["5*s0"]


@pytest.mark.parametrize("limit", [("MAX_TERMS", 4), ("MAX_ELEMENTS", 1)])
def test_a_long_sum_is_joined_in_parts(matmuls, monkeypatch, limit):
    """Four terms' factors have as many elements as the weight."""
    monkeypatch.setattr(sums, *limit)
    assert_matches_eager(lambda device: recurrent_gradient(device, 9))
    assert sorted(inner for rows, inner, _ in matmuls() if rows > 2) == [2, 8, 8]


def test_a_partial_sum_that_is_kept_is_not_computed_twice(matmuls):
    def program(device):
        totals = [ramp(8, 8).to(device)]
        for a in ramp(9, 8, 2).to(device):
            totals.append(a @ a.t().cos() + totals[-1])
        return totals[4], totals[9]

    assert_matches_eager(program)
    assert matmuls() == [(8, 8, 8), (8, 10, 8)]
