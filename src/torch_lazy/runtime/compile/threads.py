"""Leaving the compiler a core, where it would otherwise cost the interpreter far more.

Linux may give the worker a core of its own, and put two of PyTorch's threads on another. Each then
spins through the time that the other needs, and a step takes many times as long.
"""

import contextlib
import time
from collections.abc import Iterator

import torch

from torch_lazy.runtime.compile import queue

SAMPLE_SECONDS = 0.2
MIN_SHARE = 0.7
"""Of a core. A thread that shares one with its equal gets half."""

_elapsed = _used = 0.0
_is_contended = False


def is_contended() -> bool:
    return _is_contended and queue.is_compiling()


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    """Round an interpreted run, under the tape's lock."""
    global _elapsed, _used, _is_contended
    threads = torch.get_num_threads()
    if threads == 1 or not queue.is_compiling():
        _elapsed, _used, _is_contended = 0.0, 0.0, False
        yield
    elif _is_contended:
        torch.set_num_threads(threads - 1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
    else:
        start, used = time.perf_counter(), time.thread_time()
        yield
        _elapsed += time.perf_counter() - start
        _used += time.thread_time() - used
        if _elapsed >= SAMPLE_SECONDS:
            _elapsed, _used, _is_contended = 0.0, 0.0, _used < MIN_SHARE * _elapsed
