"""Single ops that a compiler, a meta kernel or the recorder once got wrong, on every backend."""

import functools
import importlib.util

import pytest
import torch
import torch.nn.functional as F

import torch_lazy
from torch_lazy import metrics
from torch_lazy.testing.case import fixed_like, gradients, map_leaves

PROGRAMS = {}
BACKENDS = ["interpreter", "torchscript", "inductor"]
BACKENDS += ["xla"] if importlib.util.find_spec("jax") else []


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def data(device, *shape, dtype=torch.float32, seed=0):
    return fixed_like(torch.empty(shape, dtype=dtype), seed + 1).to(device)


def with_gradients(function, *inputs):
    inputs = [each.requires_grad_() for each in inputs]
    output = function(*inputs)
    return [output.detach(), *gradients(output, inputs)]


@program
def averages_that_overhang(device):
    image, volume = data(device, 1, 1, 6, 5), data(device, 1, 1, 4, 2, 3)
    return [
        with_gradients(lambda x: F.avg_pool2d(x, [3], [2], [1], ceil_mode=True), image),
        with_gradients(lambda x: F.avg_pool3d(x, (3, 1, 2), ceil_mode=True), volume),
    ]


@program
def a_part_of_a_stack_that_is_used_last(device):
    first, second = data(device, 2, 2), data(device, 2, 2, seed=1)

    def two_layers(x):
        weights, start = [first, second] * 2, x.new_zeros(2, 1, 2)
        return torch.rnn_tanh(x, start, weights, False, 2, 0.0, True, False, False)[0]

    return with_gradients(two_layers, data(device, 3, 1, 2))


@program
def margin_losses_of_one_sample(device):
    x, labels = data(device, 4), torch.tensor([1, 3, -1, 0]).to(device)
    return [
        F.multilabel_margin_loss(x, labels, reduction="none"),
        F.multi_margin_loss(x, labels[0], reduction="none"),
        F.multi_margin_loss(x, labels[:1], reduction="none"),
        F.multi_margin_loss(x[None], labels[0], reduction="none"),
    ]


@program
def scale_factors_that_eager_ignores(device):
    def resized(shape, factor, mode="nearest"):
        resize = functools.partial(F.interpolate, scale_factor=factor, mode=mode)
        return with_gradients(resize, data(device, *shape))

    wide = data(device, 1, 4, 3, 130).contiguous(memory_format=torch.channels_last)
    return [
        resized((1, 1, 3, 4), (1.3, 2.2)),
        resized((1, 1, 3, 130), (1.3, 1)),  # A large image's kernel heeds it, but not its gradient.
        F.interpolate(wide, scale_factor=(1.3, 1)),
        resized((1, 1, 4), 1.2, "linear"),
    ]


@program
def neighbours_that_rounding_decides(device):
    return with_gradients(lambda x: F.interpolate(x, (1, 82)), data(device, 1, 1, 1, 2))


@program
def labels_in_bytes(device):
    labels = torch.tensor([2, 255, 0], dtype=torch.uint8).to(device)
    loss = functools.partial(F.cross_entropy, target=labels, ignore_index=255)
    return with_gradients(loss, data(device, 3, 4))


@program
def observer_that_starts_empty(device):
    observer = torch.ao.quantization.default_fused_per_channel_wt_fake_quant().to(device)
    return [observer(data(device, 2, 5, seed=seed)) for seed in range(2)], observer.scale


@program
def group_norm_of_ambiguous_strides(device):
    tokens = data(device, 1, 6, 4).transpose(1, 2).reshape(1, 4, 2, 3)
    cropped = data(device, 2, 3, 3, 4).permute(0, 3, 1, 2)[..., :2]
    results = F.group_norm(tokens, 2), F.group_norm(cropped, 2)
    return results, [each.stride() for each in results]


@program
def histogram_of_integers(device):
    experts = torch.tensor([5, 0, 2, 2, 6, 5, 5], dtype=torch.int32)
    if device == "cpu":
        return experts.bincount()[:6].int()
    return experts.to(device).histc(6, 0, 5)


