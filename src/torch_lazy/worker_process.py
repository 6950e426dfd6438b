"""The script of a worker's process, which only Linux runs. It imports nothing of ours at first."""

import fcntl
import gc
import os
import pickle
import select
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

NICENESS = 10
"""At 19, training's spinning OpenMP threads would leave a compile about 1% of a core."""


def _die_with_parent(pipe: int) -> None:
    """Have the kernel kill this group, compilers included, once the pipe's other end is closed.

    A thread that watched the pipe would need the GIL, which a stuck compile may hold.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([pipe], [], [], 0)[0]:
        sys.exit()


def _serve(connection: Connection) -> None:
    while True:
        sys.path[:], pickled = connection.recv()
        try:
            reply: tuple[Any, Any] = pickle.loads(pickled)(), None
        except Exception as error:
            reply = None, _portable(error)
        connection.send(reply)


def _portable(error: Exception) -> Exception:
    """Our own errors decide what happens next. Of another, only the text need survive."""
    if type(error).__module__.startswith("torch_lazy."):
        return error
    return RuntimeError(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    os.nice(NICENESS)
    gc.set_threshold(100_000)  # Or collections would take a quarter of the imports' time.
    _die_with_parent(int(sys.argv[2]))
    _serve(Connection(int(sys.argv[1])))
