"""Holding back Ctrl-C and finalizers, which may run any code, while buffers are half updated."""

# The `signal` module's wrappers convert handlers to enums, which costs more than a small cut.
import _signal  # type: ignore[import-not-found]
import gc
import threading
from types import FrameType
from typing import Any


class HeldInterrupt:
    """Notes a SIGINT in `arrived`, and gives it to the usual handler on leaving."""

    __slots__ = ("_collecting", "_frame", "_handler", "arrived")

    def __enter__(self) -> "HeldInterrupt":
        self.arrived = False
        self._handler: Any = None
        if threading.current_thread() is threading.main_thread():
            handler = _signal.getsignal(_signal.SIGINT)
            if callable(handler):
                self._handler = handler
                _signal.signal(_signal.SIGINT, self._note)
        self._collecting = gc.isenabled()
        gc.disable()
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.arrived, self._frame = True, frame

    def __exit__(self, *error: object) -> None:
        if self._collecting:
            gc.enable()
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self.arrived:
                self._handler(_signal.SIGINT, self._frame)