@program
def grouped_products(device):
    ends = torch.tensor([2, 2, 7], dtype=torch.int32).to(device)
    tokens, weights = data(device, 7, 8), data(device, 3, 4, 8)
    return with_gradients(lambda x, w: F.grouped_mm(x, w.mT, offs=ends), tokens, weights)


def with_holes(x):
    """On the host: a window of -inf in one corner, two NaNs side by side, and an infinity."""
    x[..., :3, :3], x[..., 4, 4:6], x[..., -1, 0] = -torch.inf, torch.nan, torch.inf
    return x


@program
def maxima_of_windows_that_are_not_finite(device):
    def pooled(pool, *window):
        x = with_holes(data("cpu", 1, 2, 8, 8)).to(device).requires_grad_()
        maxima, places = pool(x, *window, return_indices=True)
        return maxima.detach(), places, gradients(maxima, [x])

    return [
        pooled(F.max_pool2d, 3, 2, 1),
        pooled(F.max_pool2d, 6, 4, 3),
        pooled(F.max_pool2d, 3, 2, 1, 2),
        pooled(F.adaptive_max_pool2d, 1),
        pooled(F.adaptive_max_pool2d, 3),
    ]


@program
def resampling_beside_an_infinity(device):
    image = data("cpu", 1, 1, 3, 4)
    image[0, 0, 0, 0] = torch.inf
    image, outside = image.to(device), torch.full((1, 1, 2, 2), 3.0).to(device)
    return [
        F.interpolate(image, (5, 7), mode="bilinear"),
        F.grid_sample(image, outside, align_corners=False),
    ]


@program
def terms_that_eager_ignores(device):
    unset, matrix = torch.full((1, 3), torch.nan).to(device), data(device, 3, 3)
    scores = data(device, 2, 3, 2).requires_grad_()
    losses = F.nll_loss(scores, torch.tensor([[0, 2], [1, 1]]).to(device), reduction="none")
    slopes = torch.full((2, 2), torch.inf).to(device)
    return torch.addmm(unset, matrix[:1], matrix, beta=0), torch.autograd.grad(
        losses, scores, slopes
    )


@program
def scattered_sums_in_16_bits(device):
    ones = torch.ones(600, dtype=torch.bfloat16).to(device)
    return ones[:1].scatter_add(0, torch.zeros(600, dtype=torch.int64).to(device), ones)


@program
def shifts_of_booleans(device):
    flags = data(device, 5) > 0
    return flags << 3, torch.full((5,), 12, device=device) >> flags


@program
def loops_that_do_not_divide_evenly(device):
    scales = data(device, 5).repeat_interleave(16)[:70]
    return data(device, 3, 70) * scales, data(device, 19, 3, 21).permute(2, 1, 0).cumsum(1).sum(2)


@pytest.fixture(scope="module", params=BACKENDS)
def results(request, tmp_path_factory):
    """Every program's, from as few graphs as can be."""
    settings = {
        "backend": request.param,
        "compile": "blocking",
        "check": "off",
        "cache_dir": tmp_path_factory.mktemp("cache"),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setattr(torch_lazy.config, name, value)
        interpreted = metrics.counter_value("ExecuteInterpreted")
        found = {name: run("lazy") for name, run in PROGRAMS.items()}
        torch_lazy.mark_step(wait=True)
        was_interpreted = metrics.counter_value("ExecuteInterpreted") != interpreted
        assert was_interpreted == (request.param == "interpreter")
        return map_leaves(lambda x: x.cpu() if isinstance(x, torch.Tensor) else x, found)


@pytest.mark.parametrize("name", PROGRAMS)
def test_matches_eager(results, name):
    torch.testing.assert_close(results[name], PROGRAMS[name]("cpu"), equal_nan=True)


def test_a_large_call_that_only_the_meta_kernel_refuses_is_recorded():
    tokens, weights = data("lazy", 2048, 128), data("lazy", 2, 128, 4)
    ends = torch.tensor([1000, 2048], dtype=torch.int32)
    metrics.reset()
    product = F.grouped_mm(tokens, weights, offs=ends.to("lazy"))
    assert "aten::_grouped_mm" not in metrics.counter_names()
    torch.testing.assert_close(product.cpu(), F.grouped_mm(tokens.cpu(), weights.cpu(), offs=ends))
