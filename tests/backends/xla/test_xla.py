"""The XLA backend's side of the contract: data, donation, devices, errors and the disk cache."""

import jax
import pytest
import torch
from helpers import (
    CPU,
    INDUCTOR,
    LAZY,
    assert_matches_eager,
    assert_same,
    count,
    fallbacks,
    ramp,
    run_script,
    use,
)
from models import MODELS, training_losses

import torch_lazy
from torch_lazy._torch.decompositions import functional_decompositions
from torch_lazy._torch.dispatch import aten, names_with_kernel, op_named, overloads_of, schema_of
from torch_lazy.backends.registry import backend_named
from torch_lazy.backends.xla import XlaBackend
from torch_lazy.backends.xla.rules.table import RULES
from torch_lazy.graph import Device
from torch_lazy.runtime import cuts

HOST = Device("cpu", 0)


@pytest.fixture(autouse=True)
def xla(fresh_device):
    use("xla")
    return backend_named("xla")


@pytest.fixture
def compiled(monkeypatch):
    """Each graph that XLA compiles, with its executable."""
    seen, compile_graph = [], XlaBackend.compile

    def spy(self, graph):
        seen.append((graph, compile_graph(self, graph)))
        return seen[-1][1]

    monkeypatch.setattr(XlaBackend, "compile", spy)
    return seen


@pytest.mark.parametrize(
    "name", ["conv_net", *(pytest.param(x, marks=pytest.mark.slow) for x in ("bert", "llama"))]
)
def test_model_trains_as_in_eager(name):
    steps = 8

    def build():
        return MODELS[name]() if name == "conv_net" else MODELS[name](layers=1)

    expected = list(training_losses(build, CPU, steps))
    use("xla")
    losses, compiles = [], []
    for loss in training_losses(build, LAZY, steps):
        losses.append(loss)
        compiles.append(count("BackendCompile"))
    assert losses == pytest.approx(expected, abs=1e-4)
    assert fallbacks() == []
    assert count("ExecuteInterpreted") == 0
    assert compiles[1] == compiles[-1] <= 3


def test_data_stays_in_xla_between_steps():
    weight = ramp(8, 8).to(LAZY)
    for step in range(4):
        weight.mul_(0.5 + step)
        torch_lazy.mark_step()
    assert (count("BackendUpload"), count("BackendDownload"), count("BackendCompile")) == (1, 0, 1)
    assert_same(weight, ramp(8, 8) * (0.5 * 1.5 * 2.5 * 3.5))


def test_each_update_is_written_over_its_own_input(xla, compiled):
    first, second = ramp(64).to(LAZY), ramp(64).to(LAZY)
    # An output of the same type that comes earlier must not take a donated buffer.
    kept = second.sin()
    first.add_(kept)
    second.mul_(first)
    torch_lazy.mark_step()
    graph, executable = compiled[0]
    inputs = [jax.numpy.ones(64) + 0 for _ in graph.inputs]
    addresses = [each.unsafe_buffer_pointer() for each in inputs]
    outputs = executable(*inputs)
    assert len(graph.donations) == 2
    for output, donor in graph.donations.items():
        assert outputs[output].unsafe_buffer_pointer() == addresses[donor]


def test_transfers_share_memory_that_donation_then_spares(xla, compiled):
    ramp(64).to(LAZY).neg_().cpu()
    (_, negate), tensor = compiled[0], ramp(64)
    data = xla.upload(tensor, HOST)
    assert data.unsafe_buffer_pointer() == tensor.data_ptr()
    (result,) = negate(data)
    seen = xla.download(result)
    assert seen.data_ptr() == result.unsafe_buffer_pointer()
    xla.wait(negate(result)[0])
    assert_same((tensor, seen), (ramp(64), -ramp(64)))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.int64, torch.bfloat16, torch.float8_e5m2, torch.complex32, torch.complex128],
)
def test_any_layout_and_dtype_survives_a_round_trip(xla, dtype):
    base = ramp(5, 6).to(dtype)
    for tensor in (base, base.t(), base[1:, 1::2], base[2, 3], base[:0], base[0].expand(2, 6)):
        data = xla.upload(tensor, HOST)
        assert xla.type_of(data) == (dtype, tuple(tensor.shape))
        assert torch.equal(xla.download(data).to(torch.cdouble), tensor.to(torch.cdouble))


def test_64_bits_are_exact_and_jax_keeps_its_settings():
    def program(device):
        whole = torch.tensor([2**53 + 1], device=device)
        fine = torch.tensor([1.0], dtype=torch.float64, device=device)
        return whole + 2, fine + 2.0**-50

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_matches_eager(program, rtol=0, atol=0)
    assert jax.numpy.asarray(1.0).dtype == "float32"


