"""Sharding on XLA's CPU devices. `test_sharding.py` runs these in a process that has several."""

import collections
import io
import runpy

import jax
import pytest
import torch
from helpers import CPU, LAZY, ROOT, assert_matches_eager, assert_same, count, fallbacks, ramp, use

import torch_lazy
from torch_lazy import Mesh, mark_sharding, mark_step, metrics
from torch_lazy.runtime import cuts
from torch_lazy.trace.storage.buffer import buffer_of

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "sharded_llama.py"))
N = jax.device_count()
KINDS = {
    "data": (N, 1, None),
    "tensor": (1, N, False),
    "fully sharded": (N, 1, True),
    "2-D": (2, N // 2, True),
}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def on_xla(fresh_device):
    use("xla", compile="background")


def bytes_by_device(tensors):
    held = collections.Counter()
    for each in tensors:
        for piece in buffer_of(each).data.data.addressable_shards:
            held[piece.device] += piece.data.nbytes
    return held


def llama_losses(device, kind, layers=1, steps=4):
    *shape, shard_weights = KINDS[kind]
    mesh, model = Mesh(shape, ("data", "model")), EXAMPLE["make_model"](layers, device.type)
    if device == LAZY and shard_weights is not None:
        EXAMPLE["shard"](model, mesh, shard_weights)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for tokens in EXAMPLE["batches"](steps):
        uploads = count("BackendUpload"), count("BackendDownload")
        tokens = tokens.to(device)
        if device == LAZY:
            mark_sharding(tokens, mesh, ("data", None))
        losses.append(EXAMPLE["train_step"](model, optimizer, tokens).item())
    if device == LAZY:
        # The batch goes up. The mask's test and the loss come down.
        assert count("BackendUpload") - uploads[0] <= 1
        assert count("BackendDownload") - uploads[1] <= 2
        assert not fallbacks() and not count("ExecuteMixed")
        state = [x for each in optimizer.state.values() for x in each.values() if x.dim()]
        tensors = [*model.parameters(), *state]
        share = max(bytes_by_device(tensors).values()) / sum(x.nbytes for x in tensors)
        assert share <= 1.1 / N if kind == "fully sharded" else (share < 1) == (kind != "data")
    return losses, model.state_dict()


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=[slow] * (x != "fully sharded")) for x in KINDS]
)
def test_a_llama_trains_as_in_eager(kind):
    use("xla", compile="blocking")
    assert_matches_eager(lambda device: llama_losses(device, kind), atol=1e-3, rtol=1e-4)


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_so_it_does_in_regions_that_are_checked(kind):
    torch_lazy.config.check = "first"
    assert_matches_eager(lambda device: llama_losses(device, kind, 4, 6), atol=2e-3, rtol=1e-4)
    assert count("ExecuteChecked") and any(x.schedule for x in cuts.cache.entries())


def tower(device, depth, steps=3):
    mesh = Mesh((N,), ("all",))
    layers = [torch.nn.Linear(8, 8, device=device) for _ in range(depth)]
    weights = [x for each in layers for x in each.parameters()]
    for each in weights if device == LAZY else ():
        mark_sharding(each, mesh, ("all", None)[: each.dim()])
    optimizer = torch.optim.SGD(weights, lr=0.1, momentum=0.9)
    mark_step()
    metrics.reset()
    for _ in range(steps):
        x = ramp(8, 8).to(device)
        for each in layers:
            x = x + each(x).tanh()
            x = mark_sharding(x, mesh, ("all", None)) if device == LAZY else x
        x.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        mark_step()
    return weights, optimizer


def test_a_sharded_layer_is_compiled_once_and_comes_from_the_disk_later():
    assert_matches_eager(lambda device: tower(device, 48)[0], atol=1e-4, rtol=1e-4)
    calls = max(len(x.schedule.calls) for x in cuts.cache.entries() if x.schedule)
    assert count("ExecuteCompiled") == 3 and count("BackendCompile") < calls / 2
    cuts.cache.clear()
    tower(LAZY, 48)
    assert count("DiskCacheHit") and not count("BackendCompile")


