"""Single operators whose recording or lowering needs special care."""

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, LAZY, assert_matches_eager, assert_same, count, fallbacks, ramp, use

import torch_lazy
from torch_lazy.trace.ops import shape_inference


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)


def labels(x):
    return torch.tensor([1, 0, 3, 2], device=x.device)


def channels_last(x):
    return torch.stack([x, -x])[None].contiguous(memory_format=torch.channels_last)


def multiply_into_self(x):
    total = x.clone()
    return torch.addmm(total, x, x, out=total)


@pytest.fixture(params=["real kernels", "meta kernels"])
def either_inference(request, monkeypatch):
    """Signatures are cached, so each way of inferring shapes gets a size of its own."""
    if request.param == "real kernels":
        return 4
    monkeypatch.setattr(shape_inference, "REAL_KERNEL_LIMIT", -1)
    return 5


RECORDED = {
    "out= that is resized": lambda x: torch.sin(x, out=x.new_empty(0)),
    "as_strided_": lambda x: (x + 1).as_strided_((2, 2), (1, 2)),
    "slice_scatter with gaps": lambda x: x[:, ::2].slice_scatter(x[:1, ::2] + 1, 0, 1, 2),
    "select_scatter with gaps": lambda x: x[:, ::2].select_scatter(x[0, ::2] + 1, 0, 1),
    "as_strided_scatter": lambda x: x.as_strided_scatter(x[:2, :2] + 1, (2, 2), (1, 3), 1),
    "empty_strided with gaps": lambda x: x.new_empty_strided((2, 2), (6, 2)).copy_(x[:2, :2]),
    "unbind_copy": lambda x: torch.unbind_copy(x, out=[x.new_empty(0) for _ in x]),
    "polygamma_": lambda x: x.abs().add(1).polygamma_(1),
    "addmm into self": multiply_into_self,
    "cholesky": lambda x: torch.cholesky(x @ x.t() + torch.eye(len(x), device=x.device)),
    "geqrf": lambda x: tuple(torch.geqrf(x + torch.eye(len(x), device=x.device))),
    "histogram": lambda x: tuple(torch.histogram(x, 3)),
    "max_unpool2d, channels last": lambda x: F.max_unpool2d(
        *F.max_pool2d(channels_last(x[:4, :4]), 2, return_indices=True), 2
    ),
    "out= in column order": lambda x: torch.linalg.qr(x, out=(x.new_empty(0), x.new_empty(0)))[1],
    "out= with gaps": lambda x: torch.msort(x, out=x.new_zeros(*x.shape, 2)[..., 0]),
    "det with out=": lambda x: torch.linalg.det(x[:2, :2], out=x.new_empty(0)),
    "mish": lambda x: gradient(F.mish, x),
    "multi_margin_loss": lambda x: gradient(lambda y: F.multi_margin_loss(y[:4], labels(y)), x),
}
if torch.__version__ >= "2.14":  # It has dropped this op.
    del RECORDED["cholesky"]


@pytest.mark.filterwarnings("ignore:torch.cholesky is deprecated")
@pytest.mark.parametrize("name", RECORDED)
def test_recorded_without_a_cut(backend, either_inference, name):
    x = ramp(either_inference, either_inference)
    result = RECORDED[name](x.to(LAZY))
    assert count("ExecuteInterpreted") + count("ExecuteCompiled") == 0
    expected = RECORDED[name](x.clone())
    assert_same(result, expected)
    assert not fallbacks()
    if isinstance(expected, torch.Tensor):
        assert result.stride() == expected.stride()


def test_indexing_an_empty_dimension_raises_at_the_call(either_inference):
    table = torch.empty(0, 3, device=LAZY)
    with pytest.raises(RuntimeError, match="dim should be positive"):
        F.embedding(torch.zeros(either_inference, dtype=torch.long, device=LAZY), table)


def test_comparisons_of_whole_tensors_do_not_fall_back(backend):
    def program(device):
        x = ramp(3, 4).to(device)
        others = x + 0, x + 1e-7, x + 1, x * torch.nan
        return [(x.equal(y), x.allclose(y)) for y in others], x.equal(x[:1]), x[:0].equal(x[3:])

    assert_matches_eager(program)
    assert not fallbacks()


def test_an_out_that_overlaps_the_input_is_refused_before_it_is_resized():
    x = ramp(3).to(LAZY)
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.kthvalue(x, 3, out=(x, torch.empty(0, dtype=torch.long, device=LAZY)))
    assert_same(x, ramp(3))


@pytest.mark.parametrize(
    ("dtype", "call", "good", "bad"),
    [
        (torch.float16, lambda x, n: x.masked_fill(x > 1, n), -1e4, -1e9),
        (torch.float32, lambda x, n: x.clone().fill_(n), -torch.inf, 1e300),
        (torch.int64, lambda x, n: x.masked_fill(x > 1, n), 2.0, torch.inf),
        (torch.int8, lambda x, n: torch.full((3,), n, dtype=x.dtype, device=x.device), 100, 300),
        (torch.int32, lambda x, n: F.pad(x, (1, 1), value=n), 1.0, 1e12),
        (torch.int64, lambda x, n: x**n, 2, -1),
        (torch.uint8, lambda x, n: x % n, 3, 256),
    ],
)
def test_a_bad_scalar_raises_at_the_call_after_a_good_one(backend, dtype, call, good, bad):
    x = torch.arange(4).to(dtype)
    assert_same(call(x.to(LAZY), good), call(x, good))
    assert not fallbacks()
    with pytest.raises(RuntimeError) as eager:
        call(x, bad)
    with pytest.raises(RuntimeError) as lazy:
        call(x.to(LAZY), bad)
    assert str(lazy.value) == str(eager.value)


