"""Step closures."""

import threading

import pytest
import torch
from helpers import LAZY, count, run_script

from torch_lazy import add_step_closure, mark_step
from torch_lazy.runtime import closures


@pytest.mark.parametrize("run_async", [False, True])
def test_closures_run_in_order_after_the_step_and_cut_nothing(run_async):
    seen, x = [], torch.zeros(()).to(LAZY)
    for step in range(20):
        x = x + 1
        add_step_closure(lambda i, value: seen.append((i, value.item())), (step, x), run_async)
        x * 2
        assert step not in dict(seen)
        mark_step()
    closures.finish()
    assert seen == [(i, i + 1) for i in range(20)]
    assert count("ExecuteInterpreted") == 20


def test_an_error_reaches_the_caller_and_later_closures_still_run():
    seen = []
    add_step_closure(lambda: 1 / 0)
    add_step_closure(seen.append, ["later"])
    with pytest.raises(ZeroDivisionError):
        mark_step()
    mark_step()
    assert seen == ["later"]


def test_an_asynchronous_error_is_raised_by_a_later_step_once():
    done = threading.Event()
    add_step_closure(lambda: 1 / 0, run_async=True)
    add_step_closure(done.set, run_async=True)
    mark_step()
    assert done.wait(30)
    with pytest.raises(RuntimeError, match="ZeroDivisionError") as caught:
        mark_step()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    mark_step()


def test_a_full_queue_blocks_the_step(monkeypatch):
    monkeypatch.setattr(closures, "queue_limit", lambda: 2)
    release, lengths = threading.Event(), []
    add_step_closure(release.wait, [30], run_async=True)
    for _ in range(6):
        add_step_closure(lambda: lengths.append(len(closures._worker.queue)), run_async=True)
    stepper = threading.Thread(target=mark_step)
    stepper.start()
    stepper.join(0.2)
    assert stepper.is_alive()
    release.set()
    stepper.join()
    closures.finish()
    assert len(lengths) == 6
    assert max(lengths) <= 2


def test_nothing_is_lost_at_exit():
    done = run_script(
        """
        import time, torch, torch_lazy

        def slow(text):
            time.sleep(0.2)
            print(text)

        torch_lazy.add_step_closure(slow, ["first"], run_async=True)
        torch_lazy.add_step_closure(lambda: {}["unseen"], run_async=True)
        torch_lazy.mark_step()
        x = torch.ones(2, device="lazy").sum()
        torch_lazy.add_step_closure(lambda: print(x.item()))
        """
    )
    assert done.stdout == "first\n2.0\n"
    assert "KeyError('unseen')" in done.stderr


def test_a_closure_must_be_callable():
    with pytest.raises(TypeError, match="must be callable"):
        add_step_closure("print")
