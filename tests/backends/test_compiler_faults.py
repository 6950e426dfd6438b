"""Programs that a compiler, left to itself, gets wrong by how it rewrites or schedules them."""

import functools
import importlib.util

import pytest
import sweep_programs
import torch
import torch.nn.functional as F
from helpers import CPU, LAZY, CheckingBackend, assert_same, count, ramp, use

import torch_lazy
from torch_lazy.backends.inductor.passes import workarounds

needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
BACKENDS = ["inductor", "torchscript", pytest.param("xla", marks=needs_jax)]
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(torch_lazy.config, "check", "off")


@case
def attention_over_the_other_axis(device):
    query, key = ramp(2, 5, 4).to(device), ramp(2, 5, 4).flip(1).to(device)
    return (query @ key.mT).softmax(-2) @ key


@case
def flat_positions_of_extrema(device):
    image, filters = ramp(1, 2, 7, 9).to(device), ramp(5, 2, 2, 2).to(device)
    turned = ramp(6, 20).to(device).t() * 2
    return F.conv2d(image, filters).relu().argmax(), turned.argmin(), turned.argmax(keepdim=True)


@case
def a_value_equals_its_own_maximum(device):
    x = ramp(40, 3).to(device).requires_grad_()
    (slope,) = torch.autograd.grad(F.gelu(x).amax(1).sum(), x)
    waves = x.detach().sin()
    means = F.avg_pool1d(ramp(4, 60, dtype=torch.bfloat16).to(device), 3)
    totals = ramp(4, 20, 3, dtype=torch.bfloat16).to(device).sum(2)
    return slope, [(y == y.amax(1, keepdim=True)).any(1) for y in (waves, means, totals)]


@case
def writes_to_a_broadcast(device):
    row, at = ramp(1, 6).to(device), torch.tensor([2, 0]).to(device)
    part = ramp(2, 6).to(device)
    return (
        row.neg().expand(3, 6).index_add(0, at, part),
        row.abs().expand(3, 6).index_put((at,), part),
        row.relu().expand(3, 6).slice_scatter(part, 0, 1),
        (row[0] + 1).unfold(0, 3, 1).index_fill(0, at, 5),
    )


@case
def running_sums_of_constants(device):
    ones = torch.ones(2, 5, dtype=torch.bool, device=device)
    fractions = torch.full((5,), 2.5, device=device)
    return ones.cumsum(1, dtype=torch.bfloat16), fractions.cumsum(0, dtype=torch.int32)


@case
def softmax_of_huge_scores(device):
    x = ramp(3, 21).to(device)
    scores, heads = x * 3e13, x.view(1, 1, 3, 21)
    return (
        (x * 1e15).softmax(1),
        (x * 1e25 * 1e25).softmax(1),
        (scores - scores.amax(1, keepdim=True)).exp(),
        F.scaled_dot_product_attention(heads, heads, heads, scale=1e13),
    )


@case
def arithmetic_on_ranges(device):
    i = torch.arange(20, device=device)
    return (
        (i % 4).bool().long(),
        (i + 120).to(torch.int8).long(),
        (i + 2040).half().double(),
        (i + 2**24).float().long(),
        (i.int() * 2_000_000_011) % 13,
        (i * (2**62 + 12345)) // 1000,
        (i - 7) // 3 + (7 - i).fmod(4),
        1 / (i.float() * -1),
    )


@case
def bins_from_ranges_of_fractions(device):
    tenths, line = torch.arange(0, 50, 0.1, device=device), torch.linspace(-1, 1, 37, device=device)
    return (tenths * 10).long(), line == 0, torch.linspace(0, 1, 101, device=device).mul(100).long()


@case
def integers_wrap_in_scalar_code(device):
    largest = torch.tensor(2**63 - 1).to(device)
    return largest + 1 > largest, largest * 2 // 2


@case
def short_integers_stay_short_in_scalar_code(device):
    least, halves = torch.tensor(-128, dtype=torch.int8).to(device), ramp(8).half().to(device)
    sevenths = halves.view(torch.int16).div(7, rounding_mode="trunc")
    return least.abs() < 0, least.div(-1, rounding_mode="trunc") < 0, sevenths.amin()


@case
def squares_and_sizes_of_integers_may_be_negative(device):
    x = torch.tensor([-128, 12, 3], dtype=torch.int8).to(device)
    return x.abs() >= 0, x * x < 0, (x * x).abs(), x.square() >= 0, x.abs().clamp(min=0)


@case
def a_scaled_sum_of_booleans_is_boolean(device):
    first, second = ramp(2, 100).to(device) > 0
    return first.add(second, alpha=3), first.add(second, alpha=0), first.add(second, alpha=3).sum()


@case
def operands_of_two_dtypes(device):
    halves, large = torch.tensor([1, 0.999, -torch.inf]).half().to(device), torch.tensor(-(2**24))
    return (
        F.huber_loss(halves.bfloat16(), halves * 2, reduction="none"),
        F.smooth_l1_loss(halves, large.to(device).expand(3), reduction="none"),
        torch.xlogy(large.to(device).expand(3), halves),
        torch.ones(3, dtype=torch.uint8, device=device).logical_xor(large.to(device)),
    )