def test_a_scalar_that_eager_lets_wrap_is_recorded(backend):
    assert_matches_eager(
        lambda device: [torch.zeros(3, dtype=torch.uint8, device=device).fill_(n) for n in (1, -1)]
    )
    assert not fallbacks()


@pytest.mark.parametrize(
    ("dtype", "call", "good", "bad"),
    [
        (torch.float16, lambda x, t: x.masked_fill(x > 1, t), -torch.inf, -1e9),
        (torch.int64, lambda x, t: x.masked_fill(x > 1, t), 2 + 0j, 1j),
        (torch.int8, lambda x, t: x.index_fill(0, x[:1].long(), t), 100, 300),
        (torch.uint8, lambda x, t: x % t, 3, 256),
    ],
)
def test_a_bad_0d_tensor_raises_by_the_next_read(backend, dtype, call, good, bad):
    def program(device, number):
        return call(torch.arange(4).to(device, dtype), torch.tensor(number).to(device))

    assert_same(program(LAZY, good), program(CPU, good))
    assert backend == "interpreter" or not count("ExecuteInterpreted")
    with pytest.raises(RuntimeError):
        program(CPU, bad)
    with pytest.raises(RuntimeError, match=r"test_operators\.py:\d+"):
        program(LAZY, bad).cpu()
    torch_lazy.mark_step(wait=True)


def complex_diagonal(x):
    z = torch.complex(x, x.flip(0)).requires_grad_()
    return torch.autograd.grad(torch.corrcoef(z), z, z.detach().t())


def complex_slices(x):
    z = torch.complex(x, x.t())
    z[1:3, ::2] = z[:2, :2] * 2j
    return z, gradient(lambda y: (y[-1, 1:] * 1j).real, z)


INDUCTOR_FAULTS = [
    complex_slices,
    lambda x: torch.complex(x, x).add(torch.complex(x.t(), x.t() + 1), alpha=2),
    complex_diagonal,
    lambda x: torch.linspace(4.3, -3, 50, dtype=torch.int64, device=x.device),
    lambda x: x.floor() == 1 + 0j,
    lambda x: torch.var_mean(x[:0]),
    lambda x: x.take(labels(x)[2]),
    lambda x: torch.complex(x + torch.eye(4, device=x.device), x.t()).pinverse(),
    lambda x: gradient(lambda y: F.interpolate(y[None, None], scale_factor=1.7), x),
]


@pytest.mark.filterwarnings("ignore:.*degrees of freedom", "ignore:.*complex operators")
def test_what_inductor_gets_wrong_is_avoided():
    use("inductor")
    assert_matches_eager(lambda device: [each(ramp(4, 4).to(device)) for each in INDUCTOR_FAULTS])
    assert not count("ExecuteInterpreted")


def pivots(x, bad):
    return torch.tensor([1, 2, 3, 99 if bad else 4], dtype=torch.int32).to(x.device)


def indices(x, bad):
    return torch.tensor([0, 3, 10**9 if bad else 1]).to(x.device)


def spoiled(x, bad):
    return x * (torch.nan if bad else 1.0)


# No check foresees these errors: the backend has to run the kernel that raises them.
UNFORESEEN = {
    "cholesky": lambda x, bad: torch.cholesky(spoiled(x @ x.t() + (x == x).diag().diag(), bad)),
    "eig": lambda x, bad: torch.linalg.eig(spoiled(x, bad))[0],
    "embedding_bag": lambda x, bad: F.embedding_bag(indices(x, bad)[None], x),
    "embedding_renorm": lambda x, bad: torch.embedding_renorm_(x, indices(x, bad), 1.0, 2.0),
    "histc": lambda x, bad: torch.histc(spoiled(x, bad), 3),
    "histogram": lambda x, bad: torch.histogram(spoiled(x, bad), 3)[0],
    "lu_solve": lambda x, bad: torch.linalg.lu_solve(x, pivots(x, bad), x),
    "lu_unpack": lambda x, bad: torch.lu_unpack(x, pivots(x, bad))[0],
    "svdvals": lambda x, bad: torch.linalg.svdvals(spoiled(x, bad)),
}
if torch.__version__ >= "2.14":  # It has dropped this op.
    del UNFORESEEN["cholesky"]


@pytest.mark.filterwarnings("ignore:torch.cholesky is deprecated")
@pytest.mark.parametrize("name", UNFORESEEN)
def test_an_error_that_no_check_foresees_is_still_raised(backend, name):
    call = UNFORESEEN[name]
    assert_matches_eager(lambda device: call(ramp(4, 4).to(device), False))
    with pytest.raises(Exception) as eager:
        call(ramp(4, 4), True)
    with pytest.raises(eager.type):
        call(ramp(4, 4).to(LAZY), True).cpu()
    assert not fallbacks()


def test_infinity_times_zero_is_nan(every_backend):
    assert_matches_eager(lambda device: torch.tensor([1, torch.inf]).to(device) * 0)
