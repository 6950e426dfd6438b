"""A backend that has exactly Core ATen, and the mistakes that a backend's author is told of."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import LAZY, ROOT, assert_matches_eager, count, fallbacks, ramp, use
from models import MODELS, training_losses

import torch_lazy
from torch_lazy._torch.dispatch import aten, overloads_of
from torch_lazy.config import PACKAGE_DIR


class CoreAten(torch_lazy.Backend):
    def supports(self, node):
        return torch.Tag.core in node.op.tags

    decompositions = staticmethod(functools.cache(torch.export.default_decompositions))

    def compile(self, graph):
        assert all(map(self.supports, graph.nodes))
        return graph.to_fx()


torch_lazy.register_backend("core", CoreAten)


@pytest.mark.parametrize(
    "name", ["llama", "conv_net", pytest.param("bert", marks=pytest.mark.slow)]
)
def test_a_training_step_is_one_graph_without_fallbacks(name):
    use("core")
    build = MODELS[name] if name == "conv_net" else functools.partial(MODELS[name], layers=1)
    assert_matches_eager(lambda device: [*training_losses(build, device, 2)], atol=1e-4, rtol=1e-4)
    assert count("BackendCompile") == count("UncachedCompile") <= 3 and not fallbacks()


def test_our_decompositions_match_eager():
    def program(device):
        q, k = (ramp(2, heads, 3, 4).to(device).requires_grad_() for heads in (4, 2))
        mask = (ramp(3, 3) > 0).index_fill(0, torch.tensor(1), False).to(device)
        y = F.scaled_dot_product_attention(q, k, k, mask, scale=0.3, enable_gqa=True)
        statistics = ramp(4).to(device), ramp(4).abs().to(device)
        z = F.batch_norm(y, *statistics, training=True, momentum=0.3)
        norms = [q.norm(x, -1, keepdim=True) for x in (1, 3, torch.inf)], q.bfloat16().norm()
        return y, z, statistics, norms, torch.autograd.grad(y.sin().sum(), (q, k))

    use("core")
    assert_matches_eager(program)
    assert not fallbacks()


def test_the_docs_list_the_ops_that_lowering_adds():
    files = [*PACKAGE_DIR.glob("lowering/*.py"), PACKAGE_DIR / "graph/builder.py"]
    emitted = {x for file in files for x in re.findall(r"aten\.(\w+)\.\w+", file.read_text())}
    section = (ROOT / "docs/backends.md").read_text().partition("## Which ops")[2]
    listed = set(re.findall(r"`(\w+)[.`]", section.partition("\n## ")[0]))
    assert emitted - listed == set()


@pytest.mark.parametrize("wrong", [aten.add, "aten::add"])
@pytest.mark.parametrize("method", ["supported_ops", "decompositions"])
def test_packets_and_strings_are_named_as_mistakes(method, wrong):
    kind = type("Mistaken", (CoreAten,), {method: lambda _: {overloads_of("mul")[0]: 0, wrong: 0}})
    torch_lazy.register_backend("mistaken", kind)
    with pytest.warns(UserWarning, match=rf"{method}\(\) has .*add.*name overloads"):
        use("mistaken")


def test_a_decomposition_that_raises_is_named_and_its_op_still_runs():
    class Mistaken(CoreAten):
        def decompositions(self):
            return {aten.silu.default: lambda x: x * x.sigmod()}

    torch_lazy.register_backend("mistaken", Mistaken)
    use("mistaken")
    with pytest.warns(UserWarning, match="of aten.silu.default raised AttributeError.*sigmod"):
        result = F.silu(ramp(3).to(LAZY)).cpu()
    assert torch.equal(result, F.silu(ramp(3))) and fallbacks() == ["aten::silu"]
