"""The device itself: tensors, transfers, reads, errors at the call, fallbacks."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import LAZY, assert_matches_eager, assert_same, count, fallbacks, ramp, run_script
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import torch_lazy
from torch_lazy import mark_step
from torch_lazy.trace.ops import shape_inference


def runs():
    return count("ExecuteInterpreted") + count("ExecuteCompiled")


def test_a_lazy_tensor_is_a_plain_tensor():
    x = ramp(2, 3).to("lazy") + 1
    assert type(x) is torch.Tensor
    assert x.device == torch.device("lazy:0")
    assert x.to("lazy") is x
    assert x.to(LAZY, torch.float32) is x
    assert x.to("lazy", copy=True) is not x


def test_ops_wait_for_a_cut():
    y = (ramp(3).to(LAZY) * 2).sin()
    assert (runs(), count("lazy::mul"), count("lazy::sin")) == (0, 1, 1)
    mark_step()
    assert (runs(), count("MarkStep")) == (1, 1)
    assert_same(y, (ramp(3) * 2).sin())
    mark_step()
    assert runs() == 1


def test_views_record_nothing():
    x = ramp(4, 6).to(LAZY)
    views = [x.t(), x[1:, ::2], x.view(2, 12), x.unfold(1, 3, 1), x.diagonal(), x[0].expand(5, 6)]
    assert torch_lazy.metrics.counter_names() == []
    assert {view.untyped_storage().data_ptr() for view in views} == {x.data_ptr()}


def test_reading_a_settled_tensor_does_not_cut():
    x = ramp(3).to(LAZY)
    y = x + 1
    assert x.tolist() == ramp(3).tolist()
    assert runs() == 0
    assert_same(y, ramp(3) + 1)


def test_reads(backend):
    x = torch.arange(4, device=LAZY) * 2
    assert (x[1].item(), int(x[2]), float(x.sum()), bool(x[0])) == (2, 4, 12.0, False)
    assert x.tolist() == [0, 2, 4, 6]
    assert repr(x + 1) == "tensor([1, 3, 5, 7], device='lazy:0')"
    assert f"{x[3] / 4:.2f}" == "1.50"
    assert fallbacks() == []


def test_transfers_copy_at_the_call(backend):
    source = ramp(4)
    x = source.to(LAZY)
    y = torch.empty(4, device=LAZY).copy_(source)
    source.zero_()
    back = x.cpu()
    back.zero_()
    assert_same([x, y, torch.empty(2, 4).copy_(x)], [ramp(4), ramp(4), ramp(4).expand(2, 4)])


def test_factories(backend):
    def program(device):
        x = torch.tensor([[1, 2], [3, 4]], device=device)
        made = [
            torch.zeros(2, 3, device=device),
            torch.full((2,), 7, device=device),
            torch.arange(1, 2, 0.25, device=device),
            torch.linspace(0, 1, 5, device=device),
            torch.eye(3, dtype=torch.int32, device=device),
            torch.empty_strided((2, 2), (8, 2), device=device).fill_(3),
            torch.ones_like(x.t()),
            x.new_full((3,), 2.5, dtype=torch.float64),
        ]
        assert torch.zeros_like(x, device="cpu").is_cpu
        assert torch.zeros_like(ramp(2), device=device).device.type == device.type
        return made, [each.stride() for each in made]

    assert_matches_eager(program)
    assert fallbacks() == []


def test_in_place_and_out(backend):
    def program(device):
        x = ramp(3, 4).to(device)
        x[1].mul_(2).add_(x[0], alpha=3)
        x[:, 0] += x[:, 2]
        grown = torch.empty(0, device=device)
        assert torch.mm(x, x.t(), out=grown) is grown
        values, indices = torch.empty(3, device=device), torch.empty(3, device=device).long()
        torch.max(x, 1, out=(values, indices))
        wide = torch.sum(x > 0, 0, out=torch.empty(4, dtype=torch.float64, device=device))
        return x, grown, values, indices, wide

    assert_matches_eager(program)
    assert fallbacks() == []


def test_lists_and_several_results(backend):
    def program(device):
        x = ramp(4, 3).to(device)
        return torch.cat([x, x * 2, x[:1]]), tuple(x.sort(0)), torch.var_mean(x, 1), x.split(3)

    assert_matches_eager(program)
    assert fallbacks() == []


def test_module_to_keeps_parameters_and_their_optimizer():
    def program(device):
        model = nn.Linear(3, 2)
        weight, optimizer = model.weight, torch.optim.SGD(model.parameters(), lr=0.1)
        assert model.to(device).weight is weight
        model(ramp(4, 3).to(device)).sum().backward()
        optimizer.step()
        assert model.cpu().weight is weight
        return weight, weight.grad

    assert_matches_eager(program)


def test_optimizers_take_their_foreach_path(monkeypatch):
    calls = []
    original = torch._foreach_addcdiv_
    monkeypatch.setattr(torch, "_foreach_addcdiv_", lambda *a: calls.append(original(*a)))
    model = nn.Linear(3, 2).to(LAZY)
    model(ramp(4, 3).to(LAZY)).sum().backward()
    torch.optim.AdamW(model.parameters()).step()
    assert len(calls) == 1


@pytest.mark.parametrize("masking", ["causal", "boolean", "additive"])
def test_attention_is_fused(backend, masking):
    def program(device):
        q, k, v = (torch.randn(2, 2, 5, 8).to(device).requires_grad_() for _ in range(3))
        mask = {"boolean": ramp(5, 5) > -1, "additive": ramp(5, 5)}.get(masking)
        mask = None if mask is None else mask.to(device)
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return out, torch.autograd.grad(out.square().sum(), (q, k, v))

    assert_matches_eager(program)
    assert count("lazy::_scaled_dot_product_flash_attention_for_cpu") == 1
    assert count("lazy::_scaled_dot_product_flash_attention_for_cpu_backward") == 1


def test_draws_equal_eagers_wherever_the_cuts_fall(backend):
    def program(device):
        x = torch.randn(5, 7, device=device)
        torch.rand(3, device=device)  # Dead, but it moves the generator.
        mark_step()
        return [
            F.dropout(x, 0.3),
            F.dropout(x.t(), 0.6),
            torch.randint(9, (4,), device=device),
            torch.randperm(6, device=device),
            torch.empty(6, 20, device=device)[:, ::2].normal_(1, 2),
            torch.multinomial(x.softmax(1), 2),
            torch.rand(2, device=device, generator=torch.Generator().manual_seed(3)),
            torch.rand(2),
        ]

    assert_matches_eager(program)
    assert fallbacks() == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dropouts_gradient_is_rounded_as_eagers_is(backend, dtype):
    def program(device):
        x = ramp(64, dtype=dtype).to(device).requires_grad_()
        return [torch.autograd.grad(F.dropout(x, p), x, x) for p in (0.1, 0.3, 0.5, 1.0)]

    assert_matches_eager(program, rtol=0, atol=0)


BAD_CALLS = {
    "broadcast": lambda x: x + x[:, :2],
    "inner sizes": lambda x: x @ x,
    "mixed dtypes": lambda x: x @ x.t().double(),
    "narrowing in place": lambda x: x.long().add_(0.5),
    "no kernel for the dtype": lambda x: x.long().softmax(0),
    "dimension": lambda x: x.sum(2),
    "view": lambda x: x.t().view(-1),
    "write to an expanded tensor": lambda x: x[:1].expand(2, 4).add_(1),
    "partial overlap": lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
    "overflow": lambda x: x.half().fill_(1e9),
}


@pytest.mark.parametrize("limit", [shape_inference.REAL_KERNEL_LIMIT, -1], ids=["small", "large"])
@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_calls_raise_eagers_error_at_once(name, limit, monkeypatch):
    monkeypatch.setattr(shape_inference, "REAL_KERNEL_LIMIT", limit)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        BAD_CALLS[name](ramp(3, 4))
    x = ramp(3, 4).to(LAZY) + 0
    with pytest.raises(eager.type) as lazy:
        BAD_CALLS[name](x)
    assert str(lazy.value) == str(eager.value)
    assert_same(x, ramp(3, 4))


@pytest.mark.parametrize(
    "mix",
    [
        lambda lazy, cpu: lazy + cpu,
        lambda lazy, cpu: cpu * lazy,
        lambda lazy, cpu: torch.cat([lazy, cpu]),
        lambda lazy, cpu: cpu[0].add_(lazy[0]),
        lambda lazy, cpu: cpu[lazy.long().abs()],
        lambda lazy, cpu: lazy.masked_select(cpu > 0),
    ],
)
def test_mixing_devices_raises(mix):
    with pytest.raises(RuntimeError, match=r"same device.*not a lazy tensor"):
        mix(ramp(3).to(LAZY), ramp(3))


def test_an_op_whose_shape_depends_on_data_falls_back(backend):
    def program(device):
        x = ramp(8).to(device) * 2
        return x.nonzero(), x[x > 0] + 1, x.long().unique()

    assert_matches_eager(program)
    assert fallbacks() == ["aten::_unique2", "aten::index", "aten::nonzero"]


def test_the_default_dtype_is_the_one_at_the_call(backend):
    def program(device):
        whole = torch.arange(4, device=device)
        before = whole / 3
        torch.set_default_dtype(torch.float64)
        try:
            during = whole / 3, torch.ones(2, device=device)
        finally:
            torch.set_default_dtype(torch.float32)
        return before, during

    assert_matches_eager(program, rtol=0, atol=0)


def test_a_storage_that_is_weakly_held_or_marked_is_not_reborn():
    x = torch.ones(3).to(LAZY)
    results = [x * 2, x * 3, x * 4]
    in_cpp = StorageWeakRef(results[0].untyped_storage())
    in_python = weakref.ref(results[1].untyped_storage())
    results[2].untyped_storage().mark = True
    del results
    torch_lazy.mark_step()
    later = [(x * 5).untyped_storage() for _ in range(3)]
    assert in_cpp.expired() and in_python() is None
    assert not any(hasattr(each, "mark") for each in later)


def test_a_float_argument_is_keyed_with_its_sign(backend):
    def program(device):
        x = torch.tensor([torch.nan]).to(device)
        return 1 / x.nan_to_num(0.0), 1 / x.nan_to_num(-0.0)

    assert_matches_eager(program)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_loaders_worker_that_sends_lazy_tensors_raises_here(batch_size):
    data = torch.utils.data.TensorDataset(torch.ones(4, 2).to(LAZY))
    options = {"num_workers": 1, "timeout": 60, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(data, batch_size, **options)
    with pytest.raises(NotImplementedError, match="keep the dataset on the CPU"):
        list(loader)


def test_a_held_storage_is_not_reused():
    storage = (ramp(4).to(LAZY) + 1).untyped_storage()
    mark_step()
    other = ramp(4).to(LAZY) * 9
    assert_same([torch.empty(0, device=LAZY).set_(storage), other], [ramp(4) + 1, ramp(4) * 9])


def test_unknown_devices_are_refused():
    with pytest.raises(RuntimeError, match="there is no device lazy:1"):
        ramp(2).to("lazy:1")
    with pytest.raises(RuntimeError, match="there is no device lazy:1"):
        torch.zeros(2, device="lazy:1")
    with pytest.raises(ValueError, match="expected a lazy device"):
        mark_step("cpu")


@pytest.mark.parametrize(
    "lines",
    [
        "import torch_lazy; torch._lazy.ts_backend.init()",
        "torch._lazy.ts_backend.init(); import torch_lazy",
    ],
)
def test_lazy_tensor_core_cannot_share_the_process(lines):
    done = run_script(f"import torch._lazy.ts_backend; {lines}", check=False)
    assert "one process cannot use both" in done.stderr
