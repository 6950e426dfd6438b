"""Functions that run once their step has, when reading a tensor cuts nothing."""

import atexit
import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch_lazy import system

queue_limit: Callable[[], int] = lambda: 100  # noqa: E731
"""How many asynchronous closures may be waiting before a step blocks."""

_Closure = Callable[[], object]
_pending: collections.deque[tuple[_Closure, bool]] = collections.deque()


class _Worker:
    """Runs closures in order on a thread, which lives only while it has some."""

    def __init__(self) -> None:
        self.queue: collections.deque[_Closure] = collections.deque()
        self.errors: collections.deque[BaseException] = collections.deque()
        self.changed = threading.Condition()
        self.thread: threading.Thread | None = None

    def submit(self, closure: _Closure) -> None:
        with self.changed:
            if threading.current_thread() is not self.thread:
                limit = queue_limit()
                self.changed.wait_for(lambda: limit <= 0 or len(self.queue) < limit)
            self.queue.append(closure)
            if self.thread is None:
                # Not a daemon, so the process waits for it before it exits.
                self.thread = threading.Thread(target=self._run, name="step closures", daemon=False)
                self.thread.start()

    def _run(self) -> None:
        while closure := self._next():
            try:
                closure()
            except BaseException as error:
                self.errors.append(error)

    def _next(self) -> _Closure | None:
        with self.changed:
            self.changed.notify_all()
            if self.queue:
                return self.queue.popleft()
            self.thread = None
            return None

    def raise_error(self) -> None:
        if self.errors:
            error = self.errors.popleft()
            raise RuntimeError(f"an asynchronous step closure raised {error!r}") from error


_worker = _Worker()


def add_step_closure(
    fn: Callable[..., object], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    """Call `fn(*args)` after the next `mark_step`, in order; with `run_async`, on another thread.

    An error in a closure is raised by that `mark_step` or, if it is asynchronous, by a later one.
    """
    if not callable(fn):
        raise TypeError(f"a step closure must be callable, but got {fn!r}")
    args = tuple(args)
    _pending.append((lambda: fn(*args), run_async))


def run_step_closures() -> None:
    """If one raises, those after it stay queued for the next step."""
    _worker.raise_error()
    for _ in range(len(_pending)):  # Those that a closure adds belong to the next step.
        try:
            closure, run_async = _pending.popleft()
        except IndexError:
            return
        if run_async:
            _worker.submit(closure)
        else:
            closure()


@atexit.register
def finish() -> None:
    """Run every closure that is left, here, and raise the errors that nobody has seen."""
    with _worker.changed:
        _worker.changed.wait_for(lambda: _worker.thread is None)
    errors = _worker.errors
    for _ in range(len(_pending)):
        try:
            _pending.popleft()[0]()
        except Exception as error:
            errors.append(error)
    if errors:
        unseen = [errors.popleft() for _ in range(len(errors))]
        raise BaseExceptionGroup(f"step closures raised {unseen!r}", unseen)


def _forget() -> None:
    global _worker
    _pending.clear()
    _worker = _Worker()


system.at_fork(after_in_child=_forget)
