"""A low-priority process that runs calls for a thread of this one, and cannot outlive it.

It is not started through `multiprocessing`, which would run the user's script again or fork its
threads.
"""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from torch_lazy import system

_SCRIPT = Path(__file__).with_name("worker_process.py")


class WorkerDied(RuntimeError):
    pass


class Worker:
    """Starts its process when that is first needed, and again after it has died."""

    def __init__(self) -> None:
        self.deadline = 0.0
        """By `time.monotonic`: when the present job runs out of time."""
        self._process: subprocess.Popen[bytes] | None = None
        self._files = contextlib.ExitStack()

    def call(self, pickled: bytes) -> Any:
        """Run a pickled function of no arguments. It returns its result pickled."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        try:
            self._connection.send((sys.path, pickled))
            if not self._connection.poll(max(self.deadline - time.monotonic(), 0)):
                self.stop()
                raise TimeoutError
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        if error is not None:
            raise error
        return pickle.loads(result)

    def _start(self) -> None:
        system.require_linux("compiling in the background")
        self.stop()
        ours, theirs = socket.socketpair()
        watched, held = os.pipe()
        self._connection = self._files.enter_context(Connection(ours.detach()))
        self._files.callback(os.close, held)
        self._log = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with theirs, open(watched, "rb"):
            passed = theirs.fileno(), watched
            self._process = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT, *map(str, passed)],
                pass_fds=passed,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                process_group=0,  # Not a session, in which its niceness would count for nothing.
            )

    def _death(self) -> WorkerDied:
        assert self._process is not None
        self.kill()
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.stop()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return WorkerDied(f"the compiler's process {how}. {last_words}".strip())

    def kill(self) -> None:
        if self._process is not None and self._process.returncode is None:
            system.kill_group(self._process.pid)

    def stop(self) -> None:
        self.kill()
        if self._process is not None:
            self._process.wait()
        self.disown()

    def disown(self) -> None:
        """In a forked child, whose copy of the pipe would keep the process alive."""
        self._process = None
        self._files.close()


class _Local(threading.local):
    worker: Worker | None = None


local = _Local()
"""Has a worker on the threads that compile in the background, and on no other."""
