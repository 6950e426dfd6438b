"""The lazy device on a GPU, real or simulated. `test_cuda.py` runs these in a new process."""

import copy
import gc
import io
import os
import re
import sys
import weakref
from concurrent import futures
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import LAZY, assert_same, count, fallbacks, ramp, use
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import torch_lazy
from torch_lazy._torch import cudnn
from torch_lazy._torch.cuda_attention import OPS
from torch_lazy.backends.inductor.cuda.cuda_graphs import (
    BYTES_PER_LAUNCH,
    PROMPT_CAPTURES,
    WARM_UP_RUNS,
    Replayed,
)
from torch_lazy.backends.inductor.cuda.early_results import MIN_LINES_AFTER
from torch_lazy.backends.inductor.cuda.executable import Module
from torch_lazy.memory import generator_states, graph_pool, hardware, mirrors
from torch_lazy.runtime import cuts
from torch_lazy.trace.device_state import states
from torch_lazy.trace.storage.buffer import buffer_of
from torch_lazy.trace.tape import lock

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def gpu():
    torch.backends.cudnn.allow_tf32 = False
    torch.empty(0).to("lazy")
    assert hardware.device == torch.device("cuda", torch.cuda.current_device())
    yield hardware.device
    # No kernel has asserted. On a real GPU, that would make every later call raise.
    torch.cuda.synchronize()
    if simulated:
        asserts, simulated.asserts, simulated.calls = simulated.asserts, [], []
        assert not asserts


simulated = getattr(sys.modules.get("simulated_gpu"), "state", None)
needs_simulation = pytest.mark.skipif(not simulated, reason="only the simulated GPU can show it")
COMPILERS = ["inductor"] if not simulated or "simulated_triton" in sys.modules else []
KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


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
    ("build", "x", "kernel"),
    [
        (lambda: torch.nn.GroupNorm(2, 4), ramp(2, 3, 3, 4).permute(0, 3, 1, 2), None),
        (lambda: torch.nn.BatchNorm2d(4), ramp(2, 3, 3, 4).permute(0, 3, 1, 2), "cudnn_batch_norm"),
        (lambda: torch.nn.BatchNorm1d(4, affine=False), ramp(2, 4, 3), None),
        (lambda: torch.nn.InstanceNorm1d(4, affine=True), ramp(2, 4, 3), "cudnn_batch_norm"),
    ],
)
def test_layers_whose_kernels_depend_on_the_device(build, x, kernel, backend):
    def results(layer, x):
        output = layer(x := x.detach().requires_grad_())[0]
        grads = torch.autograd.grad(output.sin().sum(), [x, *layer.parameters()])
        return output, grads, [*layer.buffers()]

    layer = build()
    twin = copy.deepcopy(layer).to("lazy")
    assert_same(results(twin, x.to("lazy")), results(layer, x), **CLOSE)
    assert not fallbacks()
    if simulated and kernel and backend == "interpreter":
        assert {kernel, f"{kernel}_backward"} <= set(simulated.calls)


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.nn.LayerNorm(8),
        lambda: torch.nn.BatchNorm1d(4),
        lambda: torch.nn.BatchNorm1d(4).eval(),
        lambda: torch.nn.InstanceNorm1d(4, affine=True),
    ],
)
def test_a_graph_has_cudas_types_for_the_statistics_of_16_bit_layers(build, backend):
    def results(device, dtype):
        layer, x = build().to(device, dtype), ramp(2, 4, 8).mul(9).sin().to(device, dtype)
        y = layer(x.requires_grad_())
        torch_lazy.mark_step()
        grads = torch.autograd.grad(y.sin().mean(0).sum(), [x, *layer.parameters()])
        return y, grads, [*layer.buffers()]

    found, wanted = results(LAZY, torch.bfloat16), results("cpu", torch.float32)
    assert_same(found, wanted, rtol=0.05, atol=0.05, check_dtype=False)
    assert not fallbacks()


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    ("shape", "permute"),
    [
        ((8, 8, 3), lambda x: x.permute(2, 0, 1)[None]),
        ((2, 5, 3), lambda x: x.mT[..., None]),
        ((8, 1 << 14, 3), lambda x: x.mT),
    ],
)
def test_batch_norm_of_a_permuted_input_is_contiguous_as_cudnns(shape, permute, is_training):
    def normalised(device):
        x = permute(ramp(*shape).sin().to(device).requires_grad_())
        weight, bias, mean, var = (ramp(3).cos().add(i).to(device) for i in range(4))
        y = F.batch_norm(x, mean, var, weight, bias, is_training)
        return y, torch.autograd.grad(y.sin().sum(), x)

    found = normalised(LAZY)
    assert_same(found, normalised("cpu"), rtol=1e-3, atol=1e-3)
    assert found[0].is_contiguous() and not fallbacks()
    assert not simulated or "cudnn_batch_norm" in simulated.calls


