"""Checking subjects in other processes, so that a crash or a hang costs only one of them."""

import collections
import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

_SECONDS_TO_EXIT = 10

Task = TypeVar("Task")
Done = TypeVar("Done")
"""Anything but None or a string."""


def _serve(pipe: Connection, other_end: Connection, work: Callable[[Any], Any]) -> None:
    other_end.close()
    os.setpgrp()  # So that a compiler that it started can be stopped with it.
    faulthandler.enable(sys.__stderr__ or sys.stderr)
    gc.freeze()  # Or every full collection would walk the databases.
    with contextlib.suppress(EOFError, BrokenPipeError):
        while (task := pipe.recv()) is not None:
            pipe.send(work(task))


class _Worker:
    def __init__(self, work: Callable[[Any], Any], start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.pipe, work))
        self.process.start()
        theirs.close()
        self.task: Any = None
        self.deadline = 0.0

    def start(self, task: Any, timeout: float) -> None:
        self.task, self.deadline = task, time.monotonic() + timeout
        self.pipe.send(task)

    def outcome(self, timeout: float) -> Any:
        """Its result, or how it died, or None if it is still at work."""
        if not self.pipe.poll() and self.process.is_alive():
            return f"hung: no result in {timeout:g} s" if time.monotonic() > self.deadline else None
        with contextlib.suppress(EOFError, ConnectionError):
            if self.pipe.poll():
                return self.pipe.recv()
        self.process.join(_SECONDS_TO_EXIT)
        code = self.process.exitcode or 0
        return f"crashed: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"

    def retire(self) -> None:
        self.pipe.send(None)
        self.process.join(_SECONDS_TO_EXIT)
        self.kill()

    def kill(self) -> None:
        assert self.process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run_all(
    work: Callable[[Task], Done],
    tasks: Sequence[Task],
    jobs: int,
    timeout: float,
    start_method: str,
) -> Iterator[tuple[Task, Done | str]]:
    """Each task with `work(task)`, or with how its process died, as they finish.

    A fork starts with PyTorch's databases loaded, which takes a spawned process seconds.
    """
    waiting = collections.deque(tasks)
    busy: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(_Worker(work, start_method))
                busy[-1].start(waiting.popleft(), timeout)
            wait([worker.pipe for worker in busy], timeout=1)
            for worker in list(busy):
                if (outcome := worker.outcome(timeout)) is None:
                    continue
                yield worker.task, outcome
                if not isinstance(outcome, str) and waiting:
                    worker.start(waiting.popleft(), timeout)
                    continue
                worker.kill() if isinstance(outcome, str) else worker.retire()
                busy.remove(worker)
    finally:
        for worker in busy:
            worker.kill()
