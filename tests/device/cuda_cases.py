"""The lazy device on a GPU, real or simulated. `test_cuda.py` runs these in a new process."""

import copy
import io
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import LAZY, assert_same, count, fallbacks, ramp, use
from torch.utils.checkpoint import checkpoint

import torch_lazy
from torch_lazy.backends.inductor.cuda.cuda_graphs import (
    BYTES_PER_LAUNCH,
    MAX_CAPTURES,
    WARM_UP_RUNS,
    Replayed,
)
from torch_lazy.backends.inductor.cuda.executable import Module
from torch_lazy.memory import hardware
from torch_lazy.runtime import cuts
from torch_lazy.trace.storage.buffer import buffer_of

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def gpu(request):
    torch.backends.cudnn.allow_tf32 = False
    torch.empty(0).to("lazy")
    assert hardware.device == torch.device("cuda", torch.cuda.current_device())
    yield hardware.device
    # No kernel has asserted. On a real GPU, that would make every later call raise.
    torch.cuda.synchronize()
    if simulated := request.config.pluginmanager.get_plugin("simulated_gpu"):
        asserts, simulated.state.asserts = simulated.state.asserts, []
        assert not asserts


# Only a real GPU can run Triton's kernels.
COMPILERS = ["inductor"] if torch.backends.cuda.is_built() else []


@pytest.fixture(params=["interpreter", "checking", "torchscript", *COMPILERS])
def backend(request):
    use(request.param)
    return request.param


def test_data_is_on_the_processs_own_gpu(backend, gpu):
    made = [
        ramp(3).to("lazy"),
        ramp(3).to(gpu).to("lazy"),
        torch.arange(3, device="lazy") * 0.5,
        torch.ones(3, device="lazy") * torch.tensor(2.0),
        torch.ones(3, device="lazy")[torch.tensor([2, 0])].nonzero(),
    ]
    torch_lazy.mark_step(wait=True)
    assert {(x.device.index, buffer_of(x).data.device) for x in made} == {(gpu.index, gpu)}
    expected = ramp(3), ramp(3), torch.arange(3) * 0.5, torch.full((3,), 2.0)
    assert_same(made, [*expected, torch.tensor([[0], [1]])])


def test_transfers_in_every_direction(gpu):
    x = ramp(4).to("lazy", non_blocking=True) + 1
    on_host, on_gpu = x.to("cpu", non_blocking=True), x.to(gpu)
    into_gpu = torch.empty(4, device=gpu).copy_(x)
    x.copy_(on_gpu * 2)
    torch.lazy.synchronize()
    assert on_gpu.device == gpu
    assert_same([on_host, on_gpu, into_gpu, x / 2], [ramp(4) + 1] * 4)
    with pytest.raises(RuntimeError, match="not a lazy tensor"):
        x + on_gpu


def test_a_module_keeps_its_parameters_and_can_be_saved(gpu):
    module = torch.nn.Linear(2, 2)
    weight, expected = module.weight, copy.deepcopy(module.state_dict())
    assert module.to(gpu).to("lazy").weight is weight
    torch.save(module.state_dict(), file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), expected)


@pytest.mark.parametrize("name", ["llama", "conv_net"])
def test_training_matches_the_cpu(name):
    from models import MODELS, training_losses  # Only this case pays for transformers.

    expected = list(training_losses(MODELS[name], "cpu", 2, lambda: None))
    for each in ("interpreter", "checking", *COMPILERS):
        use(each)
        assert_same(list(training_losses(MODELS[name], "lazy", 2)), expected, **CLOSE)
    assert not fallbacks()


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: torch.nn.LSTM(4, 4), ramp(3, 2, 4)),
        (lambda: torch.nn.GRU(4, 4), ramp(3, 2, 4)),
        (lambda: torch.nn.GroupNorm(2, 4), ramp(2, 3, 3, 4).permute(0, 3, 1, 2)),
    ],
)
def test_layers_whose_kernels_depend_on_the_device(build, x, backend):
    def results(layer, x):
        output = layer(x := x.detach().requires_grad_())[0]
        return output, torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])

    layer = build()
    expected = results(layer, x)
    assert_same(results(layer.to("lazy"), x.to("lazy")), expected, **CLOSE)
    assert not fallbacks()


