"""Our matmul, attention and convolution, at the edges of their blocks and in compiled graphs."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import LAZY, assert_matches_eager, assert_same, count, ramp, run_script, use

import torch_lazy
from torch_lazy.backends.inductor.kernels import library, ops
from torch_lazy.memory import weight_cache

pytestmark = pytest.mark.skipif(not library.suits_processor(1), reason="it has no AVX2")

SIZES = [1, 2, 5, 6, 7, 8, 15, 16, 17, 48, 49, 64, 65, 127, 132, 256, 257, 385, 513, 1040]
CACHE_DTYPES = torch.float32, torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(params=[1, 2, 3, 4])
def rng(request):
    """With that many threads."""
    library.load(library.build())
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield random.Random(request.param)
    torch.set_num_threads(before)


def bordered(*shape, step=1):
    """Small integers, whose sums are exact, inside a border that spoils whatever reads it."""
    *batch, rows, columns = shape
    whole = torch.full((*batch, rows + 2, step * columns + 2 + rows % 7), math.nan)
    return whole[..., 1:-1, 1 : step * columns + 1 : step].random_(-4, 5)


def in_any_layout(rng, *shape):
    *batch, rows, columns = shape
    match rng.randrange(9):
        case 0:
            return bordered(*shape, step=2)
        case 1:
            return bordered(*(rng.choice((1, each)) for each in shape)).expand(shape)
        case 2 | 3 | 4:
            return bordered(*batch, columns, rows).mT
    return bordered(*shape)


def geometry(x):
    return x.shape, x.stride(), x.storage_offset()


def is_inside_its_border(out):
    return out._base.isnan().sum() == out._base.numel() - out.numel()


def test_a_product_is_exact_at_every_edge_of_its_blocks(rng):
    for trial in range(200):
        rows, inner, columns = rng.choices(SIZES, k=3)
        batch = (rng.choice((2, 3, 17)),) if trial % 5 == 0 else ()
        if batch:
            rows, inner, columns = rng.choices(SIZES[:-4], k=3)
        if trial >= 120:  # As in decoding.
            rows = rng.randint(1, 4)
        a, b = in_any_layout(rng, *batch, rows, inner), in_any_layout(rng, *batch, inner, columns)
        shape = *batch, rows, columns
        bias = rng.choice([None, bordered(1, columns)[0], in_any_layout(rng, *shape)])
        for panels in [None] if batch else [None, library.packed(b, False)]:
            library.run("gemm", (), out := bordered(*shape), a, b, bias, panels)
            assert torch.equal(out, a @ b + (0 if bias is None else bias))
            assert is_inside_its_border(out)


def test_a_packed_weight_changes_no_bit(rng):
    for _ in range(30):
        rows, inner, columns = rng.choices(SIZES, k=3)
        a, weight = torch.randn(rows, inner), torch.randn(columns, inner)
        results = torch.empty(2, rows, columns)
        for out, panels in zip(results, (None, library.packed(weight, True)), strict=True):
            library.run("gemm", (), out, a, weight.t(), None, panels)
        assert torch.equal(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weight_is_read_in_16_bits_only_where_that_changes_no_bit(rng, dtype):
    for _ in range(30):
        inner, columns = rng.choices(SIZES[1:], k=2)
        a, weight = torch.randn(rng.randint(1, 4), inner), torch.randn(columns, inner)
        weight = weight.to(dtype).float()
        copy, results = library.halved(weight, True), torch.empty(2, len(a), columns)
        library.run("gemm", (), results[0], a, weight.t(), None, None)
        library.run("gemm", (), results[1], a, torch.zeros_like(weight).t(), None, copy)
        assert torch.equal(*results) and copy.itemsize == 2
        weight[-1, -1] = 1 + 2**-20
        assert library.halved(weight, True) is None


def test_a_decoders_copy_in_16_bits_follows_writes_to_its_weight():
    def program(device):
        weight, results = ramp(128, 256).bfloat16().float().to(device), []
        for change in (0, 0, 0, 1e-3, 0):
            weight.add_(change) if change else None
            torch_lazy.mark_step()
            results.append(F.linear(ramp(1, 256).to(device), weight).cpu())
            kept.append(weight_cache.bytes_kept())
        return results

    use("inductor")
    torch.lazy.empty_cache()
    kept = []
    assert_matches_eager(program, atol=1e-4, rtol=1e-5)
    assert kept[5:] == [0, 2 * 128 * 256, 2 * 128 * 256, 0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_linear_layer_with_a_16_bit_weight_is_exact_at_every_edge(rng, dtype):
    for _ in range(40):
        rows, (inner, columns) = rng.randint(1, 4), rng.choices(SIZES, k=2)
        x, weight = in_any_layout(rng, rows, inner), in_any_layout(rng, columns, inner)
        bias = rng.choice([None, bordered(1, columns)[0], in_any_layout(rng, rows, columns)])
        given, out = rng.choice([weight, weight.to(dtype)]), bordered(rows, columns)
        ops.linear(x, given, bias, dtype is torch.bfloat16, out=out)
        assert torch.equal(out, x @ weight.t() + (0 if bias is None else bias))
        assert is_inside_its_border(out)


def test_decoding_in_16_bits_takes_dot_products_and_follows_writes(both_paths, monkeypatch):
    def program(device):
        weight, bias, results = ramp(128, 256).to(device), ramp(128).to(device), []
        halved, x = weight.half(), ramp(2, 256).div(16).to(device)
        for change in (0, 0, 0, 0.5, 0):
            weight.add_(change) if change else None
            torch_lazy.mark_step()
            with torch.autocast(device.type, torch.bfloat16):
                results.append(F.linear(x, weight, bias))
            results.append(F.linear(x[:1].half(), halved))
            torch_lazy.mark_step()
        return results

    use("inductor")
    narrowed, dtypes = ops.cast_once, []
    monkeypatch.setattr(ops, "cast_once", lambda x, to: dtypes.append(to) or narrowed(x, to))
    assert_matches_eager(program, atol=0.02, rtol=0.01)
    assert dtypes.count(torch.bfloat16) == dtypes.count(torch.float16) == 5


def test_attention_is_right_at_every_edge_of_its_blocks(rng):
    for trial in range(80):
        queries, keys = rng.choices([*SIZES[:-5], 23, 24, 25, 400], k=2)
        queries = rng.randint(1, 4) if trial % 3 == 0 else queries
        batch, groups, shared, width = *rng.choices((1, 2, 3), k=3), rng.choice(SIZES[:-5])
        heads, is_causal = groups * shared, rng.random() < 0.3
        query = in_any_layout(rng, batch, heads, queries, width)
        key, value = (in_any_layout(rng, batch, groups, keys, width) for _ in range(2))
        mask = None
        if not is_causal and rng.random() < 0.6:
            shape = [rng.choice((1, each)) for each in (batch, heads, queries, keys)]
            mask = in_any_layout(rng, *shape[rng.choice((0, 2)) :]).clamp_min(0).log()
        out, dtype = bordered(batch, heads, queries, width), rng.choice(CACHE_DTYPES)
        key, value = (x._base.to(dtype).as_strided(*geometry(x)) for x in (key, value))
        ops.attention(query, key, value, mask, 1 / 32, is_causal, out=out)
        wide = (None if x is None else x.double() for x in (query, key, value, mask))
        wanted = F.scaled_dot_product_attention(*wide, 0, is_causal, scale=1 / 32, enable_gqa=True)
        assert_same(out.double(), wanted, rtol=1e-5, atol=1e-5)
        assert is_inside_its_border(out)


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("place", range(4), ids=["query", "key", "value", "mask"])
def test_attention_passes_special_values_on_as_eager_does(queries, special, place):
    library.load(library.build())
    operands = [ramp(1, 2, n, 8) for n in (queries, 40, 40)] + [ramp(1, 2, queries, 40)]
    operands[place][0, 0, -1, 3] = special
    assert_same(ops.ATTENTION(*operands, 0.5, False), attend(*operands, scale=0.5))


def test_a_convolution_is_exact_at_every_edge_of_its_patches(rng):
    for _ in range(25):
        channels, outputs = rng.choices((16, 48, 64, 144, 272), k=2)
        sides, padding = rng.choices((3, 4, 7, 10), k=2), rng.choices((0, 1, 2), k=2)
        x = in_any_layout(rng, rng.choice((1, 2, 5)), channels, *sides)
        weight = in_any_layout(rng, outputs, channels, 3, 3)
        bias = rng.choice([None, in_any_layout(rng, 1, outputs)[0]])
        wanted = F.conv2d(x, weight, bias, padding=padding)
        assert torch.equal(ops.WINOGRAD(x, weight, bias, *padding), wanted)


def test_a_compiled_convolution_keeps_infinities_and_takes_any_size(capfd, monkeypatch):
    use("inductor")
    monkeypatch.setattr(torch_lazy.config, "print_passes", True)

    def program(device):
        weight, results = ramp(32, 32, 3, 3).div(32).to(device), []
        for side in (20, 21, 23, 26, 5):
            x = ramp(2, 32, side, side)
            x[0, 0, 2, 2] = math.inf if side == 26 else 0
            results.append(F.conv2d(x.to(device).relu(), weight, padding=1).mul(2).cpu())
        return results

    assert_matches_eager(program)
    assert "torch_lazy.winograd" in capfd.readouterr().err.rpartition("# After")[2]
    assert count("BackendCompile") == 3


attend = F.scaled_dot_product_attention


def layer(x, weight):
    heads = F.linear(x, weight, weight[0]).unflatten(-1, (4, 8)).transpose(1, 2)
    mixed = attend(heads, heads[:, :2], heads[:, 2:], is_causal=True, enable_gqa=True)
    masked = attend(heads, heads, mixed, x[:, None, None, :, 0] > 0)
    return torch.baddbmm(x[..., :1], masked[:, 0], heads[:, 1].mT)


def test_a_compiled_layer_calls_them_for_any_length(capfd, monkeypatch):
    use("inductor")
    monkeypatch.setattr(torch_lazy.config, "print_passes", True)

    def program(device):
        weight = ramp(32, 32).div(4).to(device)
        return [layer(ramp(2, n, 32).to(device), weight).cpu() for n in (5, 7, 12, 33, 70)]

    assert_matches_eager(program, rtol=1e-4, atol=1e-3)
    last = capfd.readouterr().err.rpartition("# After")[2]
    assert (last.count("torch_lazy.gemm"), last.count("torch_lazy.attention")) == (2, 2)
    assert count("BackendCompile") == 3


@pytest.mark.parametrize("has_tiles", [False, True])
def test_16_bit_attention_is_ours_unless_it_suits_amx(has_tiles, capfd, monkeypatch):
    use("inductor")
    monkeypatch.setattr(torch_lazy.config, "print_passes", True)
    features = dict(torch.cpu.get_capabilities(), amx_bf16=has_tiles)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)

    def program(device):
        x = torch.linspace(-9, 9, 1280).sin().view(1, 2, 20, 32).bfloat16().to(device)
        return attend(x, x, x, is_causal=True), attend(x[:, :, :1], x, x, x[0, 0, :1, :20] > 0)

    assert_matches_eager(program, rtol=0.01, atol=0.01)
    last = capfd.readouterr().err.rpartition("# After")[2]
    assert last.count("torch_lazy.attention") == 2 - has_tiles


def test_less_precision_and_gradients_are_left_to_pytorchs_kernels(capfd, monkeypatch):
    use("inductor")
    monkeypatch.setattr(torch_lazy.config, "print_passes", True)
    x = ramp(1, 2, 8, 8).to(LAZY).requires_grad_()
    attend(x, x, x).sum().backward()
    torch.set_float32_matmul_precision("medium")
    try:
        (x @ x).cpu()
    finally:
        torch.set_float32_matmul_precision("highest")
    printed = capfd.readouterr().err
    assert "aten.bmm" in printed and "torch_lazy." not in printed


@pytest.mark.slow
def test_two_processes_get_the_same_bits():
    source = """
        import hashlib, torch, torch_lazy
        torch_lazy.config.compile, torch_lazy.config.check = "blocking", "off"
        torch.manual_seed(0), torch.set_num_threads(2)
        layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
        model = torch.nn.Sequential(torch.nn.Embedding(9, 256), layer).to("lazy")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(20):
            model(torch.randint(9, (2, 100)).to("lazy")).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        print(hashlib.sha256(layer.linear1.weight.detach().cpu().numpy()).hexdigest())
    """
    assert run_script(source).stdout == run_script(source).stdout != ""
