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
    torch.testing.assert_close(results[name], PROGRAMS[name]("cpu"))


def test_a_large_call_that_only_the_meta_kernel_refuses_is_recorded():
    tokens, weights = data("lazy", 2048, 128), data("lazy", 2, 128, 4)
    ends = torch.tensor([1000, 2048], dtype=torch.int32)
    metrics.reset()
    product = F.grouped_mm(tokens, weights, offs=ends.to("lazy"))
    assert "aten::_grouped_mm" not in metrics.counter_names()
    torch.testing.assert_close(product.cpu(), F.grouped_mm(tokens.cpu(), weights.cpu(), offs=ends))
