"""Waiting for the queue, with a line of progress on a terminal."""

import sys
import time

from torch_lazy.runtime.compile import queue

_TICK_SECONDS = 0.5


def wait_for_queue() -> None:
    start, total, is_shown = time.monotonic(), 0, False
    try:
        while not queue.wait(_TICK_SECONDS):
            left = queue.length()
            total = max(total, left)
            if sys.stderr and sys.stderr.isatty():
                seconds, is_shown = time.monotonic() - start, True
                line = f"torch_lazy: {total - left} of {total} compiled, {seconds:.0f} s"
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
    finally:
        if is_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
