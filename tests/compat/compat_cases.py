"""What scripts written for `torch._lazy` rely on. `test_compat.py` runs these."""

import io
import re
import threading

import pytest
import torch
import torch._lazy
from helpers import LAZY, assert_same, ramp
from torch import fx, nn
from torch._lazy import (
    add_step_closure,
    computation,
    config,
    debug,
    device_context,
    ir_cache,
    mark_step,
    metrics,
    ts_backend,
)
from torch._lazy.extract_compiled_graph import extract_compiled_graph

STOCK_BINDINGS = {
    (module, name): value
    for module in (torch._C._lazy, torch._C._lazy_ts_backend)
    for name, value in vars(module).items()
    if callable(value) and not name.startswith("__")
}

import torch_lazy.compat  # noqa: E402


@pytest.fixture(autouse=True)
def torchscript(fresh_device):
    ts_backend.init()
    yield
    config.set_force_fallback("")


def test_every_binding_is_ours():
    left = [key for key, stock in STOCK_BINDINGS.items() if getattr(*key) is stock]
    assert STOCK_BINDINGS
    assert left == []


def test_steps_and_counters():
    assert torch_lazy.config.backend == "torchscript"
    x = ramp(4).to(LAZY)
    square = x.view(2, 2)
    for _ in range(3):
        square.add_(1)
        mark_step()
    torch._C._lazy._mark_step("lazy:0", [], wait=True)
    torch._lazy.wait_device_ops(["lazy:0", "lazy"])
    assert_same(x, ramp(4) + 3)
    values = [
        metrics.counter_value(x)
        for x in ("lazy::add", "UncachedCompile", "CachedCompile", "MarkStep")
    ]
    assert values == [3, 1, 2, 4]
    assert "lazy::add" in metrics.counter_names()
    assert "Counter: MarkStep" in metrics.metrics_report()
    metrics.reset()
    assert metrics.counter_value("MarkStep") is None


def test_sync_to_cpu_and_save():
    x = ramp(3).to(LAZY) * 2
    torch._lazy.sync_multi([x, ramp(1)], [])
    assert (metrics.counter_value("ExecuteCompiled"), metrics.counter_value("MarkStep")) == (
        1,
        None,
    )
    moved = torch._lazy.to_cpu({"x": [x + 1]})
    assert moved["x"][0].is_cpu
    torch._lazy.save({"x": x}, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["x"], ramp(3) * 2)


def test_tensor_ids():
    x = ramp(4).to(LAZY)
    ids = [torch._lazy.get_tensor_id(each) for each in (x, x + 1, x[1:], x[:3])]
    x.add_(1)
    mark_step()
    assert len(set(ids)) == 4
    assert torch._lazy.get_tensor_id(x) == ids[0]


def test_a_dead_tensors_id_is_not_reused():
    x, ids = ramp(4).to(LAZY), set()
    for _ in range(3):
        ids.add(torch._lazy.get_tensor_id(x + 1))
        mark_step()
    assert len(ids) == 3


def test_closures_share_one_queue_with_the_cores():
    seen, done = [], threading.Event()
    add_step_closure(seen.append, args=(1,))
    torch_lazy.add_step_closure(seen.append, (2,))
    add_step_closure(closure=done.set, run_async=True)
    mark_step()
    assert seen == [1, 2]
    assert done.wait(30)
    add_step_closure(seen.append, (3,))
    assert torch._lazy.run_step_closures() is device_context.get_device_context()
    assert (seen, device_context.get_device_context().device) == ([1, 2, 3], "CPU")


def test_dumps_show_only_what_the_tensors_need_and_cut_nothing():
    x = ramp(2, 2).to(LAZY)
    y, _other = (x @ x).tanh(), x.exp()
    text, backend = debug.dump_ir([y], "text"), debug.dump_ir([y], "backend")
    assert "aten.mm.default" in text
    assert "aten::tanh(" in backend
    assert "exp" not in text + backend
    dot = debug.render_ir_graph([y, x])
    assert dot.startswith("digraph G {")
    assert "n0 -> n1;" in dot
    assert metrics.counter_value("UncachedCompile") is None
    with pytest.raises(RuntimeError, match="not a lazy tensor"):
        debug.dump_ir([ramp(1)], "text")
    mark_step()
    assert "aten::exp(" in torch._C._lazy_ts_backend._get_latest_computation_graph()


def test_quotes_in_a_dot_label_stay_text():
    from torch_lazy.graph.dot import digraph

    assert r'label="a\"]; evil \\"];' in digraph(['a"]; evil \\'], [])


def test_a_forced_fallback_can_be_switched_on_and_off():
    x = ramp(3).to(LAZY)
    for forced, fallbacks in (("", None), ("aten::sub", 2), ("", 2)):
        config.set_force_fallback(forced)
        assert config.get_force_fallback() == forced
        assert_same([x - 1, x.clone().sub_(1)], [ramp(3) - 1] * 2)
        counts = [metrics.counter_value(name) or 0 for name in ("aten::sub", "aten::sub_")]
        assert (sum(counts) or None) == fallbacks


