"""`explain`, its page, `strict`, the checking mode, metrics, spans and logging."""

import html.parser
import io
import logging
import math
import re
import runpy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import LAZY, CheckingBackend, assert_same, ramp, run_python, use
from models import MODELS, training_losses
from planted_fault import CosineForSine

import torch_lazy
from torch_lazy import MismatchError, StrictError, config, explain, mark_step, metrics, strict
from torch_lazy.runtime.compile import queue
from torch_lazy.trace.device_state import states


def here(offset=0):
    return f"test_diagnostics.py:{sys._getframe(1).f_lineno + offset}"


def finding(report, pattern):
    (match,) = [part for part in str(report).split("\n\n")[1:] if re.search(pattern, part)]
    return match


LONG, SQUARE = torch.arange(2).to(LAZY), ramp(2, 2).to(LAZY)
CHANGES = {
    "dimension 1 was 3, is now 5": lambda x, new: x.exp() + ramp(2, 3 + 2 * new).to(LAZY).sum(),
    "dimension 0 was 2, is now 4": lambda x, new: x.exp() + torch.ones(2 + 2 * new, 1, device=LAZY),
    "was torch.float32, is now torch.int64": lambda x, new: x.exp() + (LONG if new else x),
    "strides were (2, 1), are now (1, 2)": lambda x, new: x.exp() + (SQUARE.t() if new else SQUARE),
    "was a Python int, is now a Python float": lambda x, new: x.exp() * (2.0 if new else 2),
    "'dim', the value was 0, is now -1": lambda x, new: x.exp().cumsum(-1 if new else 0),
    "'size', the value was 1, is now 2": lambda x, new: torch.unfold_copy(x, 0, 1 + new, 1),
    "op was aten::sin, is now aten::cos": lambda x, new: x.exp().cos() if new else x.exp().sin(),
    "number of tensors was 1, is now 2": lambda x, new: torch.cat([x.exp()] * (1 + new)),
    "aten::sub reads other tensors": lambda x, new: x.exp() - x if new else x - x.exp(),
    "goes on with aten::neg": lambda x, new: x.exp().neg() if new else x.exp(),
}  # fmt: skip


@pytest.mark.parametrize("words", CHANGES)
def test_a_new_graph_is_explained_by_its_first_difference_and_line(words):
    step, x = CHANGES[words], ramp(2).to(LAZY)
    for new in (False, False, True):
        step(x, new)
        mark_step()
    text = finding(explain(), re.escape(words))
    assert f"test_diagnostics.py:{step.__code__.co_firstlineno}\n" in text
    assert "Fix: " in text


def test_the_nearest_graph_is_chosen_and_the_differing_line_named():
    def step(length):
        y = ramp(4).to(LAZY).exp()
        y.sum() * ramp(length).to(LAZY)
        mark_step()

    step(3)
    ramp(4).to(LAZY).exp().tan().cpu()
    step(6)
    assert here(-6) in finding(explain(), "dimension 0 was 3, is now 6")


def test_cuts_fallbacks_and_recompiles_are_explained_worst_first():
    use("checking")
    x = ramp(6).to(LAZY)
    for i in range(3):
        if (x + 1).sum() > 0:
            (x * 2).nonzero()
        x[i].add_(1)
        mark_step()
    report = explain()
    assert here(-5) in finding(report, "3 cuts by a read")
    assert here(-5) in finding(report, "3 fallbacks of aten::nonzero, with 3 cuts")
    assert here(-5) in finding(report, "1 recompile .* offset of an operand of aten::add_ changed")
    assert "\n3 steps, 9 cuts, 4 compiles, 3 fallbacks" in str(report)
    assert "running compiled, but in pieces" in report.verdict and "mark_step" not in str(report)
    assert re.search(r"Time: recording .*, compiling .*, running .*, waiting ", str(report))
    seconds = [x.seconds for x in report.findings]
    assert seconds == sorted(seconds, reverse=True)
    metrics.reset()
    assert explain().findings == []


