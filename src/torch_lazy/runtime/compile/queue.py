"""The queue of background compiles. One runs at a time, and the costliest graph goes first."""

import atexit
import collections
import contextlib
import ctypes
import os
import threading
import time
from typing import Protocol

import torch

from torch_lazy import worker
from torch_lazy.config import config

IDLE_SECONDS = 60
"""After this long without work, the worker gives its memory back."""

_GRACE_SECONDS = 0.5


class Job(Protocol):
    @property
    def cost(self) -> float:
        """What doing without it has cost so far."""

    def run(self) -> None: ...

    def abandon(self) -> None:
        """Called instead of `finish`, in a child that was forked meanwhile."""

    def finish(self, error: BaseException | None) -> None:
        """Called between two runs of graphs, on one of the user's threads."""


class _Queue:
    def __init__(self) -> None:
        self.waiting: list[Job] = []
        self.running: Job | None = None
        self.threads = 1
        """PyTorch's count, as it was when the latest job came."""
        self.changed = threading.Condition()
        self.worker = worker.Worker()
        self.dispatcher: threading.Thread | None = None
        self.compiler: threading.Thread | None = None

    def dispatch(self) -> None:
        while job := self._next():
            ended.append((job, self._run_for_a_time(job)))

    def _next(self) -> Job | None:
        with self.changed:
            self.running = None
            self.changed.notify_all()
            if not self.changed.wait_for(lambda: self.waiting, IDLE_SECONDS):
                self.worker.stop()
                self.dispatcher = None
                return None
            job = max(self.waiting, key=lambda each: each.cost)
            self.waiting.remove(job)
            self.running = job
            return job

    def _run_for_a_time(self, job: Job) -> BaseException | None:
        """On a thread of its own, which can be left behind if the compiler hangs on it."""
        limit, own = config.compile_timeout, self.worker
        own.deadline = time.monotonic() + limit
        outcome: list[BaseException | None] = []

        def run() -> None:
            worker.local.worker = own
            # A new thread takes the count of the moment, which `threads` may have lowered.
            if torch.get_num_threads() != self.threads:
                torch.set_num_threads(self.threads)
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
    with _queue.changed:
        _queue.threads = torch.get_num_threads()
        _queue.waiting.append(job)
        _queue.changed.notify_all()
        if _queue.dispatcher is None:
            _queue.dispatcher = threading.Thread(
                target=_queue.dispatch, name="compile queue", daemon=True
            )
            _queue.dispatcher.start()


def is_compiling() -> bool:
    return _queue.running is not None


def is_idle() -> bool:
    with _queue.changed:
        return not (_queue.waiting or _queue.running or ended)


def wait(seconds: float | None = None) -> bool:
    """Gives whether the queue emptied in time."""
    with _queue.changed:
        return _queue.changed.wait_for(lambda: not _queue.waiting and not _queue.running, seconds)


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
    _queue.worker.kill()
    if _queue.compiler is not None:
        _interrupt(_queue.compiler)
    with contextlib.suppress(OSError):
        _queue.worker.stop()


def _forget() -> None:
    global _queue
    _queue.worker.disown()
    for job in filter(None, [_queue.running, *_queue.waiting]):
        job.abandon()
    _queue = _Queue()


os.register_at_fork(after_in_child=_forget)
