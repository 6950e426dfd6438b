"""Errors that depend on data, interrupts, threads and exit: nothing aborts and nothing is lost."""

import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import INDUCTOR, LAZY, assert_matches_eager, assert_same, count, ramp, run_script, use

import torch_lazy
from torch_lazy import mark_step, wait_device_ops
from torch_lazy.runtime.execute import interpreter

FAILING = {
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.clone().index_put_((i,), x[:2]),
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x[0].gather(0, i),
    "scatter_add": lambda x, i: x[0].scatter_add(0, i, x[1]),
    "nll_loss_forward": lambda x, i: F.cross_entropy(x[:2], i),
    "div": lambda x, i: torch.div(i, i - 7, rounding_mode="floor"),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(i / 2, i * 0.0),
    "_linalg_check_errors": lambda x, i: torch.linalg.cholesky(torch.diag(3.0 - i)),
    "_linalg_svd": lambda x, i: torch.linalg.svdvals((x - x) / (i[1] - 7)),
}


def test_bad_data_raises_eagers_type_with_the_op_and_the_line(every_backend):
    """The ops share a graph, and get bad data in turn."""
    good, bad, x = torch.tensor([0, 1]), torch.tensor([0, 7]), ramp(3, 3).to(LAZY)

    def step(culprit):
        indices = {name: (bad if name == culprit else good).to(LAZY) for name in FAILING}
        results = {name: op(x, indices[name]) for name, op in FAILING.items()}
        mark_step()
        return results

    for name, op in FAILING.items():
        with pytest.raises((RuntimeError, IndexError)) as eager:
            op(ramp(3, 3), bad)
        results = step(name)
        with pytest.raises(eager.type) as lazy:
            results[name].cpu()
        assert f"aten::{name}" in str(lazy.value)
        assert f"test_failures.py:{op.__code__.co_firstlineno}" in str(lazy.value)
        assert_same(step(None), {name: op(ramp(3, 3), good) for name, op in FAILING.items()})
    assert count("ExecuteCompiled") == (0 if every_backend == "interpreter" else 2 * len(FAILING))


def test_an_op_that_fails_is_run_though_its_result_is_dead(backend):
    ramp(3).to(LAZY)[torch.tensor([5])]
    with pytest.raises(IndexError):
        mark_step(wait=True)


def test_an_error_is_raised_once_and_poisons_only_what_depends_on_it(backend):
    x, counter, total = ramp(3).to(LAZY), torch.zeros(()).to(LAZY), torch.ones(1).to(LAZY)
    bad = x[torch.tensor([5])] + 1
    good = x * 2
    counter += 1
    total += bad
    filled = torch.empty(1, device=LAZY).copy_(bad)
    mark_step()
    with pytest.raises(IndexError):
        wait_device_ops()
    wait_device_ops()
    assert_same([good, counter, total], [ramp(3) * 2, torch.ones(()), torch.ones(1)])
    for poisoned in (bad, bad * 2, filled):
        with pytest.raises(IndexError):
            poisoned.cpu()
    assert bad.fill_(4).item() == 4


def test_a_write_lost_to_an_old_failure_is_reported(backend):
    bad, total = ramp(3).to(LAZY)[torch.tensor([5])], torch.ones(1).to(LAZY)
    with pytest.raises(IndexError):
        mark_step(wait=True)
    total += 5
    total += bad
    with pytest.raises(IndexError):
        total.cpu()
    assert total.item() == 6


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("read", ["before the update", "after it", "after it and a cut", "never"])
def test_training_goes_on_as_in_eager_after_a_bad_batch(backend, read, bad_step):
    def program(device):
        model = torch.nn.Linear(4, 3).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
        errors = 0
        for step in range(5):
            labels = torch.tensor([0, 1, 99 if step == bad_step else 2]).to(device)
            try:
                loss = F.cross_entropy(model(ramp(3, 4).to(device)), labels)
                loss.backward()
                if read == "before the update":
                    loss.item()
                if read == "after it and a cut":
                    mark_step()
                optimizer.step()
                optimizer.zero_grad(set_to_none=read != "after it and a cut")
                mark_step(wait=read != "never" or step in (0, 4))
            except IndexError:
                errors += 1
        return errors, list(model.parameters())

    assert_matches_eager(program)


def test_an_error_goes_to_the_thread_that_recorded_the_op(backend):
    total, other = torch.ones(1).to(LAZY), ramp(2).to(LAZY) + 1
    total += ramp(3).to(LAZY)[torch.tensor([5])]
    with ThreadPoolExecutor() as pool:
        assert_same(pool.submit(other.cpu).result(), ramp(2) + 1)
    with pytest.raises(IndexError):
        total.cpu()


@pytest.mark.parametrize("bad_step", [0, 3])
def test_after_a_bad_label_the_weights_are_as_they_were(every_backend, bad_step):
    if (every_backend, bad_step) == ("inductor", 0):
        use("inductor", compile="background")  # So that the first step is interpreted.
    model = torch.nn.Linear(4, 3).to(LAZY)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.5)
    losses = []
    for step in range(6):
        before = [p.detach().cpu() for p in model.parameters()]
        labels = torch.tensor([0, 1, 99 if step == bad_step else 2])
        loss = F.cross_entropy(model(ramp(3, 4).to(LAZY)), labels.to(LAZY))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mark_step()
        if step == bad_step:
            with pytest.raises(IndexError, match="99"):
                loss.item()
            assert_same(list(model.parameters()), before, rtol=0, atol=0)
        else:
            losses.append(loss.item())
    assert losses == sorted(set(losses), reverse=True)


