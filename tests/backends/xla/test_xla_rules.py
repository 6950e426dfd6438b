"""XLA's rules against eager: a slice of OpInfo, and the values and options that OpInfo omits."""

import math

import pytest
import torch
from helpers import INDUCTOR, assert_matches_eager, fallbacks, ramp, run_script, use
from torch.nn import functional as F

EDGES = torch.tensor([0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 30, -30, math.inf, -math.inf, math.nan])

UNARY = [
    "abs", "acos", "acosh", "angle", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh",
    "digamma", "erf", "erfc", "erfinv", "exp", "exp2", "expm1", "floor", "frac", "frexp", "isinf",
    "lgamma", "log", "log10", "log1p", "log2", "logit", "nan_to_num", "reciprocal", "relu", "round",
    "rsqrt", "sigmoid", "sign", "signbit", "sin", "sinc", "sinh", "sqrt", "tan", "tanh", "trunc",
]  # fmt: skip
SPECIAL = ["erfcx", "i0e", "i1e", "log_ndtr", "ndtri", "spherical_bessel_j0"]
BINARY = [
    "atan2", "copysign", "div", "floor_divide", "fmax", "fmin", "fmod", "hypot", "logaddexp",
    "maximum", "minimum", "pow", "remainder", "xlogy",
]  # fmt: skip


@pytest.fixture(autouse=True)
def xla(fresh_device):
    use("xla")


def assert_lowered(program, **tolerances):
    assert_matches_eager(program, **tolerances)
    assert fallbacks() == []