def test_draws_are_eagers_on_the_gpu(gpu):
    def draws(device):
        torch.lazy.manual_seed(3)
        x = torch.randn(4, 8, device=device)
        return x, torch.randperm(9, device=device), F.dropout(x, 0.3), x.abs().multinomial(2)

    cpu_state = torch.get_rng_state()
    assert_same(draws(LAZY), draws(gpu))
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_checkpointing_draws_the_same_mask_twice():
    x = torch.ones(64, device="lazy", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert_same(x.grad, y)


@pytest.mark.parametrize(
    "bad",
    [
        lambda x, i: x[i],
        lambda x, i: x[i, torch.tensor([True, False, True]).to(x.device)],
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: x.clone().index_put_((i,), x[0]),
        lambda x, i: x.clone().scatter_add_(1, i[None], x),
        lambda x, i: F.embedding(i, x),
        lambda x, i: F.embedding(i, x[:0]),
        lambda x, i: F.cross_entropy(x, i),
    ],
)
def test_a_bad_index_raises_and_the_gpu_survives(bad, backend):
    x, index = ramp(2, 3), torch.tensor([1, 7])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        bad(x, index)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        bad(x.to("lazy"), index.to("lazy")).cpu()
    assert_same(x.to("lazy")[index.to("lazy") % 2], x[index % 2])


@pytest.mark.parametrize(
    ("key_heads", "options"),
    [
        (4, {"is_causal": True}),
        (2, {"enable_gqa": True, "scale": 0.3}),
        (4, {"attn_mask": ramp(2, 1, 5, 5) > -1}),
        (4, {"attn_mask": ramp(5, 5).t()}),
    ],
)
def test_attention_is_fused(key_heads, options, backend):
    def results(device):
        inputs = [(ramp(2, n, 5, 8) + n).to(device).requires_grad_() for n in (4, *[key_heads] * 2)]
        placed = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
        output = F.scaled_dot_product_attention(*inputs, **placed)
        torch_lazy.mark_step()
        return output, torch.autograd.grad(output.sin().sum(), inputs)

    assert_same(results("lazy"), results("cpu"), rtol=1e-3, atol=1e-3)
    assert count("lazy::_scaled_dot_product_efficient_attention") == 1
    assert count("lazy::_scaled_dot_product_efficient_attention_backward") == 1
    assert not fallbacks()


def test_attention_with_dropout_is_not_fused():
    x = ramp(1, 2, 4, 8).to("lazy")
    dropped, whole = (F.scaled_dot_product_attention(x, x, x, dropout_p=p) for p in (0.5, 0.0))
    assert not dropped.allclose(whole)
    assert count("lazy::_scaled_dot_product_efficient_attention") == 1


def test_autocast_gives_cudas_dtypes(gpu):
    def dtypes(device):
        wide = ramp(4, 4).to(device)
        low = wide.bfloat16()
        torch.set_autocast_dtype(device.type, torch.bfloat16)
        torch.set_autocast_enabled(device.type, True)
        try:
            results = [
                *(wide @ wide, wide.mv(wide[0]), torch.einsum("ij,jk", wide, wide)),
                *(low.exp(), low**2, F.layer_norm(low, [4]), F.mse_loss(low, low)),
                *(low.sum(), low.softmax(0), low.cumsum(0), low.norm(), low.long().sum()),
                *(low.sum(0, dtype=torch.bfloat16), low.softmax(0, torch.bfloat16)),
                *(low.addcmul(low, low), low[0].dot(wide[0]), low.relu(), low.double().exp()),
            ]
        finally:
            torch.set_autocast_enabled(device.type, False)
        return [each.dtype for each in results]

    assert dtypes(LAZY) == dtypes(gpu)


def test_nodes_that_a_backend_lacks_stay_on_the_gpu(gpu):
    class NoFactories(torch_lazy.Backend):
        def devices(self):
            return hardware.devices()

        def supports(self, node):
            return "device" not in node.kwargs

        def compile(self, graph):
            return graph.to_fx()

    torch_lazy.register_backend("no_factories", NoFactories)
    use("no_factories")
    x = ramp(3).to("lazy") * 0.5 + torch.arange(3, device="lazy")
    assert_same(x, ramp(3) * 0.5 + torch.arange(3))
    assert buffer_of(x).data.device == gpu and fallbacks() == ["aten::arange"]


def test_a_backend_for_the_cpu_alone_is_not_given_cuda_tensors():
    class CpuOnly(torch_lazy.Backend):
        def compile(self, graph):
            pytest.fail("it was asked to compile")

    torch_lazy.register_backend("cpu_only", CpuOnly)
    use("cpu_only")
    with pytest.warns(UserWarning, match="backend 'cpu_only' does not take those"):
        assert_same(ramp(3).to("lazy") + 1, ramp(3) + 1)


@pytest.mark.parametrize("moves_at", [(), (4,), range(9)])
def test_a_cuda_graph_follows_inputs_that_move_and_returns_new_results(moves_at, gpu):
    calls = []

    def run(inputs):
        calls.append(None)
        weight, batch = inputs
        return [weight.add_(batch) * 2]

    replayed = Replayed(run, written={0}, launches=2)
    weights, batches = [torch.zeros(3, device=gpu)], [ramp(3).to(gpu) + i for i in range(9)]
    results = []
    for step, batch in enumerate(batches):
        if step in moves_at:
            weights.append(weights[-1].clone())
        results += replayed([weights[-1], batch])
    totals = torch.stack([each.cpu() for each in batches]).cumsum(0)
    assert_same([weights[-1], results], [totals[-1], list(totals * 2)])
    assert len(calls) == WARM_UP_RUNS + (2 if moves_at == (4,) else 1)


def test_a_function_is_not_captured_if_copying_its_results_costs_more_than_launching(gpu):
    calls = []
    replayed = Replayed(lambda inputs: calls.append(None) or [inputs[0] + 1], (), launches=1)
    large = torch.zeros(BYTES_PER_LAUNCH, device=gpu)
    assert [replayed([large])[0][-1].item() for _ in range(5)] == [1] * 5 and len(calls) == 5


def test_capturing_stops_if_inputs_keep_starting_to_move(gpu):
    replayed = Replayed(lambda inputs: [sum(inputs)], written=(), launches=2)
    count = WARM_UP_RUNS + MAX_CAPTURES + 2
    zeros, ones = torch.zeros(count, device=gpu), torch.ones(count, device=gpu)
    totals = [replayed([*ones[:i], *zeros[i:]])[0].item() for i in range(count)]
    assert totals == list(range(count))


@pytest.mark.parametrize(
    ("line", "can_be_captured"),
    [
        ("# call_function[target=torch.ops.aten.mm.default](args = (%x, %y))", True),
        ("buf1 = torch.ops.aten.convolution_backward.default(buf0)", True),
        ("buf1 = torch.ops.aten._linalg_svd.default(buf0)", False),
        ("aten.index_put_(buf0, [mask], values, False)", False),
        ("cpp_fused_add_0(arg0_1, buf0)", False),
    ],
)
def test_code_that_may_wait_for_the_gpu_is_not_captured(line, can_be_captured):
    assert Module(line, {}, "True", {}, {}).can_be_captured is can_be_captured


def test_inductors_module_is_loaded_from_the_disk_and_replayed(gpu, monkeypatch):
    """The module is a stand-in, in the form of Inductor's, so that no Triton is needed."""
    source = "def call(args):\n    args[1].add_(args[0] * scale)\n    return (args[1].sum(),)\n"

    def build(graph):
        return Module(f"{source}# kernel.run()", {"scale": torch.tensor(2.0)}, "True", {0: 1}, {})

    monkeypatch.setattr("torch_lazy.backends.inductor.backend._build", build)
    use("inductor")
    weight = torch.zeros(3).to("lazy")
    for step in range(1, 7):
        if step == 2:
            cuts.cache.clear()
        batch = torch.ones(3).to("lazy")
        total = weight.add_(batch + batch).sum()
        assert total.item() == 6 * step
    assert (count("BackendCompile"), count("DiskCacheHit"), count("ExecuteCompiled")) == (1, 1, 6)
    assert_same(weight, torch.full((3,), 12.0))