def test_a_frozen_batch_norm_takes_cudnn_only_forward(backend):
    def results(device):
        layer, x = torch.nn.BatchNorm2d(4), ramp(2, 4, 3, 3).sin()
        layer(x * 3 + 1)
        layer.to(device).eval()
        y = layer(x := x.to(device).requires_grad_())
        torch_lazy.mark_step()
        return y, torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])

    assert_same(results(LAZY), results("cpu"), **CLOSE)
    if simulated and backend == "interpreter":
        assert set(simulated.calls) == {"cudnn_batch_norm", "native_batch_norm_backward"}


RECURRENT = {
    "lstm": lambda: torch.nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
    "projected": lambda: torch.nn.LSTM(3, 4, 2, bias=False, proj_size=2),
    "gru": lambda: torch.nn.GRU(3, 4, bidirectional=True),
    "relu": lambda: torch.nn.RNN(3, 4, 2, nonlinearity="relu"),
    "tanh": lambda: torch.nn.RNN(3, 4, bias=False),
}


def recurrent_results(layer, device, is_packed=False, dtype=torch.float32):
    layer, x = copy.deepcopy(layer).to(device, dtype), ramp(3, 3, 3).sin().to(device, dtype)
    given = x.requires_grad_()
    if is_packed:
        given = pack_padded_sequence(x, [2, 3, 1], layer.batch_first, enforce_sorted=False)
    y, states = layer(given)
    results = [y.data if is_packed else y, *(states if layer.mode == "LSTM" else [states])]
    loss = sum(each.float().sin().sum() for each in results)
    return results, torch.autograd.grad(loss, [x, *layer.parameters()])


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_are_one_call_of_cudnn(name, is_packed, backend):
    layer = RECURRENT[name]()
    found, wanted = (recurrent_results(layer, each, is_packed) for each in (LAZY, "cpu"))
    assert_same(found, wanted, **CLOSE)
    calls = int(backend in ("interpreter", "inductor"))
    assert count("lazy::gpu_rnn") == count("lazy::gpu_rnn_backward") == calls and not fallbacks()
    assert not (simulated and calls) or "_cudnn_rnn_backward" in simulated.calls


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_recurrent_layer_takes_cudnn_in_other_dtypes(dtype):
    layer = RECURRENT["lstm"]()
    found, wanted = recurrent_results(layer, LAZY, dtype=dtype), recurrent_results(layer, "cpu")
    assert_same(found, wanted, rtol=0.05, atol=0.05, check_dtype=False)
    assert found[0][0].dtype is dtype and count("lazy::gpu_rnn") == 1


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_recurrent_layers_run_in_float16_under_any_autocast(name, backend, gpu):
    layer, x = RECURRENT[name](), ramp(3, 3, 3).sin()
    with torch.autocast("lazy", torch.bfloat16):
        results, grads = recurrent_results(layer, LAZY)
    assert {each.dtype for each in results} == {torch.float16} and grads[1].dtype is torch.float32
    wanted = recurrent_results(layer, "cpu")
    assert_same((results, grads), wanted, rtol=0.02, atol=0.02, check_dtype=False)
    assert count("lazy::gpu_rnn") == (backend in ("interpreter", "inductor"))
    if not simulated:
        with torch.autocast("cuda", torch.bfloat16):
            assert_same(results[0], layer.to(gpu)(x.to(gpu))[0], rtol=0.01, atol=0.01)


