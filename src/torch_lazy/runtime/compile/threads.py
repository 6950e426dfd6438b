"""Dividing the cores between the program and the compiler.

Where PyTorch's threads fill the cores, a worker either starves, or takes a core and leaves two of
those threads on another. Each then spins through the time that the other needs.
"""

import contextlib
from collections.abc import Iterator

import torch

from torch_lazy.runtime.compile import queue


def is_contended() -> bool:
    """Never under deterministic algorithms: the number of threads decides how sums round."""
    if not queue.is_compiling() or torch.are_deterministic_algorithms_enabled():
        return False
    return torch.get_num_threads() >= max(2, queue.cores())


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    """Round a run that interprets, or goes by regions. Hold the tape's lock."""
    if not is_contended():
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(threads - 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
