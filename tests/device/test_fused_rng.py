"""`config.rng = "fused"`."""

import pytest
import torch
from helpers import LAZY, assert_same, count, fallbacks, ramp, use
from torch.utils.checkpoint import checkpoint

import torch_lazy


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    monkeypatch.setattr(torch_lazy.config, "rng", "fused")


DRAWS = {
    "rand": lambda x: torch.rand_like(x),
    "uniform": lambda x: x.uniform_(-2, 5),
    "normal": lambda x: x.normal_(1, 3),
    "bernoulli": lambda x: x.bernoulli_(0.3),
    "exponential": lambda x: x.exponential_(2),
    "cauchy": lambda x: x.cauchy_(1, 2),
    "log_normal": lambda x: x.log_normal_(0, 0.5),
    "geometric": lambda x: x.geometric_(0.3),
    "randint": lambda x: torch.randint_like(x, -3, 9),
    "random": lambda x: x.random_(1000),
    "dropout": lambda x: torch.nn.functional.dropout(x, 0.25),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_distribution_is_eagers(name, dtype):
    size = 20_000
    ours, eagers = (DRAWS[name](torch.ones(size, dtype=dtype, device=x)) for x in (LAZY, "cpu"))
    assert count("lazy::arange") and not fallbacks()
    ours, eagers = ours.cpu().sort().values, eagers.sort().values
    below = [torch.searchsorted(each, eagers, right=True) for each in (ours, eagers)]
    # Kolmogorov and Smirnov's statistic, at a level of 0.001.
    assert (below[0] - below[1]).abs().max() / size < 1.95 * (2 / size) ** 0.5


def test_neighbours_and_successive_draws_are_uncorrelated():
    a, b = (torch.rand(50_001, device=LAZY).cpu() for _ in range(2))
    correlations = torch.stack([a[:-1], a[1:], b[:-1], b[1:]]).corrcoef() - torch.eye(4)
    assert correlations.abs().max() < 0.02


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_short_float_is_never_rounded_up_to_one(dtype):
    assert torch.rand(20_000, dtype=dtype, device=LAZY).max().item() < 1


def masks(steps=4):
    torch.manual_seed(7)
    return [torch.dropout(torch.ones(64, device=LAZY), 0.5, True).cpu() for _ in range(steps)]


def test_steps_get_fresh_numbers_from_one_graph_and_a_seed_repeats(every_backend):
    first = masks()
    assert len({tuple(each.tolist()) for each in first}) == 4
    assert count("UncachedCompile") == 1 and count("BackendCompile") <= 1
    use("interpreter")
    assert_same(masks(), first, rtol=0, atol=0)


def test_a_checkpoint_recomputes_the_same_mask():
    x = ramp(200).to(LAZY).requires_grad_()
    y = checkpoint(lambda x: torch.dropout(x, 0.5, True), x, use_reentrant=False)
    y.sum().backward()
    assert_same(x.grad != 0, y != 0)


def test_a_generator_of_the_users_is_used_and_bad_arguments_are_refused():
    state = torch.get_rng_state()
    a, b = (torch.randn(9, generator=torch.Generator().manual_seed(1), device=LAZY) for _ in "ab")
    assert_same(a, b, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(RuntimeError, match="p to be in"):
        a.bernoulli_(1.5)