def test_autocast_keeps_no_cast_of_a_recurrent_layers_weights():
    layer, x = RECURRENT["gru"]().to(LAZY), ramp(3, 3, 3).sin().to(LAZY)
    with torch.autocast("lazy"):
        first = layer(x)[0]
        for each in layer.parameters():
            each.detach().zero_()
        assert first.any() and not layer(x)[0].any()


def test_dropout_between_recurrent_layers_is_the_same_in_both_passes(monkeypatch):
    def results(is_by_cudnn):
        torch.lazy.manual_seed(3)
        monkeypatch.setattr(cudnn, "suits_rnn", lambda *_: is_by_cudnn)
        return recurrent_results(layer, LAZY)

    layer = torch.nn.LSTM(3, 4, 3, dropout=0.5, bidirectional=True)
    assert_same(results(True), results(False), **CLOSE)
    assert count("lazy::gpu_rnn") == 3


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_recurrent_layer_has_second_gradients(name):
    def results(device):
        own, x = copy.deepcopy(layer).to(device), ramp(3, 3, 3).sin().to(device)
        y, _ = own(x, own(x)[1])  # Its first states depend on its weights.
        grads = torch.autograd.grad(y.sin().sum(), [*own.parameters()], create_graph=True)
        return grads, torch.autograd.grad(sum(g.square().sum() for g in grads), own.weight_hh_l0)

    layer = RECURRENT[name]()
    assert_same(results(LAZY), results("cpu"), **CLOSE)


@pytest.mark.parametrize("shapes", [(1, 2, 5, 12, 3), (1, 3, 4, 12, 3), (1, 2, 4, 12, 2)])
def test_a_recurrent_layer_of_wrong_sizes_raises_at_the_call(shapes):
    x, h, *weights = (ramp(*x).to(LAZY) for x in ((5, 2, 3), shapes[:3], shapes[3:], (12, 4)))
    with pytest.raises(RuntimeError, match=r"size|shapes"):
        torch.gru(x, h, weights, False, 1, 0.0, False, False, False)
    assert not count("lazy::gpu_rnn")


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
    ("kernel", "key_heads", "width", "options"),
    [
        ("flash", 4, 12, {"is_causal": True}),
        ("flash", 2, 16, {"enable_gqa": True, "scale": 0.3}),
        ("cudnn", 2, 64, {"enable_gqa": True, "is_causal": True}),
        ("cudnn", 4, 64, {"attn_mask": ramp(2, 1, 5, 5) > -1}),
        ("efficient", 4, 8, {"is_causal": True}),
        ("efficient", 4, 8, {"attn_mask": ramp(2, 1, 5, 5) > -1}),
        ("efficient", 4, 8, {"attn_mask": ramp(5, 5).requires_grad_()}),
    ],
)
def test_attention_takes_the_kernel_that_is_asked_for(kernel, key_heads, width, options, backend):
    def results(device, dtype):
        def placed(x):
            y = x.detach().to(device, dtype if x.is_floating_point() else None)
            return y.requires_grad_(x.requires_grad)

        query = ramp(2, 5, 4, width).sin().transpose(1, 2).requires_grad_()
        others = ((ramp(2, key_heads, 5, width) * n).cos().requires_grad_() for n in (3, 7))
        inputs = [*map(placed, (query, *others))]
        named = {k: placed(v) if torch.is_tensor(v) else v for k, v in options.items()}
        output = F.scaled_dot_product_attention(*inputs, **named)
        torch_lazy.mark_step()
        inputs += [x for x in named.values() if getattr(x, "requires_grad", False)]
        return [x.float() for x in (output, *torch.autograd.grad(output.sin().sum(), inputs))]

    wanted = results("cpu", torch.float32)
    with sdpa_kernel(KERNELS[kernel]):
        assert_same(results("lazy", torch.float16), wanted, rtol=0.02, atol=0.02)
    assert count("lazy::gpu_attention") == count("lazy::gpu_attention_backward") == 1
    assert not fallbacks()
    assert not simulated or all(kernel in each for each in simulated.calls)


