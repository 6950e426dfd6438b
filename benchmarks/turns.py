"""Worker processes that take turns, so that a change in the machine's speed reaches all of them."""

import contextlib
import json
import os
import queue
import signal
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterable

_PREFIX = "figures: "


def serve(steps: Iterable[dict]) -> None:
    """In a worker: for each line of input, take one step and print its figures."""
    for _, figures in zip(sys.stdin, steps, strict=False):
        print(_PREFIX + json.dumps(figures), flush=True)


class Worker:
    """A process that calls `serve`. As a context manager, it leaves no process behind."""

    def __init__(self, command: list[str], **options):
        self.figures: list[dict] = []
        self.failure: str | None = None
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, process_group=0, **pipes, **options)
        self._answers = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in self._process.stdout:
            if line.startswith(_PREFIX):
                self._answers.put(json.loads(line.removeprefix(_PREFIX)))
        self._answers.put(None)

    def take_turn(self, seconds: float | None = None) -> None:
        """Add one step's figures, or set `failure`. A worker that has failed takes no turns."""
        if self.failure:
            return
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")
        try:
            figures = self._answers.get(timeout=seconds)
        except queue.Empty:
            self.failure = f"over {seconds:g} s"
            self.kill()
            return
        if figures is None:
            self.failure = "failed"
        else:
            self.figures.append(figures)

    def kill(self) -> None:
        # The whole group, since compilers run in processes of their own.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_) -> None:
        self._process.stdin.close()
        if self._process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if error_type else 10)
            self.kill()


def take_turns(commands: dict[str, list[str]], steps: int) -> dict[str, list[dict]]:
    """Each worker's figures, step by step. One that dies has fewer; its error is on stderr."""
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(each)) for name, each in commands.items()}
        for _ in range(steps):
            for worker in workers.values():
                worker.take_turn()
    return {name: worker.figures for name, worker in workers.items()}


def quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, n=4, method="inclusive") if values[1:] else values * 3


def spread(values: list[float], digits: int = 2) -> str:
    """The median, with the quartiles."""
    low, median, high = (f"{each:.{digits}f}" for each in quartiles(values))
    return f"{median} ({low} to {high})"
