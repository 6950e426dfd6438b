"""Weights that are prepared once, and again after every kind of write."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import CPU, LAZY, assert_matches_eager, assert_same, ramp, use

import torch_lazy
from torch_lazy.backends.inductor.kernels.library import suits_processor
from torch_lazy.backends.inductor.passes import prepack
from torch_lazy.memory import weight_cache

SHAPE = (64, 16, 1, 2)
"""It fills oneDNN's blocks, so it packs without padding."""


@pytest.fixture(autouse=True)
def small_weights_count(monkeypatch):
    monkeypatch.setattr(prepack, "MIN_ELEMENTS", 1)
    monkeypatch.setattr(weight_cache, "RUNS_AFTER_A_WRITE", 2)
    weight_cache.forget_all()
    use("inductor")


library = torch.library.Library("weights_test", "DEF")
library.define("negate(Tensor(a!) x) -> ()")


@torch.library.impl(library, "negate", "CPU")
def negate(x):
    x.neg_()


def convolved(weight):
    return F.conv2d(ramp(1, 16, 2, 2).div(16).to(weight.device), weight).cpu()


def interpreted(weight):
    use("interpreter")
    weight.mul_(2)
    torch_lazy.mark_step()
    use("inductor")


def compiled(weight):
    weight.mul_(2)
    torch_lazy.mark_step()


def other(weight):
    return ramp(*weight.shape).cos().to(weight.device)


WRITES = {
    "interpreted": interpreted,
    "compiled": compiled,
    "in the same graph": lambda w: w[1].zero_(),
    "by an op that is not recorded": torch.ops.weights_test.negate,
    "by a draw": torch.Tensor.normal_,
    "to its data": lambda w: setattr(w, "data", other(w)),
    "to its storage": lambda w: w.untyped_storage().copy_(other(w).untyped_storage()),
    "by a swap": lambda w: torch.utils.swap_tensors(w, other(w)),
}


def multiplied(weight):
    return F.linear(ramp(5, 32).div(16).to(weight.device), weight).cpu()


@pytest.mark.parametrize(("shape", "run"), [(SHAPE, convolved), ((64, 32), multiplied)])
def test_every_kind_of_write_is_seen(shape, run):
    if run is multiplied and not suits_processor(1):
        pytest.skip("our kernels are for AVX2 and AVX-512")

    def program(device):
        weight, results = ramp(*shape).to(device), {}
        for name, write in WRITES.items():
            results[name] = [run(weight) for _ in range(4)]
            assert device is CPU or weight_cache.bytes_kept() // weight.nbytes == 1, name
            write(weight)
        return results, run(weight)

    assert_matches_eager(program)


def test_a_weight_that_is_trained_is_not_kept_twice_for_a_few_runs(monkeypatch):
    monkeypatch.setattr(weight_cache, "RUNS_AFTER_A_WRITE", 8)
    weight, kept = ramp(*SHAPE).to(LAZY), []
    convolved(weight)
    for runs in (4, 4, 10):
        compiled(weight)
        for _ in range(runs):
            convolved(weight)
        kept.append(weight_cache.bytes_kept())
    assert kept == [0, 0, weight.nbytes]


def test_a_weight_that_dies_gives_its_memory_to_a_result_without_its_forms():
    def program(device):
        weight, results = ramp(*SHAPE).to(device), []
        for _ in range(3):
            results += [convolved(weight) for _ in range(2)]
            weight = weight.sin()
            torch_lazy.mark_step()
        return results

    assert_matches_eager(program)


def broadcast_over_a_weight(device):
    """A filter that large is prepared at the usual threshold."""
    weight = ramp(64, 64, 3, 3).div(64 + 64 * dist.get_rank()).to(device)
    results = []
    for part in (weight[:7], weight, None):
        results += [F.conv2d(ramp(1, 64, 3, 3).to(device), weight).cpu() for _ in range(3)]
        assert device is CPU or weight_cache.bytes_kept()
        if part is not None:
            dist.broadcast(part, 1)
    return results


def broadcasts_match_eager(rank):
    with mock.patch.object(weight_cache, "RUNS_AFTER_A_WRITE", 1):
        assert_matches_eager(broadcast_over_a_weight, atol=1e-4, rtol=1e-4)


def test_a_write_by_a_collective_is_seen(ranks):
    ranks.run(broadcasts_match_eager, backend="inductor")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_form_gives_eagers_results(dtype, monkeypatch):
    monkeypatch.setattr(weight_cache, "MAX_GROWTH", 1000)

    def program(device):
        shapes = (8, 2, 3, 2), (8, 4, 1, 1), (8,), (6, 5), (5, 7)
        grouped, pointwise, bias, wide, tall = (ramp(*each).to(device) for each in shapes)
        results = []
        for i in range(3):
            image, x = (ramp(*shape).add(i).to(device) for shape in [(1, 4, 3, 4), (2, 3, 5)])
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype is torch.bfloat16):
                results += [
                    F.conv2d(image, grouped, bias, (2, 1), (1, 0), (1, 2), 2),
                    F.conv2d(image, pointwise, stride=2),
                    F.linear(x, wide, bias[:6]),
                    x @ tall,
                ]
            torch_lazy.mark_step()
        if device is LAZY:
            kept = sum(bool(each.nbytes) for each in weight_cache._known.values())
            assert kept == (4 if dtype is torch.bfloat16 or suits_processor(1) else 2)
        return results

    assert_matches_eager(program)


def test_nothing_is_kept_for_weights_in_training():
    weight = ramp(*SHAPE).to(LAZY).requires_grad_()
    for _ in range(4):
        F.conv2d(ramp(1, 16, 4, 4).to(LAZY), weight).square().sum().backward()
        torch_lazy.mark_step()
    assert not weight_cache._known


def test_forms_are_bounded_and_go_with_their_weight_or_with_the_cache(monkeypatch):
    first, second = ramp(*SHAPE).to(LAZY), ramp(*SHAPE).sin().to(LAZY)
    monkeypatch.setattr(weight_cache, "MAX_BYTES", first.nbytes)
    for weight in (first, second) * 3:
        assert_same(convolved(weight), convolved(weight.cpu()))
    assert weight_cache.bytes_kept() == first.nbytes
    del first
    torch_lazy.mark_step()
    gc.collect()
    assert not weight_cache.bytes_kept()
    convolved(second)
    assert weight_cache.bytes_kept() == second.nbytes
    torch.lazy.empty_cache()
    assert not weight_cache.bytes_kept()


def test_a_form_that_is_mostly_padding_is_not_kept():
    weight = ramp(1, 16, 1, 2).to(LAZY)
    for _ in range(3):
        assert_same(convolved(weight), convolved(weight.cpu()))
    (forms,) = weight_cache._known.values()
    assert forms.by_key and not weight_cache.bytes_kept()


def test_only_a_buffers_data_is_packed_and_that_does_not_keep_it_alive():
    ours, theirs = [ramp(3)], ramp(3)
    for _ in range(2):
        weight_cache.count_run()
        form = weight_cache.run_on(ours, weight_cache.packed, ours[0], "same", lambda: ours[0])
        assert weight_cache.run_on(ours, weight_cache.packed, theirs, "copy", theirs.clone) is None
    assert form is ours[0]
    watch = weakref.ref(ours.pop())
    del form
    assert watch() is None