@pytest.mark.parametrize("kernel", KERNELS)
def test_attentions_dropout_is_eagers_and_the_same_in_both_passes(kernel, backend, gpu):
    def attend(query, value):
        if query.is_cuda and simulated:  # Its eager knows only the unfused form.
            own = () if kernel == "flash" else (None, False)
            return OPS[kernel][0](query, query, value, *own, 0.5)[0]
        with sdpa_kernel(KERNELS[kernel]):
            return F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)

    def results(query, value):
        torch.lazy.manual_seed(3)
        return attend(query, value), attend(query, value), torch.rand(4, device=query.device)

    query, value = (ramp(1, 2, 16, 64).mul(n).sin().half() for n in (0.1, 50))
    wanted = results(query.to(gpu), value.to(gpu))
    query, value = query.to(LAZY), value.to(LAZY).requires_grad_()
    first, second, drawn = results(query, value)
    # The result is linear in the values, with the weights that dropout left.
    for_value = torch.autograd.grad(first, value, first.detach())[0]
    assert count("CachedCompile") + count("UncachedCompile") == 0
    assert_same((first, second, drawn), wanted, rtol=0.01, atol=0.01)
    assert_same((for_value.float() * value).sum(), first.float().square().sum(), rtol=0.01, atol=0)
    assert not first.allclose(second)


@needs_simulation
@pytest.mark.parametrize("p", [0.0, 0.5])
@pytest.mark.parametrize("kernel", KERNELS)
def test_interpreted_attention_never_waits_for_the_gpu(kernel, p):
    before = simulated.blocking_copies
    x = ramp(1, 2, 16, 64).sin().half().to(LAZY).requires_grad_()
    with sdpa_kernel(KERNELS[kernel]):
        F.scaled_dot_product_attention(x, x, x, dropout_p=p).backward(x.detach())
    torch_lazy.mark_step()
    assert count("lazy::gpu_attention_backward") and simulated.blocking_copies == before
    assert x.grad.cpu().any() and simulated.blocking_copies == before + 1


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_replay_of_attention_draws_from_each_calls_state(kernel, gpu):
    ops, options, calls = torch.ops.torch_lazy, (kernel, 0.5, False, None), []

    def run(inputs):
        calls.append(None)
        x, *states = inputs
        results = []
        for state in (*states, states[0]):  # A checkpoint uses one twice.
            y, log_sum = ops.gpu_attention(x, x, x, None, state, *options, True)
            grads = ops.gpu_attention_backward(x, y, log_sum, x, x, x, None, state, *options, False)
            results += y, grads[2]
        return results

    x, replayed = ramp(1, 2, 16, 64).sin().half().to(gpu), Replayed(run, (), 9, draws=[1, 2, 1])
    for _ in range(WARM_UP_RUNS + 3):
        inputs = [x, generator_states.take(1 << 20), generator_states.take(1 << 20)]
        wanted, before = run(inputs), generator_states.generator().get_offset()
        calls.clear()
        assert_same(replayed(inputs), wanted, rtol=0.01, atol=0.01)
        assert generator_states.generator().get_offset() == before
    assert not calls and not wanted[0].cpu().allclose(wanted[2].cpu())


@pytest.mark.skipif(bool(simulated), reason="its eager knows only the unfused form")
@pytest.mark.parametrize(
    ("kernel", "dtype"), [("cudnn", torch.float16), ("efficient", torch.float32)]
)
def test_attention_over_a_row_that_is_all_masked_is_eagers(kernel, dtype, backend, gpu):
    def attend(device):
        x, mask = ramp(2, 4, 8, 64).sin().to(device, dtype), ramp(2, 1, 8, 8) > -1
        mask[:, :, 3] = False
        with sdpa_kernel(KERNELS[kernel]):
            return F.scaled_dot_product_attention(x, x, x, mask.to(device))

    assert_same(attend(LAZY), attend(gpu), rtol=1e-3, atol=1e-3)


