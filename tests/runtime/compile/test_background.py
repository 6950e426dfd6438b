"""No step waits for a compiler, whatever becomes of the compile."""

import functools
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import LAZY, SUPPORT, CheckingBackend, assert_same, count, ramp, run_script, use
from portable_backend import Portable

import torch_lazy
from torch_lazy import config, explain, wait_compiles
from torch_lazy._torch.pickling import dumps
from torch_lazy.runtime import cuts
from torch_lazy.runtime.compile import policy, progress, queue
from torch_lazy.runtime.execute import speed_check
from torch_lazy.runtime.execute.speed_check import SpeedCheck


def steps(times, op=torch.cos):
    for _ in range(times):
        assert_same(op(ramp(3).to(LAZY)), op(ramp(3)))


def install(backend):
    torch_lazy.register_backend("mine", backend)
    use("mine", compile="background")


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    """One file for the module, since a worker keeps the variables that it started with."""
    path = tmp_path_factory.mktemp("portable") / "orders"
    for lane in queue._queue.lanes:
        lane.worker.stop()
    os.environ["PORTABLE_ORDERS"] = str(path)
    yield path
    del os.environ["PORTABLE_ORDERS"]


@pytest.fixture
def order(orders):
    """Installs the portable backend with an order. Gives a function that reads its log."""
    log = orders.with_suffix(".log")

    def give(order):
        orders.write_text(order)
        log.write_text("")
        install(Portable)
        return lambda: [[*map(int, line.split())] for line in log.read_text().splitlines()]

    return give


def test_a_program_is_sent_to_a_worker_without_any_lazy_tensor():
    x = ramp(3).to(LAZY)
    for _ in range(2):  # The second time, the signatures know where the free shells are.
        x.sin().cos().sum().item()
    program = cuts.cache.entries()[-1].program
    assert any(each.signature.free_lists[0] for each in program.instructions)
    for each in pickle.loads(dumps(program)).instructions:
        assert each.signature.free_lists == [None, None]


def test_an_executors_compile_is_called_even_if_it_bears_the_defaults_name(order):
    graphs = []

    class Wrapping(torch_lazy.GraphExecutor):
        @functools.wraps(torch_lazy.GraphExecutor.compile)
        def compile(self, graph, backend):
            graphs.append(graph)
            return super().compile(graph, backend)

    order("")
    previous = torch_lazy.register_executor(Wrapping())
    try:
        steps(2)
        wait_compiles()
    finally:
        torch_lazy.register_executor(previous)
    assert len(graphs) == 1


class Gated(CheckingBackend):
    gate = threading.Event()

    def compile(self, graph):
        assert self.gate.wait(120)
        return super().compile(graph)


def test_steps_go_on_while_a_compile_does_and_then_run_its_result(monkeypatch):
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", -1)
    Gated.gate.clear()
    install(Gated)
    steps(1, torch.sin)
    steps(5)
    assert (count("ExecuteInterpreted"), count("BackendCompile")) == (6, 0)
    Gated.gate.set()
    queue.wait()
    steps(2)
    assert (count("ExecuteCompiled"), count("BackendCompile")) == (2, 1)


@pytest.mark.parametrize(("cores", "while_compiling"), [(3, 2), (4, 3)])
def test_the_interpreter_leaves_the_compiler_a_core(cores, while_compiling, monkeypatch):
    monkeypatch.setattr(queue, "cores", lambda: cores)
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", -1)
    seen, interpret, before = [], cuts.interpret, torch.get_num_threads()
    monkeypatch.setattr(
        cuts, "interpret", lambda *args: seen.append(torch.get_num_threads()) or interpret(*args)
    )
    Gated.gate.clear()
    install(Gated)
    torch.set_num_threads(3)
    try:
        steps(2)
        until(queue.is_compiling)
        steps(3)
        assert (seen[-1], torch.get_num_threads()) == (while_compiling, 3)
        Gated.gate.set()
        queue.wait()
        steps(1, torch.sin)
        assert seen[-1] == 3
    finally:
        Gated.gate.set()
        torch.set_num_threads(before)


def test_a_graph_that_has_cost_little_waits_for_wait_compiles():
    use("checking", compile="background")
    steps(1, torch.sin)
    steps(3)
    queue.wait()
    assert count("BackendCompile") == 0
    wait_compiles()
    wait_compiles()
    assert [graph.nodes[0].op for graph in CheckingBackend.graphs] == [torch.ops.aten.cos.default]