def test_a_healthy_loop_is_said_to_be_so_and_gets_no_advice():
    class AnySize(CheckingBackend):
        accepts_sizes = True

        def compile(self, graph):
            return graph.to_fx()

    assert explain().verdict == "torch_lazy: nothing has run yet."
    torch_lazy.register_backend("any size", AnySize)
    use("any size", compile="background")
    ramp(2).to(LAZY).cos().tolist()
    for length in range(2, 30):
        ramp(length).to(LAZY).exp().sum().item()
        assert ("mostly interpreting" in explain().verdict) is (length < 8)
        torch_lazy.wait_compiles()
    assert str(explain()).startswith("torch_lazy is running well: the last 20 cuts ran compiled.")
    assert explain().findings == []
    use("interpreter")
    ramp(2).to(LAZY).sin().tolist()
    assert "as config.backend asks" in explain().verdict


def test_advice_for_a_distribution_and_for_a_backward_pass_can_be_followed():
    weight = ramp(4).to(LAZY).requires_grad_()
    weight.register_hook(lambda grad: grad * grad.sum().item())
    for _ in range(3):
        normal = torch.distributions.Normal(weight.sin(), 1.0, validate_args=True)
        normal.mean[weight > 0].sum().backward()
        mark_step()
    report = explain()
    assert "validate_args=False" in finding(report, "cuts by a distribution's check")
    assert "backward pass" in finding(report, "3 cuts by a read")
    assert "torch.where" in finding(report, "3 fallbacks")


def test_a_backends_fallbacks_and_failures_are_explained():
    class Partial(torch_lazy.Backend):
        def supports(self, node):
            return node.op is not torch.ops.aten.erf.default

        def compile(self, graph):
            if any(node.op is torch.ops.aten.tan.default for node in graph.nodes):
                raise NotImplementedError("no tangent")
            return graph.to_fx()

    torch_lazy.register_backend("partial", Partial)
    use("partial", compile="background")
    weight = ramp(2).to(LAZY).requires_grad_()
    optimizer = torch.optim.SGD([weight])
    for _ in range(6):
        torch_lazy.wait_compiles()
        loss = weight.erf().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert "optimizer" not in str(explain())
    assert here(-5) in finding(explain(), "3 fallbacks of aten::erf, out of the backend")
    mark_step()
    weight.tan().cpu()
    weight.tan().cpu()
    with pytest.warns(UserWarning, match="no tangent"):
        torch_lazy.wait_compiles()
    assert "NotImplementedError: no tangent" in finding(explain(), "missed compile")


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_folds_by_line_and_keeps_text_as_text(tmp_path):
    script = tmp_path / "<img src=x>.py"
    script.write_text("for _ in range(1000):\n    x = x.sin()  # <script>\n    x = x + 1\n")
    exec(compile(script.read_text(), str(script), "exec"), {"x": ramp(2).to(LAZY)})
    mark_step()
    report = explain()
    page = Tags(report.html())
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert not any("src" in attrs or "href" in attrs for _, attrs in page.tags)
    assert sum(attrs.get("class") == "line" for _, attrs in page.tags) == 2
    assert "<img src=x>.py:2  x = x.sin()  # <script>" in page.text
    assert "2,000 ops on 2 lines" in page.text
    assert report._repr_html_() in report.html()


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(7)", 7), ("raise KeyError('boom')", 1)])
def test_the_run_command_keeps_the_exit_status_and_reports(tmp_path, ending, status):
    (tmp_path / "neighbour.py").write_text("SIZES = (3, 5)\n")
    (tmp_path / "train.py").write_text(
        "import sys, torch, torch._lazy.ts_backend, neighbour\n"
        "torch._lazy.ts_backend.init()\n"
        "for size in neighbour.SIZES:\n"
        "    torch.zeros(2, size).to('lazy').exp()\n"
        "    torch._lazy.mark_step()\n"
        f"print(__name__, sys.argv[1:])\n{ending}\n"
    )
    page = tmp_path / "report.html"
    arguments = "run", "--html", page, tmp_path / "train.py", "--html", "x"
    done = run_python("-m", "torch_lazy", *arguments, check=False)
    assert done.returncode == status
    assert done.stdout.startswith("__main__ ['--html', 'x']\n")
    for text in (done.stdout, page.read_text()):
        assert "train.py:4" in text
        assert "dimension 1 was 3, is now 5" in text
    assert ("KeyError: 'boom'" in done.stderr) == (status == 1)