def test_attention_through_the_bridge_draws_anew_in_each_call():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).float().sin()

    def results(function):
        torch.lazy.manual_seed(3)
        x = ramp(1, 2, 16, 64).sin().half().to(LAZY).requires_grad_()
        return [(y := function(x), torch.autograd.grad(y.sum(), x)) for _ in range(3)]

    use("interpreter")
    assert_same(
        results(torch.compile(attend, backend="lazy")), results(attend), rtol=0.01, atol=0.01
    )
    assert count("BridgeEntry")


@pytest.mark.parametrize(
    "question",
    [
        lambda mask: mask.bool().all(),
        lambda mask: mask[1].bool().sum() == 3,
        lambda mask: (mask.t().cumsum(0)[-1] > torch.arange(2, device=mask.device) + 2).any(),
        lambda mask: (torch.arange(4, device=mask.device).diff() != 1).any(),
    ],
)
@pytest.mark.parametrize("last", [0, 1])
def test_a_question_about_an_uploaded_mask_cuts_nothing(question, last):
    mask = torch.tensor([[1, 1, 1], [1, 1, last]])
    wanted, uploaded = bool(question(mask)), mask.to(LAZY)
    mask.zero_()
    answer = question(uploaded)
    assert bool(answer) is wanted and not count("UncachedCompile")
    torch_lazy.mark_step()
    assert answer.item() is wanted


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.mul_(0),
        lambda x: (x[1:].zero_(), torch_lazy.mark_step()),
        lambda x: torch.nonzero_static(x.new_ones(1), size=3, fill_value=0, out=x[:, None]),
    ],
)
def test_an_upload_that_is_written_is_not_read_from_its_mirror(write, backend):
    wanted = torch.ones(3, dtype=torch.long)
    x = wanted.to(LAZY)
    assert mirrors.of_upload(buffer_of(x).data) is not None
    write(x), write(wanted)
    assert not (x == 1).all() and x.tolist() == wanted.tolist() and x[2].item() == 0


def test_an_upload_follows_the_download_that_fills_its_source():
    x = torch.arange(1 << 10, device=LAZY)
    for i in range(3):
        on_host = (x + i).to("cpu", non_blocking=True)
        assert on_host.to(LAZY)[-1].item() == 1023 + i


def test_a_step_may_hold_more_masks_than_on_the_cpu():
    use("interpreter")
    x = torch.ones(3, device=LAZY) + 1
    states[x.device.index].note_upload(300 << 20)
    assert states[x.device.index].tape.limit


def test_a_training_step_with_360_mib_of_masks_is_one_graph():
    weight, size = torch.ones((), dtype=torch.half).to(LAZY).requires_grad_(), 60 << 20
    loss = sum(F.dropout(weight.expand(size), 0.5)[::4096].mean() for _ in range(6))
    loss.backward()
    assert states[weight.device.index].tape.hints.uploaded > 256 << 20
    assert not count("ExecuteInterpreted")
    assert_same((loss, weight.grad), (torch.tensor(6.0).half(),) * 2, rtol=0.05, atol=0)
    assert count("ExecuteInterpreted") == 1


@needs_simulation
def test_events_and_streams_wait_for_downloads():
    stream = torch.lazy.current_stream()
    for each in (stream, stream.record_event()):
        before = simulated.waits
        each.synchronize()
        assert simulated.waits == before + 1


@needs_simulation
@pytest.mark.parametrize("read", [torch.Tensor.tolist, lambda x: bool(x.all())])
def test_a_read_from_the_host_waits_for_an_earlier_download(read):
    mask, waits = torch.arange(4).to(LAZY), []
    torch.ones(4, device=LAZY).to("cpu", non_blocking=True)
    for _ in range(2):
        waits.append(simulated.waits)
        read(mask)
    assert simulated.waits == waits[1] == waits[0] + 1