@pytest.mark.parametrize(
    "function",
    [getattr(torch, name) for name in UNARY] + [getattr(torch.special, name) for name in SPECIAL],
    ids=UNARY + SPECIAL,
)
def test_unary_op_on_edge_values(function):
    assert_lowered(lambda device: function(EDGES.to(device)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", BINARY)
def test_binary_op_on_edge_values(name):
    assert_lowered(lambda device: getattr(torch, name)(EDGES.to(device)[:, None], EDGES.to(device)))


def test_polygamma_zeta_and_nan_to_num_at_the_ends_of_the_line():
    def program(device):
        x = torch.tensor([math.inf, -math.inf, math.nan]).to(device)
        gammas = [x.polygamma(order) for order in (0, 2, 3)]
        return gammas, torch.special.zeta(3, x), x.nan_to_num(-0.0).signbit()

    assert_lowered(program)


def test_the_gamma_functions_that_are_left_to_pytorch():
    def program(device):
        ends = torch.tensor([math.inf, -math.inf, math.nan]).to(device)
        x = torch.tensor([-20.3, -8.7, -2, -0.4, 0, 0.3, 12], dtype=torch.float64, device=device)
        orders = torch.tensor([0, 0.5, 1, 2, 2.5, 3], dtype=torch.float64, device=device)
        return ends.polygamma(1), torch.special.zeta(orders[:, None], x), x.polygamma(4)

    assert_matches_eager(program)
    assert fallbacks() == ["aten::polygamma", "aten::special_zeta"]


def test_a_bags_maximum_is_nan_only_if_its_first_row_is():
    def program(device):
        table = torch.tensor([[1, math.nan], [math.nan, 2], [3, -math.inf], [0, 0]]).to(device)
        bags = torch.tensor([[0, 1, 2], [1, 0, 2], [3, 1, 0], [2, 0, 3]]).to(device)
        result = torch.nn.functional.embedding_bag(
            bags, table.requires_grad_(), mode="max", padding_idx=3
        )
        return result, torch.autograd.grad(result, table, ramp(4, 2).to(device))

    assert_lowered(program)


def test_nan_is_the_largest_value():
    def program(device):
        x = torch.tensor([[1, -math.nan, 3, -math.inf, 2], [4, 1, 4, 1, 0]], device=device)
        ordered = x.sort(stable=True, descending=True), x.topk(3).values, x.kthvalue(5).values
        extremes = x.max(1), x.min(1), x.cummax(1), x.cummin(1), x.median(1), x.nanmedian(1)
        pooled = F.max_pool1d(x, 2, 1, return_indices=True)
        bounds = torch.tensor([1.0, 3.0], device=device)
        return ordered, extremes, pooled, torch.bucketize(x, bounds)

    assert_lowered(program)


def test_integers_wrap_and_round_as_in_eager():
    def program(device):
        x = torch.tensor([-7, -1, 0, 1, 3, 2**62], device=device)
        y = torch.tensor([2, -3, 5, 70, 70, -1], device=device)
        small = torch.tensor([-1.5, 200.0], device=device).to(torch.uint8)
        return x // y, x % y, x.fmod(y), x**y, x << y, x >> y, x.gcd(y), small, small - 201

    assert_lowered(program)


def test_float_division_is_exact_where_it_is_rounded():
    def program(device):
        x = torch.arange(0.0, 4100, 41, device=device)
        return x / 41, (x / 41).floor(), x.div(41, rounding_mode="trunc"), x // 41, x / x[1:2]

    assert_lowered(program, rtol=0, atol=0)


def test_zeta_and_polygamma_of_negative_numbers():
    def program(device):
        x = torch.tensor([-20.3, -8.7, -2, -0.4, 0, 0.3, 12], device=device)
        orders = torch.tensor([0, 0.5, 1, 2, 2.5, 3], device=device)
        return torch.special.zeta(orders[:, None], x), x.polygamma(4)

    assert_lowered(program)


def attention(q, k, v):
    mask = (torch.arange(5, device=q.device) > 0)[:, None].expand(5, 5)  # One row is all masked.
    masked = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return masked + F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def bags(table):
    indices, offsets = (torch.tensor(x, device=table.device) for x in ([1, 4, 2, 2, 0], [0, 2, 2]))
    modes = ("sum", "mean", "max")
    return sum(F.embedding_bag(indices, table, offsets, mode=m, padding_idx=4) for m in modes)


IMAGE = (2, 4, 7, 6)
GRADIENTS = {
    "grouped": (lambda x, w, b: F.conv2d(x, w, b, 2, 1, (1, 2), 2), IMAGE, (6, 2, 3, 2), (6,)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2), IMAGE, (4, 3, 3, 2)),
    "tiled max": (lambda x: F.max_pool2d(x, 2) + F.max_pool2d(x, 3, ceil_mode=True).sum(), IMAGE),
    "overlapping max": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE),
    "average": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), IMAGE),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, (3, 2)), IMAGE),
    "resized": (lambda x: F.interpolate(x, (4, 9), mode="bicubic", antialias=True), IMAGE),
    "grid": (
        lambda x, g: F.grid_sample(x, g, "bilinear", "reflection", False),
        IMAGE,
        (2, 3, 3, 2),
    ),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    "attention": (attention, (2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8)),
    "bags": (bags, (5, 3)),
    "determinant": (lambda a: torch.det((a @ a).tanh()), (3, 3)),
    "solve": (lambda a, b: torch.linalg.solve(a.exp().T, b), (3, 3), (3, 2)),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_values_and_gradients(name):
    function, *shapes = GRADIENTS[name]

    def program(device):
        inputs = [torch.randn(shape, dtype=torch.float64).to(device) for shape in shapes]
        result = function(*(x.requires_grad_() for x in inputs))
        return result, torch.autograd.grad(
            result, inputs, ramp(*result.shape or [1]).view(result.shape).to(result)
        )

    assert_lowered(program)


def test_cholesky_reports_the_first_indefinite_minor():
    def program(device):
        diagonals = 1 - 2 * torch.eye(6, 5, device=device)
        return torch.linalg.cholesky_ex(torch.diag_embed(diagonals)).info

    assert_lowered(program)


@pytest.mark.parametrize("subjects", [6, pytest.param(16, marks=pytest.mark.slow)])
def test_a_slice_of_opinfo(subjects):
    options = f"--backend xla --suites ops --slice {subjects} --cases 4 --seed 1".split()
    script = f"""
        from torch_lazy.testing.__main__ import main
        raise SystemExit(main({options}))
    """
    run_script(script, preloaded=INDUCTOR)


@pytest.mark.parametrize(
    "shapes",
    [((8, 4), (3, 4, 8)), ((4, 8), (8, 12)), ((3, 4, 12), (12, 8)), ((3, 8, 4), (3, 4, 4))],
)
def test_grouped_matmuls_are_compiled(shapes):
    def program(device):
        a, b = (ramp(*each).to(device) for each in shapes)
        ends = torch.tensor([4, 4, 8], dtype=torch.int32).to(device)
        return F.grouped_mm(a, b, offs=None if a.dim() == b.dim() == 3 else ends)

    use("xla")
    assert_matches_eager(program)
    assert not fallbacks()
