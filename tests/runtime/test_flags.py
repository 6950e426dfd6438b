"""An op runs under the flags of its call, and is compiled for them."""

import contextlib
import pickle

import pytest
import torch
from helpers import CPU, LAZY, assert_matches_eager, assert_same, count, ramp, run_script, use

import torch_lazy
from torch_lazy import mark_step
from torch_lazy._torch import flags


@contextlib.contextmanager
def calling(setter, during, after):
    setter(during)
    try:
        yield
    finally:
        setter(after)


def assigning(owner, name, during):
    return calling(lambda value: setattr(owner, name, value), during, getattr(owner, name))


CHANGES = {
    "deterministic": lambda: calling(torch.use_deterministic_algorithms, True, False),
    "denormals": lambda: calling(torch.set_flush_denormal, True, False),
    "precision": lambda: calling(torch.set_float32_matmul_precision, "medium", "highest"),
    "precision of one op": lambda: assigning(torch.backends.mkldnn.conv, "fp32_precision", "bf16"),
    "attribute": lambda: assigning(torch.backends.mkldnn, "enabled", False),
    "context": lambda: torch.backends.nnpack.flags(enabled=False),
}

_seen = []


@torch.library.custom_op("flag_tests::witness", mutates_args=())
def witness(x: torch.Tensor) -> torch.Tensor:
    _seen.append(flags._read())
    return x.clone()


witness.register_fake(torch.empty_like)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_op_runs_under_the_flags_of_its_call(backend, change):
    def flags_seen(device):
        _seen.clear()
        x = witness(ramp(2).to(device))
        with change():
            x = witness(x)
        witness(x).cpu()
        return list(_seen)

    before, during, after = flags_seen(CPU)
    assert before is after is not during
    assert flags_seen(LAZY) == [before, during, after]


def test_denormals_and_determinism_follow_the_call(backend):
    def program(device):
        tiny = torch.full((4,), 1e-30).to(device)
        put = torch.zeros(3).to(device).put_(torch.tensor([1]).to(device), tiny[:1])
        kept = tiny * 1e-10
        with CHANGES["denormals"](), CHANGES["deterministic"]():
            flushed = tiny * 1e-10
            mark_step()
        return put, kept, flushed

    assert_matches_eager(program, rtol=0, atol=0)


def test_only_a_real_change_of_a_flag_that_counts_cuts():
    x = ramp(2).to(LAZY) * 2
    torch.use_deterministic_algorithms(False)
    torch.backends.mkldnn.enabled = True
    with assigning(torch.backends.cudnn, "enabled", False):
        assert count("ExecuteInterpreted") == 0
    with CHANGES["attribute"]():
        assert count("ExecuteInterpreted") == 1
    assert "a change of one of PyTorch's flags" in str(torch_lazy.explain())
    assert_same(x, ramp(2) * 2)


def test_a_step_that_changes_a_flag_is_compiled_once_for_each_part():
    use("checking")
    x = ramp(2).to(LAZY)
    for _ in range(3):
        x.mul_(2)
        with CHANGES["precision"]():
            x.mul_(2)
    assert (count("BackendCompile"), count("ExecuteCompiled")) == (2, 6)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_worker_can_take_on_any_flags(change):
    usual = flags.current
    with change():
        sent = pickle.dumps(flags.current)
    try:
        pickle.loads(sent).apply()
        assert flags.current is pickle.loads(sent) is not usual
    finally:
        usual.apply()
    assert flags.current is usual


def test_the_worker_compiles_under_the_graphs_flags():
    def program(device):
        layer = torch.nn.Conv3d(2, 4, 2).to(memory_format=torch.channels_last_3d).to(device)
        x = ramp(2, 2, 4, 4, 4).to(memory_format=torch.channels_last_3d).to(device)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for step in range(3):
            with CHANGES["attribute"]():
                layer(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            if step == 1:
                torch_lazy.wait_compiles()
        return list(layer.parameters())

    use("inductor", "background")
    assert_matches_eager(program)
    assert count("ExecuteCompiled") == 1


def test_inductors_config_and_compiler_are_in_the_disk_key():
    source = """
        import torch._inductor.config, torch_lazy
        backend = torch_lazy.get_backend("inductor")
        usual = backend.cache_key()
        with torch._inductor.config.patch({"cpp.enable_unsafe_math_opt_flag": True}):
            assert backend.cache_key() != usual
        torch._inductor.config.compile_threads = 3
        assert backend.cache_key() == usual
        print(usual)
    """
    assert "/sh" in run_script(source, CXX="sh").stdout