def test_another_thread_does_not_wait_for_the_gpu_during_a_capture(gpu):
    waiters = torch.lazy.synchronize, torch.lazy.current_stream().synchronize
    with (
        mock.patch.object(torch.cuda, "synchronize") as wait,
        futures.ThreadPoolExecutor(2) as pool,
    ):
        with lock:  # As a cut holds it.
            assert not futures.wait([pool.submit(each) for each in waiters], 0.1).done
            assert not wait.called
        pool.shutdown()
        assert wait.call_count == 2


def test_threads_load_modules_side_by_side_and_none_is_kept():
    from torch_lazy._torch.inductor import codegen

    def load(number):
        source = "import os, time; time.sleep(0.05); found = os.environ['TRITON_CACHE_DIR']"
        constant = torch.ones(number)
        call = codegen.load_for_gpu(
            f"{source}\ndef call(): return found, {number}", {"x": constant}
        )
        return call(), weakref.ref(constant)

    before = os.environ.get("TRITON_CACHE_DIR")
    with futures.ThreadPoolExecutor(3) as pool:
        results, constants = zip(*pool.map(load, range(3)), strict=True)
    gc.collect()
    assert results == tuple((str(codegen.triton_cache()), number) for number in range(3))
    assert os.environ.get("TRITON_CACHE_DIR") == before and all(x() is None for x in constants)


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


def captured(gpu):
    """A function that has a CUDA graph, and a list that grows whenever its Python runs."""
    calls = []
    replayed = Replayed(lambda inputs: calls.append(None) or [inputs[0] + 1], (), launches=1)
    batches = [torch.full((3,), float(i), device=gpu) for i in range(WARM_UP_RUNS + 1)]
    for each in batches:
        replayed([each])
    assert replayed in graph_pool.holders
    calls.clear()
    return replayed, calls


def test_a_graph_captured_for_inference_is_replayed_outside_it(gpu):
    with torch.inference_mode():
        replayed, calls = captured(gpu)
    assert replayed([torch.ones(3, device=gpu)])[0].tolist() == [2] * 3 and not calls


def test_empty_cache_drops_cuda_graphs_and_they_come_back(gpu):
    (replayed, _), x = captured(gpu), torch.ones(3, device=gpu)
    for _ in range(PROMPT_CAPTURES + 1):
        torch.lazy.empty_cache()
        assert not graph_pool.holders
        assert [replayed([x])[0].tolist() for _ in range(WARM_UP_RUNS + 1)][-1] == [2] * 3
        assert replayed in graph_pool.holders


@needs_simulation
@pytest.mark.parametrize(("free_bytes", "is_kept"), [(1 << 30, True), (1 << 10, False)])
def test_cuda_graphs_give_way_to_a_run_that_needs_room(free_bytes, is_kept, gpu, monkeypatch):
    use("interpreter")
    replayed, _ = captured(gpu)
    monkeypatch.setattr(simulated, "free_bytes", free_bytes)
    assert torch.ones(1000, device=LAZY).sum().item() == 1000
    assert (replayed in graph_pool.holders) is is_kept


def test_a_graph_that_is_crowded_out_in_each_step_is_seldom_captured(gpu):
    (replayed, _), x, captures = captured(gpu), torch.ones(3, device=gpu), 0
    for _ in range(60):
        graph_pool.make_room(1 << 60)
        assert replayed([x])[0].tolist() == [2] * 3
        captures += replayed in graph_pool.holders
    assert captures == 2


