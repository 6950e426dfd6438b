"""Calls that NCCL coalesces, as under `batch_isend_irecv`.

It starts them at the batch's end and keeps no tensor until then, so our copies must be kept here.
"""

import threading
from typing import Any

from torch_lazy.runtime.execute import futures
from torch_lazy.trace.tape import lock

_local = threading.local()


class Batch:
    """Stands in for the work of each call in it."""

    def __init__(self) -> None:
        self.work: Any = None
        self.tensors: list[Any] = []

    def wait(self, *timeout: Any) -> None:
        if self.work is not None:
            self.work.wait(*timeout)

    def is_completed(self) -> bool:
        return self is not _open() if self.work is None else bool(self.work.is_completed())


def _open() -> Batch | None:
    return getattr(_local, "batch", None)


def start() -> None:
    _local.batch = Batch()


def holding(tensors: Any) -> Batch:
    """For a call that gave no work. Outside a batch, such a call has ended."""
    batch = _open() or Batch()
    batch.tensors.append(tensors)
    return batch


def end(work: Any) -> None:
    batch, _local.batch = _open(), None
    if batch is not None and batch.tensors:
        batch.work = work
        with lock:
            future = futures.Future("a batch of collectives", batch.wait, batch.is_completed)
            futures.outstanding.append(future)
