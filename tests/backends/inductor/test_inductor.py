"""What the Inductor backend adds to Inductor."""

import math

import pytest
import torch
from helpers import (
    LAZY,
    CheckingBackend,
    assert_matches_eager,
    assert_same,
    count,
    fallbacks,
    ramp,
    run_script,
    use,
)
from sweep_writes import program_for
from torch.utils.checkpoint import checkpoint

import torch_lazy
from torch_lazy._torch.inductor import codegen
from torch_lazy._torch.inductor.fixes import writes
from torch_lazy.backends.inductor.cpu import linking
from torch_lazy.backends.inductor.passes import stencils
from torch_lazy.memory import allocator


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
            return super().compile(stencils.with_stencils_out_of_place(graph))

    def program(device):
        u = ramp(24, 24).to(device)
        for _ in range(2):
            SWEEPS[name](u)
        return u

    monkeypatch.setattr(stencils, "MIN_ELEMENTS", 1)
    torch_lazy.register_backend("rewriting", Rewriting)
    use("rewriting")
    assert_matches_eager(program)
    if name != "transposed":
        assert bool(CheckingBackend.graphs[0].donations) is (name in ("own elements", "one row"))


def test_vector_functions_keep_eagers_special_values_and_precision():
    use("inductor")
    special = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-40, 3e38, -1e9, 1 + 1e-7]
    x = torch.cat([torch.tensor(special), ramp(200) * 3, torch.logspace(-20, 20, 200)])

    def program(device):
        y = x.to(device)
        results = torch.stack([y.cos(), y.erf(), y.exp(), y.log(), y.sin(), y.tanh()])
        return results, results[:, :2].signbit()

    assert_matches_eager(program, rtol=1e-6, atol=1e-37)


def test_our_own_vector_functions_are_within_three_units_in_the_last_place():
    if not codegen.targets_avx():
        pytest.skip("they are for AVX2 and AVX-512")
    use("inductor")
    x = torch.arange(-(2**31), 2**31, 4093).int().view(torch.float32)
    names = "erf", "exp", "log", "tanh"
    on_device = x.to(LAZY)
    results = [getattr(on_device, name)() for name in names]
    for name, result in zip(names, results, strict=True):
        exact, ours = getattr(x.double(), name)(), result.cpu()
        rounded = exact.float()
        finite = rounded.isfinite()
        unit = rounded.abs().nextafter(torch.tensor(math.inf)) - rounded.abs()
        assert ((ours - exact).abs() / unit)[finite].max() < 3, name
        assert_same(ours[~finite], rounded[~finite])
    assert count("UncachedCompile") == 1