def test_capturing_pauses_while_inputs_keep_starting_to_move(gpu):
    replayed = Replayed(lambda inputs: [sum(inputs)], written=(), launches=2)
    steps = WARM_UP_RUNS + PROMPT_CAPTURES + 4
    zeros, ones = torch.zeros(steps, device=gpu), torch.ones(steps, device=gpu)
    totals = [replayed([*ones[:i], *zeros[i:]])[0].item() for i in range(steps)]
    assert totals == list(range(steps)) and count("CudaGraphCapture") == PROMPT_CAPTURES
    assert [replayed([*ones])[0].item() for _ in range(9)] == [steps] * 9
    assert replayed in graph_pool.holders


def test_a_new_tensor_is_not_trusted_to_keep_its_address(gpu):
    replayed = Replayed(lambda inputs: [inputs[0] + 1], written=(), launches=1)
    follow, addresses = replayed._follow, iter([0, 0, 0, 0, 0, 512, 0, 512])
    replayed._follow = lambda _: follow([next(addresses)])  # As an allocator may give them.
    batches = [torch.full((4,), float(i), device=gpu) for i in range(8)]
    assert [replayed([each])[0][0].item() for each in batches] == list(range(1, 9))
    assert (count("CudaGraphCapture"), count("CudaGraphReplay")) == (1, 8 - WARM_UP_RUNS)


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


def test_a_custom_op_is_not_captured(gpu, monkeypatch):
    calls = []

    @torch.library.custom_op("cuda_cases::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + 1

    torch_lazy.register_shape_function("cuda_cases::counted", torch.empty_like)
    source = "import torch\ndef call(args):\n    return [torch.ops.cuda_cases.counted(*args)] * 2\n"
    generating(f"{source}# kernel.run()", monkeypatch)
    assert [counted(torch.ones(()).to(LAZY)).item() for _ in range(6)] == [2] * 6
    assert len(calls) == count("ExecuteCompiled") == 6


def test_a_result_that_is_sent_early_is_each_runs_own(monkeypatch):
    """Slow work comes before it, so a read that did not wait would give the last run's value."""
    rest = "    args[0].add(1)  # kernel.run()\n" * MIN_LINES_AFTER * 2
    slow = "" if simulated else "    torch.cuda._sleep(20_000_000)\n"
    source = f"import torch\ndef call(args):\n{slow}    buf0 = args[0].sum()\n{rest}"
    generating(f"{source}    return (buf0,)\n", monkeypatch)
    totals = []
    for step in range(8):
        totals.append(torch.full((3,), float(step)).to(LAZY).sum())
        torch_lazy.mark_step()
        data = buffer_of(totals[-1]).data
        assert totals[-1].item() == totals[-1].cpu() == 3 * step and mirrors.nearest(data).is_cpu
    assert graph_pool.holders and [x.item() for x in totals] == [*range(0, 24, 3)]
    use("interpreter")
    assert totals[-1].add_(1).item() == 22


def generating(source, monkeypatch, **constants):
    """Have Inductor give a stand-in module, so that no Triton is needed."""
    from torch_lazy._torch.inductor.codegen import Code

    code = Code(source, constants, "True")
    monkeypatch.setattr("torch_lazy.backends.inductor.backend._generate", lambda graph: code)
    use("inductor")


def test_inductors_module_is_loaded_from_the_disk_while_triton_has_its_kernels(gpu, monkeypatch):
    from torch_lazy._torch.inductor.codegen import triton_cache

    source = "def call(args):\n    args[1].add_(args[0] * scale)\n    return (args[1].sum(),)\n"
    generating(f"{source}# kernel.run()", monkeypatch, scale=torch.tensor(2.0).to(gpu))
    weight = torch.zeros(3).to("lazy")
    for step in range(1, 8):
        if step in (2, 7):
            cuts.cache.clear()
        for receipt in triton_cache().glob("*.torch_lazy") if step == 7 else ():
            receipt.unlink()
        batch = torch.ones(3).to("lazy")
        total = weight.add_(batch + batch).sum()
        assert total.item() == 6 * step
    assert (count("BackendCompile"), count("DiskCacheHit"), count("ExecuteCompiled")) == (2, 1, 7)
    assert_same(weight, torch.full((3,), 14.0))