@case
def divisors_of_the_least_integer(device):
    x = torch.tensor([-128, -128, 12, 0, -128], dtype=torch.int8).to(device)
    return x.gcd(x.roll(1)), x.gcd(x.flip(0) // 5)


@case
def complex_infinities(device):
    inf, nan = torch.inf, torch.nan
    z = torch.tensor([complex(inf, nan), complex(-inf, inf), 3 - 4j, 0.5 + 2j]).to(device)
    return z.abs(), torch.view_as_real(z.flip(0) / z)[1:2].isnan(), z[2:] / z[2:].flip(0)


@case
def booleans_of_any_origin_mix(device):
    small, flags = ramp(40, dtype=torch.int8).to(device), ramp(40).flip(0).to(device) > 0
    rows = torch.arange(12, device=device).view(2, 6)
    return (
        [compare(small > 0, flags) for compare in (torch.eq, torch.lt, torch.ge)],
        ramp(40).to(device).to(torch.int8).bool().min(),
        (small > 0).view(torch.uint8).clone().view(torch.bool) + torch.arange(40, device=device),
        (rows == rows.amax(1, keepdim=True)).max(1)[1],
    )


@case
def writes_to_the_bits_of_floats(device):
    x, places = ramp(4, 5, 8).to(device), torch.tensor([1, 3]).to(device)
    rows = x[..., 0] * 2
    rows.copy_(rows.flip(-1))
    bits = torch.where(rows.abs() > 1, rows, 1).view(torch.int32)
    return bits.index_fill(1, places, 1) * 2, (x + 1).view(torch.int32).index_fill(1, places, 7)


@case
def a_single_factor_keeps_its_bits(device):
    x, tiny = ramp(40, dtype=torch.float16).to(device), torch.tensor(1e-8).to(device)
    return (x * 1e-4 / tiny).long(), (x * 1e4 * tiny * 1e7).long()


@case
def copies_are_not_their_sources(device):
    x, y, z = (ramp(2, 2).add(i).to(device) for i in range(3))
    copies = x.view(torch.int32).clone(), torch.view_as_complex(y).clone(), z.clone().t().clone()
    old = x.clone().t().clone()
    x.mul_(3), y.copy_(old.t()), z.add_(1)
    return copies, x, y, z


@functools.cache
def compiled_results(backend):
    """All the cases share one graph, since a compile takes seconds."""
    use(backend)
    results = {name: function(LAZY) for name, function in CASES.items()}
    torch_lazy.mark_step(wait=True)
    assert count("ExecuteCompiled") == 1 and not count("ExecuteInterpreted")
    return torch.utils._pytree.tree_map(torch.Tensor.cpu, results)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("compiler", BACKENDS)
def test_it_gives_eagers_answer(compiler, name):
    assert_same(compiled_results(compiler)[name], CASES[name](CPU))


@pytest.mark.parametrize("compiler", BACKENDS)
def test_a_graph_whose_results_are_all_dead(compiler):
    use(compiler)
    x = ramp(3).to(LAZY)
    x.sin()
    torch_lazy.mark_step(wait=True)
    assert_same(x, ramp(3))


@pytest.mark.parametrize("compiler", BACKENDS)
def test_random_programs(compiler):
    assert not list(sweep_programs.sweep(compiler, range(6), shrinks=False))


def test_the_sweep_finds_a_planted_fault_and_shrinks_it():
    class Unflipping(CheckingBackend):
        def compile(self, graph):
            module = graph.to_fx()
            for node in module.graph.find_nodes(
                op="call_function", target=torch.ops.aten.flip.default
            ):
                node.update_arg(1, [])
            module.recompile()
            return module

        accepts_donations = False

    torch_lazy.register_backend("unflipping", Unflipping)
    failure = next(sweep_programs.sweep("unflipping", range(200)))
    assert ".flip(" in failure and failure.count(" = ") == 1


def test_stock_inductor_keeps_its_rewrites():
    from torch._inductor import config, index_propagation

    compiled_results("inductor")
    assert config.pattern_matcher and config.joint_graph_constant_folding
    assert index_propagation.IndexPropagation.propagate_sympy.__name__ == "propagate_sympy"


def test_wide_logits_overflow_in_their_targets_dtype():
    def loss(device):
        logits = torch.tensor([-1e300, 2], dtype=torch.float64).to(device)
        return F.binary_cross_entropy_with_logits(logits, torch.zeros(2).to(device))

    use("inductor")
    assert_same(loss(LAZY), loss(CPU))


def test_a_store_that_would_overrun_its_buffer_fails_the_compile(monkeypatch):
    monkeypatch.delitem(workarounds._FAULTS, "add")
    use("inductor")
    flags = (ramp(100) > 0).to(LAZY)
    with pytest.raises(Exception, match=r"static_assert\(fits"):
        flags.add(flags, alpha=3).cpu()