def test_16_bit_floats_round_after_each_op():
    def program(device):
        x = ramp(64, dtype=torch.bfloat16).to(device)
        return (x + 100) - 100

    assert_matches_eager(program, rtol=0, atol=0)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, bad: x[bad],
        lambda x, bad: x.index_select(0, bad),
        lambda x, bad: x.scatter_add(0, bad[:, None], x),
        lambda x, bad: torch.nn.functional.embedding(bad, x),
        lambda x, bad: torch.nn.functional.embedding_bag(bad[None], x),
        lambda x, bad: torch.nn.functional.cross_entropy(x[:2], bad),
        lambda x, bad: bad // (bad - 7),
        lambda x, bad: x.index_put((x > 9,), x[0]),
        lambda x, bad: torch.linalg.cholesky(-x @ x.T),
        lambda x, bad: torch.linalg.inv_ex(x * 0, check_errors=True)[0],
        lambda x, bad: torch.linalg.svdvals(x * torch.nan),
        lambda x, bad: torch.histc(x / 0),
    ],
)
def test_bad_data_raises_eagers_error(program):
    x, bad = ramp(3, 3), torch.tensor([0, 7])
    with pytest.raises(Exception) as eager:
        program(x, bad)
    lazy = x.to(LAZY)
    with pytest.raises(eager.type) as ours:
        program(lazy, bad.to(LAZY)).cpu()
    assert str(eager.value)[:30] in str(ours.value)
    assert count("ExecuteCompiled") == 1
    assert_same(lazy, x)


def test_a_bad_index_leaves_donated_weights_as_they_were():
    weight = ramp(4).to(LAZY)
    weight.add_(weight[torch.tensor([1], device=LAZY)])
    torch_lazy.mark_step()
    weight.add_(weight[torch.tensor([9], device=LAZY)])
    with pytest.raises(IndexError):
        torch_lazy.mark_step(wait=True)
    assert_same(weight, ramp(4) + ramp(4)[1])


def test_an_op_without_a_rule_is_decomposed_or_counted():
    def program(device):
        x = ramp(6).to(device)
        return torch.special.airy_ai(torch.nn.functional.mish(x)) + x

    assert_matches_eager(program)
    assert fallbacks() == ["aten::special_airy_ai"]


def test_text_is_stablehlo_and_metrics_are_reported(xla, compiled):
    ramp(3).to(LAZY).tanh().cpu()
    assert "stablehlo.tanh" in xla.text(compiled[0][0])
    assert count("XlaLoweredNodes") == 1
    assert "XlaCompileTime" in torch_lazy.metrics.metrics_report()


def test_pointwise_ops_broadcast_between_convolutions():
    def program(device):
        x, weight = ramp(2, 4, 7, 7).to(device), ramp(4, 4, 3, 3).to(device)
        y = torch.conv2d(x, weight, padding=1).relu() * weight[:, 0, :1, :1]
        return torch.conv2d(y + torch.conv2d(y, weight, padding=1), weight, padding=1)

    assert_matches_eager(program, rtol=1e-4, atol=1e-2)


def test_an_executable_comes_back_from_disk():
    def program(device):
        x = ramp(5, dtype=torch.float64).to(device)
        return x.mul_(1.5), x.argmax()

    assert_matches_eager(program)
    cuts.cache.clear()
    assert_matches_eager(program)
    assert (count("DiskCacheHit"), count("BackendCompile")) == (1, 0)


def test_flags_are_in_the_cache_key(xla, monkeypatch):
    before = xla.cache_key()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert xla.cache_key() != before


def test_two_host_devices():
    script = """
        import jax, torch, torch_lazy
        from torch_lazy.metrics import counter_value
        from torch_lazy.runtime import cuts

        ran_on = []

        class Watching(torch_lazy.GraphExecutor):
            def execute(self, executable, inputs):
                results = super().execute(executable, inputs)
                ran_on.append(results[0].device.id)
                return results

        torch_lazy.config.backend = "xla"
        torch_lazy.config.compile = "blocking"
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_default_device", jax.devices()[1])
        torch_lazy.register_executor(Watching())
        assert torch.lazy.device_count() == 2

        first = torch.arange(3.0).to("lazy:0") * 2.5
        second = torch.arange(3.0, device="lazy") * 1.5
        assert second.device == torch.device("lazy:1")
        torch_lazy.mark_step("lazy:1")
        assert ran_on == [1]
        total = second + first.to("lazy:1")
        assert total.tolist() == [0, 4, 8]
        assert ran_on == [1, 0, 1]

        cuts.cache.clear()
        assert (torch.arange(3.0, device="lazy:1") * 1.5).tolist() == [0, 1.5, 3]
        assert ran_on[-1] == 1 and counter_value("DiskCacheHit") == 1
    """
    run_script(script, preloaded=INDUCTOR)


def test_every_rule_names_an_op():
    def exists(name):
        try:
            return op_named(name if "::" in name else f"aten::{name}") is not None
        except AttributeError:
            return bool(overloads_of(name))

    removed = ["cholesky"] if torch.__version__ >= "2.14" else []
    assert [name for name in RULES if not exists(name)] == removed


def test_the_core_aten_set_is_covered(xla):
    keys = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    ops = {op_named(name) for key in keys for name in names_with_kernel(key)}
    core = {op for op in ops if torch.Tag.core in op.tags}
    assert len(core) > 150
    covered = {*xla.supported_ops(), *xla.decompositions()}
    never_in_a_graph = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape}
    missing = {
        op.name()
        for op in core - covered
        if not never_in_a_graph & set(op.tags)
        and not schema_of(op).is_mutable
        and "Tensor" in str(schema_of(op).returns[0].type)
    }
    assert missing == {"aten::as_strided"}  # A graph's values have no strides.


def test_pytorchs_decomposition_table_reaches_below_core_aten():
    table = functional_decompositions()
    assert aten.mish.default in table and aten.native_layer_norm.default in table
    assert aten.mish_.default not in table
