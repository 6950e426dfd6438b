"""What libraries ask of any device that is not the CPU."""

import pytest
import torch
from helpers import (
    INDUCTOR,
    LAZY,
    assert_matches_eager,
    assert_same,
    count,
    fallbacks,
    ramp,
    run_script,
)
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def test_a_generator_for_the_device_draws_the_cpus_numbers():
    def program(device):
        first, second = torch.Generator(device), torch.Generator(device=device.type)
        assert type(first) is torch.Generator
        pair = first.manual_seed(1), second.manual_seed(2)
        return [torch.randn(3, device=device, generator=each) for each in pair]

    assert_matches_eager(program)
    with pytest.raises(RuntimeError, match="no device lazy:7"):
        torch.Generator("lazy:7")


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam, torch.optim.RMSprop])
def test_a_capturable_optimizer_keeps_its_step_count_on_the_device(backend, kind):
    def program(device):
        weight = ramp(3).to(device).requires_grad_()
        optimizer = kind([weight], capturable=device == LAZY)
        for _ in range(3):
            weight.sin().sum().backward()
            optimizer.step()
        assert optimizer.state[weight]["step"].device.type == device.type
        return weight

    assert_matches_eager(program)
    assert not fallbacks()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_matches_plain_attention_both_ways():
    x, bias = ramp(1, 2, 16, 8).requires_grad_(), ramp(16, 16)
    causal = bias.masked_fill(torch.ones(16, 16).triu(1) > 0, -torch.inf)
    wanted = torch.nn.functional.scaled_dot_product_attention(x, x, x, causal)
    y, bias = x.to(LAZY), bias.to(LAZY)
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 16, 16, device=LAZY)
    got = flex_attention(y, y, y, lambda score, b, h, q, k: score + bias[q, k], mask)
    results = ((each, torch.autograd.grad(each.sin().sum(), x)) for each in (got, wanted))
    assert_same(*results, atol=1e-4, rtol=1e-4)


def test_only_a_timed_event_runs_what_is_pending():
    start, end, plain = (torch.lazy.Event(enable_timing=x) for x in (True, True, False))
    start.record()
    _pending = ramp(3).to(LAZY).exp()
    plain.record()
    plain.synchronize()
    assert count("ExecuteInterpreted") == 0
    end.record()
    assert count("ExecuteInterpreted") == 1 and start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing=True"):
        start.elapsed_time(plain)


def test_the_peak_counts_results_that_die_within_a_graph():
    x = ramp(1000).to(LAZY)
    torch.lazy.reset_peak_memory_stats()
    before = torch.lazy.memory_allocated()
    assert torch.lazy.max_memory_allocated() == before
    x.exp().sin().cos().sum().item()
    assert torch.lazy.max_memory_allocated() == before + 2 * x.nbytes
    torch.lazy.reset_peak_memory_stats("lazy")
    assert torch.lazy.max_memory_allocated(0) == before
    assert torch.lazy.get_device_name() == torch.cpu.get_capabilities()["cpu_name"]


def test_the_first_question_about_peak_memory_covers_earlier_graphs():
    run_script(
        """
        import torch, torch_lazy

        torch.ones(1000).to("lazy").exp().sin().sum().item()
        assert torch.lazy.max_memory_allocated() == 2 * 4000
        """
    )


def test_scripted_optimizers_and_traced_generators_are_unchanged():
    run_script(
        """
        import torch, torch_lazy
        from torch.distributed.optim import _FunctionalAdam

        _FunctionalAdam([weight := torch.ones(2)], lr=1.0).step([torch.ones(2)])
        assert weight.abs().max() < 1e-4
        def draw(x):
            return x + torch.randn(2, generator=torch.Generator().manual_seed(1))
        assert torch.equal(torch.compile(draw, backend="eager")(weight), draw(weight))
        """,
        preloaded=INDUCTOR,
    )