def test_the_run_command_writes_its_page_though_the_pipe_has_closed(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nsys.stdin.read()\n")
    command = [sys.executable, "-m", "torch_lazy", "run", "--html", "report.html", "train.py"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=tmp_path, stdin=pipe, stdout=pipe) as process:
        process.stdout.close()
        process.stdin.close()
    assert "0 steps" in (tmp_path / "report.html").read_text()


def test_strict_passes_steady_steps():
    losses = training_losses(MODELS["conv_net"], LAZY, 6)
    next(losses), next(losses)
    with strict():
        assert len(list(losses)) == 4


@pytest.mark.parametrize(
    ("kind", "fault", "message"),
    [
        (
            "new graph",
            lambda x: (x[:2].neg_(), mark_step()),
            "new graph at .*dimension 0 was 3, is now 2",
        ),
        ("cut", lambda x: x.neg_().tolist(), "unplanned cut by a read"),
        ("fallback", lambda x: x.nonzero(), "fallback of aten::nonzero"),
        ("fallback", lambda x: x.neg_().nonzero(), "unplanned cut .*aten::nonzero"),
    ],
)
def test_strict_raises_unless_allowed_and_loses_nothing(kind, fault, message):
    x, expected = ramp(3).to(LAZY).neg_(), -ramp(3)
    mark_step()
    with pytest.raises(StrictError, match=message) as caught, strict():
        fault(x)
    assert f"test_diagnostics.py:{fault.__code__.co_firstlineno}" in str(caught.value)
    with strict(allow=[kind]):
        fault(x)
    assert_same(x, expected)


def test_strict_sees_a_step_without_mark_step_and_a_recompile():
    use("checking")
    weight = ramp(4).to(LAZY).requires_grad_()
    optimizer = torch.optim.SGD([weight])

    def step(size, slope=0.1):
        F.leaky_relu(weight[:size], slope).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(2)
    with strict():
        step(2)
    with pytest.raises(StrictError, match="was 2, is now 3"), strict():
        step(3)
    with pytest.raises(StrictError, match="a scalar of aten::leaky_relu changed"), strict():
        step(2, slope=0.2)


def test_strict_refuses_an_unknown_kind():
    with pytest.raises(ValueError, match="choose from 'new graph'"), strict(["graphs"]):
        pass


@pytest.fixture
def checking(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    config.check = "on"
    yield
    config.check = "off"


def test_checking_finds_a_planted_fault_and_writes_a_script(checking):
    torch_lazy.register_backend("planted", CosineForSine)
    use("planted")

    def step(x):
        y = F.layer_norm(x @ x.t(), (3,)).add_(1)
        y = y.t()[1:].sin()
        return x.mul_(2), (y * 3).sum(0).exp()

    results = step(ramp(3, 4).to(LAZY))
    with pytest.raises(
        MismatchError, match=r"'planted'.*first op that differs is aten::sin"
    ) as caught:
        mark_step()
    assert f"test_diagnostics.py:{step.__code__.co_firstlineno + 2}:" in str(caught.value)
    assert_same(results, step(ramp(3, 4)))

    script = str(caught.value).rpartition("python ")[2]
    done = run_python(script, check=False)
    assert "Tensor-likes are not close" in done.stderr
    with open(script) as file:
        assert re.findall(r"= torch.ops.aten.(\w+)\.", file.read()) == ["sin"]


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to(torch.float8_e5m2),
        lambda x: torch.full_like(x, complex(math.nan, math.inf), dtype=torch.complex64),
    ],
)
def test_checking_and_its_script_take_8_bit_floats_and_complex_infinities(checking, program):
    class Zeroing(torch_lazy.Backend):
        def compile(self, graph):
            return lambda *inputs: [*map(torch.zeros_like, graph.to_fx()(*inputs))]

    torch_lazy.register_backend("suspect", Zeroing)
    use("suspect")
    with pytest.raises(MismatchError, match="4 of 4 elements differ") as caught:
        program(ramp(4).to(LAZY)).cpu()
    script = str(caught.value).rpartition("python ")[2]
    with pytest.raises(AssertionError, match="Tensor-likes are not close"):
        runpy.run_path(script)

    torch_lazy.register_backend("suspect", CheckingBackend)
    runpy.run_path(script)
    config.check = "on"
    assert_same(program(ramp(4).to(LAZY)), program(ramp(4)))


