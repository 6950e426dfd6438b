"""Streams and events, for code such as FSDP2 that asks every device for them.

A lazy device runs its ops in the order of their calls, so there is nothing for these to order.
"""

import contextlib
import time

import torch

from torch_lazy.memory import hardware
from torch_lazy.runtime import events, executor
from torch_lazy.trace.device_state import states
from torch_lazy.trace.tape import lock


def _wait_for_hardware() -> None:
    if hardware.on_gpu:
        with lock:
            hardware.synchronize()


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._is_timed = enable_timing
        self._time: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        """A timed one runs what has been recorded, and waits for it."""
        if self._is_timed:
            chosen = list(states.values())
            for state in chosen:
                executor.cut(state, events.SYNCHRONIZE)
            executor.wait_for(chosen)
            self._time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if self._time is None or end_event._time is None:
            raise ValueError("both events must be made with enable_timing=True, and recorded")
        return (end_event._time - self._time) * 1e3

    def wait(self, stream: "Stream | None" = None) -> None:
        pass

    def synchronize(self) -> None:
        """It waits for non-blocking downloads, and does not cut."""
        _wait_for_hardware()

    def query(self) -> bool:
        _wait_for_hardware()
        return True


class Stream:
    def __init__(self, device: torch.types.Device = None, priority: int = 0) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        """It waits for non-blocking downloads. To time work, call `torch.lazy.synchronize()`."""
        _wait_for_hardware()


_only_stream = Stream()


def current_stream(device: torch.types.Device = None) -> Stream:
    return _only_stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