def test_the_costliest_graph_goes_first(monkeypatch):
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", -1)
    Gated.gate.clear()
    install(Gated)
    steps(2, torch.neg)
    until(lambda: not queue._queue.waiting)
    steps(2, torch.sin)
    steps(2, torch.cos)
    queue._queue.waiting[1].compile_state.cost += 100
    Gated.gate.set()
    wait_compiles()
    assert [graph.nodes[0].op.name() for graph in CheckingBackend.graphs] == [
        f"aten::{name}" for name in ("neg", "cos", "sin")
    ]


def test_regions_compile_side_by_side_only_where_cores_are_spare(monkeypatch):
    class Waiting:
        priority, gate = 0, threading.Event()

        def __init__(self, is_parallel):
            self.is_parallel = is_parallel

        def run(self):
            assert self.gate.wait(120)

    monkeypatch.setattr(queue, "cores", lambda: torch.get_num_threads() + 2)
    for is_parallel in (True, True, True, False):
        queue.submit(Waiting(is_parallel))
    try:
        until(lambda: len(queue.running()) == 2)
        assert queue._queue.startable() is None
        with queue.lending_cores():
            until(lambda: len(queue.running()) == 3)
            assert queue._queue.startable() is None and queue.length() == 4
    finally:
        Waiting.gate.set()


def test_wait_compiles_shows_its_progress_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: Gated.gate.set() or True)
    Gated.gate.clear()
    install(Gated)
    steps(2)
    wait_compiles()
    shown = capsys.readouterr().err
    assert shown.startswith("\rtorch_lazy: 0 of 1 compiled") and shown.endswith("\r\x1b[K")


def test_an_importable_backend_compiles_in_a_process_of_lower_priority(order):
    log = order("work")
    steps(2)
    wait_compiles()
    steps(1)
    ((niceness, pid),) = log()
    assert pid != os.getpid() and niceness >= min(os.nice(0) + 10, 19)
    assert (count("BackendCompile"), count("ExecuteCompiled")) == (1, 1)


def test_what_cannot_be_serialised_compiles_on_a_thread(order):
    log = order("keep")
    steps(2)
    wait_compiles()
    steps(1)
    assert log()[-1][1] == os.getpid() and count("ExecuteCompiled") == 1


@pytest.mark.parametrize(
    ("fault", "words"), [("raise", "no such instruction"), ("crash", "killed by signal 9")]
)
def test_a_failed_compile_leaves_the_graph_on_the_interpreter(order, orders, fault, words):
    log = order(fault)
    steps(2)
    with pytest.warns(UserWarning, match=words):
        wait_compiles()
    steps(2)
    wait_compiles()
    assert len(log()) == 1 and count("ExecuteCompiled") == 0
    assert words in str(explain())
    orders.write_text("work")
    steps(2, torch.sin)
    wait_compiles()
    assert count("BackendCompile") == 1


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_compile_that_runs_out_of_time_is_killed_with_its_children(order, orders, monkeypatch):
    monkeypatch.setattr(queue, "_queue", queue._Queue())  # One lane, so both jobs have one worker.
    log = order("work")
    steps(2, torch.sin)
    wait_compiles()  # So that the worker's start is not what takes the time.
    orders.write_text("hang")
    monkeypatch.setattr(config, "compile_timeout", 3)
    steps(2)
    with pytest.warns(UserWarning, match="ran out of time"):
        wait_compiles()
    until(lambda: not any(map(is_alive, log()[1][1:])))
    assert "ran out of time" in str(explain())


def test_a_compile_on_a_thread_runs_out_of_time_too(monkeypatch):
    monkeypatch.setattr(config, "compile_timeout", 0.1)
    Gated.gate.clear()
    install(Gated)
    steps(2)
    with pytest.warns(UserWarning, match="ran out of time"):
        wait_compiles()
    Gated.gate.set()
    steps(1)
    assert count("ExecuteCompiled") == 0


@pytest.mark.parametrize("is_contended", [False, True])
def test_a_slower_executable_is_dropped_unless_a_compile_contends(is_contended, monkeypatch):
    monkeypatch.setattr(policy, "threads", SimpleNamespace(is_contended=lambda: is_contended))

    class Slow(torch_lazy.Backend):
        def compile(self, graph):
            module = graph.to_fx()
            return lambda *inputs: time.sleep(0.1) or module(*inputs)

    monkeypatch.setattr(speed_check, "SLACK_SECONDS", 0)
    install(Slow)
    steps(2)
    wait_compiles()
    steps(20)
    wait_compiles()
    runs = 20 if is_contended else 2 * speed_check.SAMPLES
    assert (count("BackendCompile"), count("ExecuteCompiled")) == (1, runs)
    assert ("its executable was slower" in str(explain())) is not is_contended


