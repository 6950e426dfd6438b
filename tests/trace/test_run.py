"""An interrupt leaves a run unfinished, and the program may do anything before the next cut."""

import signal

import pytest
import torch
from helpers import LAZY, assert_same, count, ramp

from torch_lazy import mark_step
from torch_lazy.runtime.execute import interpreter
from torch_lazy.trace.device_state import states


def reads_a_result(x, y, w):
    return [y * 2]


def writes_a_result(x, y, w):
    y.add_(1)
    return [y.clone(), x.mul_(3)]


def writes_what_the_run_reads(x, y, w):
    return [w.zero_()]


def writes_it_by_a_fallback(x, y, w):
    return [torch.histogramdd(w[:, None], [2])[0], w.bernoulli_(torch.ones_like(w))]


def resizes(x, y, w):
    return [y.resize_(2), w.resize_(8)[:4], x.resize_(6)[:4]]


def drops_a_result_after_use(x, y, w):
    later = y + 1
    y.set_()
    return [later]


@pytest.mark.parametrize(
    "then",
    [
        reads_a_result,
        writes_a_result,
        writes_what_the_run_reads,
        writes_it_by_a_fallback,
        resizes,
        drops_a_result_after_use,
    ],
)
@pytest.mark.usefixtures("python_interpreter")
def test_what_follows_an_interrupt_matches_eager(monkeypatch, then):
    run_instruction, ran = interpreter.run_instruction, []

    def interrupt_the_second(*args):
        ran.append(run_instruction(*args))
        if len(ran) == 2:
            signal.raise_signal(signal.SIGINT)

    def start(device):
        x, w = ramp(4).to(device), ramp(4).cos().to(device)
        x.add_(1).mul_(2).sub_(w)
        return x, x.sin() * w, w

    tensors, eager = start(LAZY), start("cpu")
    monkeypatch.setattr(interpreter, "run_instruction", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        mark_step()
    assert states[0].unfinished.done == 2
    assert_same(then(*tensors), then(*eager))
    assert_same([x[:4] for x in tensors], [x[:4] for x in eager])
    assert not states[0].unfinished


def test_recording_does_not_wait_for_an_unfinished_run():
    x = torch.zeros(2).to(LAZY).add_(1)
    run = states[0].seal()
    y = x + 1
    assert not run.is_settled and not count("ExecuteInterpreted")
    assert y.tolist() == [2, 2] and count("ExecuteInterpreted") == 2
