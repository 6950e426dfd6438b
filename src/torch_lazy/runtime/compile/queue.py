"""The queue of background compiles, and the lanes that take them: the best gain goes first."""

import atexit
import collections
import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator
from typing import Protocol

import torch

from torch_lazy import system, worker
from torch_lazy._torch.modes import prepare_fake_tensors_for_threads
from torch_lazy.config import config

IDLE_SECONDS = 60
"""After this long without work, the worker gives its memory back."""

MAX_LANES = 4
"""Each one's worker takes about half a gigabyte."""

_GRACE_SECONDS = 0.5


class Job(Protocol):
    is_parallel: bool
    """Whether it may run beside other such jobs."""

    @property
    def priority(self) -> float: ...

    def run(self) -> None: ...

    def abandon(self) -> None:
        """Called instead of `finish`, in a child that was forked meanwhile."""

    def finish(self, error: BaseException | None) -> None:
        """Called between two runs of graphs, on one of the user's threads."""


class _Queue:
    def __init__(self) -> None:
        self.waiting: list[Job] = []
        self.running: dict[Job, float] = {}
        """Each with the time at which it started."""
        self.lanes: list[_Lane] = []
        self.threads = 1
        """PyTorch's count, as it was when the latest job came."""
        self.waiters = 0
        """How many threads have nothing to do but wait for the queue."""
        self.changed = threading.Condition()

    def width(self) -> int:
        spare = cores() - (0 if self.waiters else self.threads)
        return max(1, min(spare, MAX_LANES))

    def startable(self) -> Job | None:
        job = max(self.waiting, key=lambda each: each.priority, default=None)
        if job is None or not self.running:
            return job
        may_overlap = all(each.is_parallel for each in (job, *self.running))
        return job if may_overlap and len(self.running) < self.width() else None

    def open_lanes(self) -> None:
        parallel = sum(each.is_parallel for each in (*self.waiting, *self.running))
        while self.waiting and len(self.lanes) < max(1, min(parallel, self.width())):
            self.lanes.append(lane := _Lane(self))
            threading.Thread(target=lane.dispatch, name="compile queue", daemon=True).start()
        self.changed.notify_all()


class _Lane:
    """Runs one job after another, with a worker of its own."""

    def __init__(self, queue: _Queue) -> None:
        self.queue = queue
        self.worker = worker.Worker()
        self.compiler: threading.Thread | None = None

    def dispatch(self) -> None:
        job = None
        while job := self._next(job):
            ended.append((job, self._run_for_a_time(job)))

    def _next(self, last: Job | None) -> Job | None:
        queue = self.queue
        with queue.changed:
            if last is not None:
                del queue.running[last]
            queue.changed.notify_all()
            if not (job := queue.changed.wait_for(queue.startable, IDLE_SECONDS)):
                self.worker.stop()
                queue.lanes.remove(self)
                return None
            queue.waiting.remove(job)
            queue.running[job] = time.perf_counter()
            return job

    def _run_for_a_time(self, job: Job) -> BaseException | None:
        """On a thread of its own, which can be left behind if the compiler hangs on it."""
        limit, own = config.compile_timeout, self.worker
        own.deadline = time.monotonic() + limit
        outcome: list[BaseException | None] = []

        def run() -> None:
            worker.local.worker = own
            # A new thread takes the count of the moment, which `threads` may have lowered.
            if torch.get_num_threads() != self.queue.threads:
                torch.set_num_threads(self.queue.threads)
            try:
                job.run()
                outcome.append(None)
            except BaseException as error:
                outcome.append(error)

        thread = self.compiler = threading.Thread(target=run, name="compile", daemon=True)
        thread.start()
        thread.join(limit)
        if outcome and not isinstance(outcome[0], TimeoutError):
            return outcome[0]
        _interrupt(thread)
        own.stop()
        self.worker = worker.Worker()
        return TimeoutError(f"the compile ran out of time: compile_timeout is {limit:g} s")


_queue = _Queue()

ended: collections.deque[tuple[Job, BaseException | None]] = collections.deque()


def submit(job: Job) -> None:
    prepare_fake_tensors_for_threads()
    with _queue.changed:
        _queue.threads = torch.get_num_threads()
        _queue.waiting.append(job)
        _queue.open_lanes()


def cores() -> int:
    """This process's share of those that it may use. torchrun says how many ranks share them."""
    return max(1, system.cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


@contextlib.contextmanager
def lending_cores() -> Iterator[None]:
    """While the program only waits, workers may have its cores."""
    with _queue.changed:
        _queue.waiters += 1
        _queue.open_lanes()
    try:
        yield
    finally:
        with _queue.changed:
            _queue.waiters -= 1


def is_compiling() -> bool:
    return bool(_queue.running)


def running() -> dict[Job, float]:
    """The jobs that have started, each with its seconds so far."""
    with _queue.changed:
        return {job: time.perf_counter() - start for job, start in _queue.running.items()}


def length() -> int:
    with _queue.changed:
        return len(_queue.waiting) + len(_queue.running)


def is_idle() -> bool:
    with _queue.changed:
        return not (length() or ended)


def wait(seconds: float | None = None) -> bool:
    """Gives whether the queue emptied in time."""
    with _queue.changed:
        return _queue.changed.wait_for(lambda: not length(), seconds)


def finish_ended() -> None:
    while ended:
        job, error = ended.popleft()
        job.finish(error)


def _interrupt(thread: threading.Thread) -> None:
    """Make a thread leave its Python code. One that is stuck elsewhere is not waited for."""
    if thread.is_alive():
        ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
        thread.join(_GRACE_SECONDS)


@atexit.register
def _abandon() -> None:
    """Python ends a daemon thread where it stands, which aborts the process if that is in C++."""
    with _queue.changed:
        _queue.waiting.clear()
        lanes = list(_queue.lanes)
    for lane in lanes:
        lane.worker.kill()
        if lane.compiler is not None:
            _interrupt(lane.compiler)
        with contextlib.suppress(OSError):
            lane.worker.stop()


def _forget() -> None:
    global _queue
    for lane in _queue.lanes:
        lane.worker.disown()
    for job in [*_queue.running, *_queue.waiting]:
        job.abandon()
    _queue = _Queue()


system.at_fork(after_in_child=_forget)