def test_checking_notices_a_small_update_that_was_skipped(checking):
    class Idle(torch_lazy.Backend):
        def compile(self, graph):
            return lambda x, *scalars: [x.clone()]

    torch_lazy.register_backend("idle", Idle)
    use("idle")
    _weight = (ramp(4) * 5).to(LAZY).sub_(1e-3)
    with pytest.raises(MismatchError, match="aten::sub_"):
        mark_step()


@pytest.mark.parametrize("name", ["checking", pytest.param("xla", marks=pytest.mark.slow)])
def test_checking_passes_a_sound_backend_and_ignores_garbage(checking, name):
    use(name)
    _half_filled = torch.empty(4, device=LAZY)[:2].fill_(1)
    assert len(list(training_losses(MODELS["conv_net"], LAZY, 2))) == 2
    assert metrics.counter_value("ExecuteCompiled") == 2


def test_metrics_have_percentiles_and_the_bytes_held():
    use("checking")
    before = torch.lazy.memory_allocated()
    x = ramp(100).to(LAZY)
    y = x.double()
    assert torch.lazy.memory_allocated("lazy") == before + 400
    y.cpu()
    assert torch.lazy.memory_allocated() == before + 1200
    report = metrics.metrics_report()
    for name in (
        "GraphSize",
        "CompileTime",
        "ExecuteTime",
        "TransferToDeviceTime",
        "TransferFromDeviceTime",
    ):
        assert re.search(
            rf"Metric: {name}\n  TotalSamples: 1\n.*\n  Percentiles: 10%=.*99%=", report
        )
    assert f"Gauge: DeviceBytes\n  Value: {before + 1200}\n" in report
    del x, y
    assert torch.lazy.memory_allocated() == before


def test_spans_appear_in_the_profiler_and_messages_in_the_log(monkeypatch):
    log, logger = io.StringIO(), logging.getLogger("torch_lazy")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(log)])
    logger.setLevel(logging.DEBUG)
    with torch.profiler.profile() as profile:
        for backend in ("interpreter", "checking"):
            use(backend)
            ramp(3).to(LAZY).neg().nonzero()
    logger.setLevel(logging.NOTSET)
    spans = {event.name for event in profile.events() if event.name.startswith("torch_lazy::")}
    assert spans == {
        f"torch_lazy::{x}" for x in ("interpreted", "compiling", "compiled", "fallback")
    }
    for words in (
        " is new, cut at ",
        " s to compile",
        "ran compiled, cut by aten::nonzero",
        "fallback at ",
    ):
        assert words in log.getvalue()


def test_a_wait_for_compiles_is_no_part_of_recording_the_pending_ops(monkeypatch):
    monkeypatch.setattr(queue, "is_idle", iter([False, True]).__next__)
    pending = ramp(3).to("lazy") + 1
    tape = states[pending.device.index].tape
    started = tape.started
    torch_lazy.wait_compiles()
    monkeypatch.undo()
    assert tape.started > started