def test_a_threaded_kernel_neither_aborts_nor_reads_out_of_bounds():
    done = run_script(
        """
        import torch, torch_lazy
        torch.set_num_threads(2)
        index = torch.zeros(200_000, dtype=torch.long)
        index[150_000] = 10**12
        try:
            (torch.ones(8, 16).to("lazy")[index.to("lazy")] * 2).cpu()
        except IndexError:
            print("raised", torch_lazy.metrics.counter_value("ExecuteCompiled"))
        """,
        preloaded=INDUCTOR,
        TORCH_LAZY_COMPILE="blocking",
    )
    assert done.stdout == "raised 1\n"


def test_an_allocation_too_big_for_memory_raises_at_the_call(backend):
    x = ramp(4).to(LAZY) + 1
    with pytest.raises(RuntimeError, match="allocate"):
        torch.zeros(1 << 58, device=LAZY)
    with pytest.raises(RuntimeError, match="allocate"):
        x[0].expand(1 << 29, 1) + x[1].expand(1 << 29)
    assert_same(x, ramp(4) + 1)


@pytest.mark.usefixtures("python_interpreter")
def test_an_interrupt_between_interpreted_ops_leaves_the_rest_pending(monkeypatch):
    x = torch.zeros(2).to(LAZY)
    for _ in range(5):
        x += 1
    run, ran = interpreter.run_instruction, []

    def run_and_interrupt(*args):
        ran.append(run(*args))
        if len(ran) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(interpreter, "run_instruction", run_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        mark_step()
    assert len(ran) == 2
    use("checking")
    assert (x * 2).tolist() == [10, 10]


def test_an_interrupt_in_a_compile_loses_nothing():
    class Interrupted(torch_lazy.Backend):
        def compile(self, graph):
            signal.raise_signal(signal.SIGINT)

    torch_lazy.register_backend("interrupted", Interrupted)
    use("interrupted")
    x = torch.zeros(2).to(LAZY).add_(1)
    with pytest.raises(KeyboardInterrupt):
        mark_step()
    use("checking")
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("handling", ["raise", "read and record"])
def test_a_signal_at_any_call_gives_no_wrong_value(backend, handling, both_paths):
    """Python runs signal handlers at calls, so raise a signal at each of a step's calls in turn."""
    tensors = {}

    def handler(number, frame):
        if handling == "raise":
            raise KeyboardInterrupt
        tensors["w"].cpu()
        tensors["handled"] += 1

    def step(x, w):
        y = (x * 2).t() @ w
        x[0].add_(1)
        torch.lazy.current_device()  # The native path makes no call in an op.
        w.mul_(2)
        mark_step()
        return y.cpu()

    def signal_at(target):
        calls = 0

        def profile(frame, event, arg):
            nonlocal calls
            if event in ("call", "c_return") and "torch_lazy" in frame.f_code.co_filename:
                calls += 1
                if calls == target:
                    signal.raise_signal(signal.SIGUSR1)

        x, w = torch.ones(2, 2).to(LAZY), torch.ones(2, 2).to(LAZY)
        tensors.update(w=w, handled=torch.zeros(()).to(LAZY))
        try:
            sys.setprofile(profile)
            assert step(x, w).sum() == 16
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert (torch.ones(1, requires_grad=True) * 2).requires_grad
        assert tensors["handled"].item() == (handling != "raise" and calls >= target)
        return calls >= target, ((x + 0).sum().item(), w.sum().item())

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        signal_at(10**9)
        outcomes, target, arrived = set(), 0, True
        while arrived:
            target += 1
            arrived, outcome = signal_at(target)
            outcomes.add(outcome)
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert outcomes == ({(4, 4), (6, 4), (6, 8)} if handling == "raise" else {(6, 8)})
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert gc.isenabled()


@pytest.mark.parametrize("reads", [False, True])
def test_a_finalizer_may_use_the_device_during_a_cut(backend, reads):
    total = torch.zeros(()).to(LAZY)

    class Garbage:
        def __del__(self):
            total.add_(10)
            if reads:
                total.item()

    for _ in range(3):
        cycle = Garbage()
        cycle.itself = cycle
        del cycle
        total.add_(1)
        mark_step()
    gc.collect()
    assert total.item() == 33


def test_ctrl_c_never_leaves_the_lock_held():
    """In a process without Dynamo's hook, under which Python 3.14 leaves no way to ensure it."""
    run_script(
        """
        import contextlib, signal
        from torch_lazy.trace.tape import lock

        def take():
            with lock:
                pass

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(200):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    take()
            assert not lock._is_owned()
        """
    )


def test_threads_record_and_cut_at_once(backend):
    def work(device, seed, results):
        x, total = (ramp(4) + seed).to(device), torch.zeros(4).to(device)
        for i in range(40):
            x = (x * 1.1).sin()
            total[i % 4] += x.sum()
            if i % (seed + 2) == 0:
                mark_step()
        results[seed] = total.cpu()

    def program(device):
        results = {}
        threads = [threading.Thread(target=work, args=(device, i, results)) for i in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [results[i] for i in range(4)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        assert_matches_eager(program)
    finally:
        sys.setswitchinterval(interval)


def test_exit_with_work_pending_reports_an_unread_error():
    done = run_script(
        """
        import torch, torch_lazy
        x = torch.ones(3, device="lazy")
        x[torch.tensor([9])]
        torch_lazy.mark_step()
        pending = x + 1
        """
    )
    assert "nothing was read afterwards" in done.stderr
    assert "aten::index" in done.stderr
