"""Holding back signal handlers and finalizers, which may run any code, while state is in flux."""

# The `signal` module's wrappers convert handlers to enums, which costs more than a small cut.
import _signal  # type: ignore[import-not-found]
import _thread
import gc
import itertools
import signal
import sys
import threading
from types import FrameType
from typing import Any

_SIGNALS = sorted(int(number) for number in signal.valid_signals() if number < 32)


class _ReleasingLock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 runs handlers after a built-in `__enter__`, so one can leave a lock held."""

    def __enter__(self) -> bool:  # type: ignore[override]
        before = self._recursion_count()  # type: ignore[attr-defined]
        try:
            return self.acquire()
        except BaseException:
            if self._recursion_count() > before:  # type: ignore[attr-defined]
                self.release()
            raise


def new_lock() -> _thread.RLock:
    """A reentrant lock that Ctrl-C cannot leave held, unless under Dynamo's frame hook on 3.14."""
    return _ReleasingLock() if sys.version_info >= (3, 14) else _thread.RLock()


class HeldInterrupt:
    """Notes signals in `arrived`, and gives them to their Python handlers on leaving."""

    __slots__ = ("_collecting", "_handlers", "_holding", "arrived")

    def __enter__(self) -> "HeldInterrupt":
        self.arrived: list[tuple[int, FrameType | None]] = []
        self._handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            handlers = list(map(_signal.getsignal, _SIGNALS))
            pairs = zip(_SIGNALS, handlers, strict=False)
            self._handlers = dict(itertools.compress(pairs, map(callable, handlers)))
        self._collecting, self._holding = gc.isenabled(), True
        try:
            for number in self._handlers:
                _signal.signal(number, self._note)
            gc.disable()
        except BaseException:  # From a handler that was not held yet.
            self.__exit__()
            raise
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.arrived.append((number, frame))
        if not self._holding:  # Another handler raised before this one was restored.
            self._deliver()

    def __exit__(self, *error: object) -> None:
        if self._collecting:
            gc.enable()
        try:
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
        finally:
            self._holding = False
            self._deliver()

    def _deliver(self) -> None:
        if self.arrived:
            number, frame = self.arrived.pop(0)
            try:
                self._handlers[number](number, frame)
            finally:
                self._deliver()