@pytest.mark.slow
@pytest.mark.parametrize("unsafe_math", ["0", "1"])
def test_vector_functions_are_right_with_avx2(unsafe_math):
    """In a process of its own: a library with unsafe math turns off subnormals as it loads."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("the processor has no AVX2")
    run_script(
        """
        import torch, torch_lazy

        torch_lazy.config.backend, torch_lazy.config.compile = "inductor", "blocking"
        x = torch.cat([torch.linspace(-90, 90, 9001) / 1.1, torch.tensor([0, 1e-30, torch.inf])])
        on_cpu, ours = ([y.erf(), y.exp(), y.log(), y.tanh()] for y in (x, x.to("lazy")))
        ours = [each.cpu() for each in ours]
        torch.testing.assert_close(ours, on_cpu, rtol=1e-6, atol=0, equal_nan=True)
        assert torch_lazy.metrics.counter_value("ExecuteCompiled") == 1
        """,
        preloaded=None,
        ATEN_CPU_CAPABILITY="avx2",
        TORCHINDUCTOR_CPP_ENABLE_UNSAFE_MATH_OPT_FLAG=unsafe_math,
    )


def test_a_long_formula_is_right_in_its_tails_and_reductions():
    use("inductor")

    def program(device):
        results = []
        for shape in [(3,), (5, 21), (4, 1029)]:
            x = ramp(*shape).to(device)
            y = (x.exp().log1p().erf() * x.sin()).tanh()
            results += [y, y.sum(-1), y.max(-1), y.var(0), torch.where(y > 0, y.cos(), x)]
        return results

    assert_matches_eager(program)


def test_reductions_of_values_that_one_loop_makes_join_it_unless_one_needs_another(monkeypatch):
    use("inductor")
    sources, one_file = [], linking._one_file
    monkeypatch.setattr(linking, "_one_file", lambda x: sources.append(str(x)) or one_file(x))

    def side_by_side(device):
        first = ramp(4096).to(device).exp().erf()
        second = first.log() - 1
        return first, second, first.mean(), second.mean(), second.amax()

    def in_turn(device):
        first = ramp(3, 1029).to(device).exp()
        second = first.log()
        totals = first.sum(), first.sum(1, keepdim=True)
        return first, second, totals, [(second / each).amax(1) for each in totals], second.amin(1)

    assert_matches_eager(side_by_side)
    assert sources[0].count("for(int64_t x0=") == 1
    assert_matches_eager(in_turn)


def test_a_scatter_ends_before_its_target_is_read(monkeypatch):
    """This program's two indexed writes and a sum of their targets fit one loop."""
    use("inductor")
    monkeypatch.setattr(writes, "LARGE_TENSOR", 1)
    monkeypatch.setattr(stencils, "MIN_ELEMENTS", 1)
    assert_matches_eager(program_for(48), atol=1e-4, rtol=1e-4)


def test_checkpointing_keeps_its_saving():
    """The recomputed sines read what the forward pass reads, which tempts Inductor to move them."""
    use("inductor")
    weight, x = ramp(8, 8).div(8).to(LAZY).requires_grad_(), ramp(1 << 16, 8).to(LAZY)
    blocks = 8
    for _ in range(blocks):
        x = checkpoint(lambda x: (x.sin() @ weight).cos() @ weight, x, use_reentrant=False)
    allocator.release()
    x.sum().backward()
    torch_lazy.mark_step()
    assert blocks <= len(allocator._arena[0]) / x.nbytes < 2 * blocks


def test_spare_buffers_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(allocator, "MAX_BYTES", 100 << 20)
    made = [allocator.empty((n << 20,), (1,), torch.uint8) for n in (40, 41, 42, 101)]
    assert [len(each) >> 20 for each in allocator._buffers] == [41, 42]
    assert made[-1][-1:].fill_(3).item() == 3


def test_a_spare_buffer_is_reused_only_once_nothing_is_on_it():
    def new(rows=1024):
        return allocator.empty((rows, 1024), (1, rows), torch.float32)

    allocator.release()
    first = new()
    address, view = first.data_ptr(), first[0]
    del first
    second = new()
    assert second.data_ptr() != address and second.stride() == (1, 1024)
    del view
    assert new().data_ptr() == address
    held = len(allocator._buffers)
    other = new(rows=512)  # It displaces the spare.
    assert len(allocator._buffers) == held
    del second
    torch.empty(1024, 1024).to(LAZY)  # So does an upload.
    assert len(allocator._buffers) == held - 1
    other.resize_(2048, 1024)
    del other
    torch.lazy.empty_cache()
    assert len(allocator._buffers) == held - 2


def test_sums_at_repeated_indices_have_one_order_on_any_number_of_threads():
    use("inductor")
    table, rows, places = torch.randn(4, 256), torch.randn(2048, 256), torch.randint(4, (2048,))

    def program(device):
        x, slopes, at = table.to(device).requires_grad_(), rows.to(device), places.to(device)
        lookups = torch.nn.functional.embedding(at, x), x[at]
        gradients = [torch.autograd.grad(each, x, slopes)[0] for each in lookups]
        return *gradients, x.detach().index_add(0, at, slopes), slopes.cos()

    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        wanted = program("cpu")
        torch.set_num_threads(4)
        got = [each.cpu() for each in program(LAZY)]
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, got[:3], wanted)) and count("ExecuteCompiled") == 1
    assert_same(got[3], wanted[3])