def test_the_ir_cache_is_the_record_cache(tmp_path):
    config.set_reuse_ir(True)
    x = ramp(5).to(LAZY)
    x.erf().cpu()
    ir_cache.dump(str(tmp_path / "cache.dot"))
    assert re.search(
        r"aten.erf.default.*\n.*\(float32\[5\]\) -> float32\[5\]",
        (tmp_path / "cache.dot").read_text(),
    )
    ir_cache.reset()
    ir_cache.dump(str(tmp_path / "cache.dot"))
    assert "erf" not in (tmp_path / "cache.dot").read_text()
    x.erf().cpu()
    assert metrics.counter_value("CachedCompile") == 1


def test_a_cached_graph_runs_on_other_inputs():
    def record(a, b, scale):
        a, b = a.to(LAZY), b.to(LAZY)
        return a, [((a - b) * scale).t()]

    a, outputs = record(ramp(2, 3), ramp(3), 2.0)
    ids, values = computation.get_tensors_ts_device_data_node(outputs)
    key = computation.get_graph_hash(outputs)
    torch._lazy.sync_multi(outputs, [])
    assert ids[0] == torch._lazy.get_tensor_id(a)
    assert_same(values, [ramp(2, 3), ramp(3), 1, 2.0])
    result = computation.run_cached_graph(key, [torch.ones(2, 3), *values[1:3], 5.0])
    assert_same(result, [((1 - ramp(3)) * 5).expand(2, 3).t()])

    assert computation.get_graph_hash(record(torch.ones(2, 3), ramp(3), 7.0)[1]) == key
    assert computation.get_graph_hash(record(ramp(4, 3), ramp(3), 2.0)[1]) != key
    with pytest.raises(RuntimeError, match=r"takes torch.float32\[2, 3\], but got"):
        computation.run_cached_graph(key, [ramp(9), *values[1:]])
    with pytest.raises(RuntimeError, match="no graph has this hash"):
        computation.run_cached_graph(b"?", values)


def twice_the_same(a, b):
    total = torch.addcmul(a, a, b, value=3)
    return total, b, total[0], total


def updates_its_input(a, b):
    return a.mul_(b) + 1


class WithWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, a, b):
        return self.layer(a) + torch.ones(b.size(1)) + b.to(torch.device("cpu"))


@pytest.mark.parametrize("function", [twice_the_same, updates_its_input, WithWeights()])
def test_an_extracted_graph_matches_the_module(function):
    module = fx.symbolic_trace(function)
    extracted = extract_compiled_graph(module, [ramp(2, 3), ramp(2, 3)])
    metrics.reset()
    for _ in range(3):
        ours = [torch.randn(2, 3), torch.randn(3, 2).t()]
        theirs = [each.clone() for each in ours]
        expected = module(*theirs)
        assert_same(extracted(*ours), list(expected) if isinstance(expected, tuple) else [expected])
        assert_same(ours, theirs)
    assert (metrics.counter_value("BackendCompile"), metrics.counter_value("ExecuteCompiled")) == (
        1,
        3,
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: a - 1, "fallback.*aten::sub"),
        (lambda a: a.nonzero(), "fallback.*aten::nonzero"),
        (lambda a: a * a.sum().item(), "fallback.*aten::_local_scalar_dense"),
        (lambda a: a + torch.rand_like(a), "random numbers"),
    ],
)
def test_extraction_refuses_what_it_would_get_wrong(function, message):
    config.set_force_fallback("aten::sub")
    with pytest.raises(RuntimeError, match=message):
        extract_compiled_graph(fx.symbolic_trace(function), [ramp(3)])


def test_each_cut_is_saved_with_its_stack(tmp_path, monkeypatch):
    monkeypatch.setenv("LTC_SAVE_TENSORS_FILE", str(tmp_path / "graphs.txt"))
    for form in ("text", "backend"):
        monkeypatch.setenv("LTC_SAVE_TENSORS_FMT", form)
        _kept = ramp(2).to(LAZY).sin()
        mark_step()
    stack = (
        r"Python Stacktrace:.*mark_step \(\S*/_lazy/__init__.py:\d+\)\s*"
        r"test_each_cut\w* \(\S*compat_cases.py:\d+\)"
    )
    saved = (tmp_path / "graphs.txt").read_text()
    assert re.search(rf"{stack}.*aten.sin.default.*{stack}.*aten::sin\(", saved, re.DOTALL)


def test_private_generators_decide_the_draws():
    def draw():
        return torch.tensor(1.0).uniform_(generator=torch.Generator().manual_seed(9))

    with torch.device("lazy"):
        drawn = draw()
    assert drawn.device.type == "lazy"
    assert_same(drawn, draw())