def test_an_executable_that_only_met_a_busy_machine_is_kept(monkeypatch):
    monkeypatch.setattr(speed_check, "SLACK_SECONDS", 0)
    check = SpeedCheck(interpreted=1.0)
    while check.is_open:
        check.enter(4.0 if check.wants_interpreter else 2.0, work=1)
    assert not check.is_too_slow


def test_deterministic_results_do_not_depend_on_when_a_compile_ends(monkeypatch):
    use("checking", compile="background")
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", 1e-3)
    monkeypatch.setattr(policy, "SECONDS_PER_OP", 0)
    torch.use_deterministic_algorithms(True)
    try:
        steps(50)  # By the clock they have earned a compile.
        queue.wait()
        assert count("BackendCompile") == 0
        wait_compiles()
        steps(2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (count("BackendCompile"), count("ExecuteCompiled")) == (1, 2)


def test_inductor_never_compiles_beside_the_users_code():
    """It would rewind the generator. An executor's own `compile` runs on a thread."""
    done = run_script(
        """
        import sys, torch, torch_lazy

        class Logging(torch_lazy.GraphExecutor):
            def compile(self, graph, backend):
                print("compiling", "def call(" in backend.text(graph))
                return backend.compile(graph)

        torch_lazy.register_executor(Logging())
        for _ in range(3):
            print((torch.ones(3).to("lazy") * 2).tolist())
            torch_lazy.wait_compiles()
        print(torch_lazy.metrics.counter_value("ExecuteCompiled"))
        print("torch._inductor.compile_fx" in sys.modules)
        """
    )
    twos = "[2.0, 2.0, 2.0]"
    assert done.stdout.splitlines() == [twos, twos, "compiling True", twos, "1", "False"]


UNGUARDED = f"""
import os, sys, time
sys.path.append({str(SUPPORT)!r})
import torch, torch_lazy, portable_backend
from torch_lazy.runtime.compile import policy

policy.SECONDS_PER_GRAPH = -1
torch_lazy.register_backend("portable", portable_backend.Portable)
torch_lazy.config.backend = "portable"
print("started", flush=True)
for _ in range(2):
    torch.ones(3).to("lazy").cos().cpu()
"""


def start(tmp_path, ending):
    script = tmp_path / f"script{len(list(tmp_path.iterdir()))}.py"
    script.write_text(UNGUARDED + textwrap.dedent(ending))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, script], **pipes)


@pytest.mark.parametrize("end", ["exit", "SIGKILL"])
def test_no_worker_outlives_its_parent_or_holds_up_its_exit(order, tmp_path, end):
    log = order("hang")
    # A forked child, such as a DataLoader's, must not keep the worker alive.
    ending = f"""
        input()
        if not os.fork():
            os.close(1)
            sys.stdin.read()
            os._exit(0)
        print("forked", flush=True)
        time.sleep(600 * {end == "SIGKILL"})
    """
    with start(tmp_path, ending) as parent:
        until(log)
        print(file=parent.stdin, flush=True)
        assert [parent.stdout.readline() for _ in range(2)] == ["started\n", "forked\n"]
        if end == "SIGKILL":
            parent.kill()
        assert parent.wait(60) == {"exit": 0, "SIGKILL": -signal.SIGKILL}[end]
        until(lambda: not any(map(is_alive, log()[0][1:])))


def test_processes_that_share_a_cache_compile_once_between_them(order, tmp_path):
    log = order("dawdle")
    ending = """
        torch_lazy.wait_compiles()
        torch.ones(3).to("lazy").cos().cpu()
        print(torch_lazy.metrics.counter_value("ExecuteCompiled"))
    """
    pair = [start(tmp_path, ending) for _ in range(2)]
    assert all(each.communicate()[0].split()[1:] in (["1"], ["3"]) for each in pair)
    assert len(log()) == 1


def test_a_child_forked_during_a_compile_compiles_for_itself(monkeypatch):
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", -1)
    Gated.gate.clear()
    install(Gated)
    steps(2)
    if not (child := os.fork()):
        try:
            Gated.gate = threading.Event()
            Gated.gate.set()
            wait_compiles()
            steps(1)
        finally:
            os._exit(count("ExecuteCompiled"))
    Gated.gate.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