def test_state_and_gradients_follow_their_parameter_and_are_updated_in_place():
    torch_lazy.config.check = "first"
    (weight, bias), optimizer = tower(LAZY, 1, steps=5)
    for _ in range(2):
        (weight.sum() * bias.sum()).backward()
        optimizer.step()
        mark_step()
        optimizer.zero_grad(set_to_none=False)
    torch_lazy.config.check = "off"
    (weight.sum() * bias.sum()).backward()
    optimizer.step()
    mark_step()
    for each in (weight, weight.grad, optimizer.state[weight]["momentum_buffer"]):
        assert [*bytes_by_device([each]).values()] == [weight.nbytes // N] * N
    before = buffer_of(weight).data.data
    optimizer.step()
    mark_step()
    assert before.is_deleted()


def test_a_weight_that_is_cast_keeps_its_mark():
    torch_lazy.config.check = "first"
    layer = torch.nn.Linear(8, 8, bias=False).to(LAZY)
    mark_sharding(layer.weight, Mesh((N,), ("model",)), ("model", None))
    optimizer = torch.optim.AdamW(layer.bfloat16().parameters())
    for _ in range(3):
        layer(ramp(4, 8).bfloat16().to(LAZY)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        mark_step(wait=True)
    assert [*bytes_by_device([layer.weight]).values()] == [layer.weight.nbytes // N] * N


def test_a_model_that_is_made_on_the_device_is_never_whole_on_one(monkeypatch):
    backend, shares = torch_lazy.get_backend("xla"), []
    shard = backend.shard

    def noting(data, sharding):
        shares.append((result := shard(data, sharding)).addressable_data(0).size / result.size)
        return result

    monkeypatch.setattr(backend, "shard", noting)
    monkeypatch.setattr(backend, "upload", lambda *_: pytest.fail("it went to one device"))
    monkeypatch.setattr(
        type(backend), "upload_scalars", lambda _, x, t, d: torch.tensor(x, dtype=t).numpy()
    )
    use("xla", compile="blocking")
    mesh = Mesh((N,), ("all",))
    early = torch.nn.Linear(16, 8, bias=False, device=LAZY)
    mark_step()
    late = torch.randn(8, 16, device=LAZY) * 0.1
    for each in (early.weight, late):
        mark_sharding(each, mesh, (None, "all"))
    mark_step()
    assert shares == [1 / N] * 2 and max(bytes_by_device([late]).values()) == late.nbytes / N


def test_reads_saving_views_marking_again_and_ops_that_xla_lacks():
    def program(device):
        mesh = Mesh((2, N // 2), ("a", "b"))
        mark = mark_sharding if device == LAZY else lambda x, *_: x
        x = mark(ramp(8, 16).to(device), mesh, (("a", "b"), None))
        y = mark(ramp(16, 8).to(device, torch.bfloat16).t(), mesh, ("b", "a"))
        z = mark((x * 2)[:4], mesh, (None, "b"))
        first = z.max().item(), x[3, 5].item(), (x > 0).nonzero()
        mark(x, mesh, (None, "a"))[1].add_(y[2])
        torch.save([x, y], file := io.BytesIO())
        file.seek(0)
        return first, torch.load(file, map_location=CPU), torch.special.airy_ai(x) + y

    assert_matches_eager(program)


def test_a_late_error_leaves_the_weights_as_they_were_and_sharded():
    mesh = Mesh((N,), ("all",))
    table = mark_sharding(ramp(8, 4).to(LAZY).requires_grad_(), mesh, ("all", None))
    optimizer = torch.optim.SGD([table], lr=1.0)

    def step(index):
        loss = torch.nn.functional.embedding(torch.tensor([index]).to(LAZY), table).sum()
        (loss * loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    with pytest.raises(IndexError):
        step(8)
    assert_same(table, ramp(8, 4))
    step(1)
    assert max(bytes_by_device([table]).values()) == table.nbytes / N


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (("a",), "each of the tensor's 2 dimensions"),
        ("ab", "must be a tuple"),
        (("c", None), "'c' is not an axis"),
        ((0, None), "0 is not an axis"),
        (("a", ("b", "a")), "'a' is used twice"),
        ((None, "a"), "size 3, which 'a' cannot divide into 2"),
    ],
)
def test_a_wrong_spec_is_refused(spec, words):
    with pytest.raises(ValueError, match=words):
        mark_sharding(ramp(4, 3).to(LAZY), Mesh((2, 1), ("a", "b")), spec)


def test_a_wrong_mesh_tensor_or_backend_is_refused():
    for shape, names, words in [
        ((N, 2), "ab", "a name of its own"),
        ((N, 2), ("a", "a"), "a name of its own"),
        ((0,), "a", "positive"),
        ((N, 2), ("a", "b"), f"has {2 * N} devices, but XLA has {N}.*JAX_NUM_CPU_DEVICES"),
    ]:
        with pytest.raises(ValueError, match=words):
            Mesh(shape, names)
    mesh = Mesh((N,), ("a",))
    with pytest.raises(ValueError, match="only a lazy tensor"):
        mark_sharding(ramp(8), mesh, ("a",))
    x = mark_sharding(ramp(8).to(LAZY), mesh, ("a",))
    use("interpreter")
    with pytest.raises(RuntimeError, match="'interpreter' cannot shard"):
        mark_sharding(x, mesh, ("a",))
    assert_same(x + 1, ramp(8) + 1)
