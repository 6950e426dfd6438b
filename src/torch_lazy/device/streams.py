"""Streams and events, for code such as FSDP2 that asks every device for them.

A lazy device runs its ops in the order of their calls, so there is nothing for these to order.
"""

import contextlib

import torch


class Event:
    def record(self, stream: "Stream | None" = None) -> None:
        pass

    def wait(self, stream: "Stream | None" = None) -> None:
        pass

    def synchronize(self) -> None:
        """A read waits for its own data. To time work, call `torch.lazy.synchronize()`."""

    def query(self) -> bool:
        return True


class Stream:
    def __init__(self, device: torch.types.Device = None, priority: int = 0) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        """A read waits for its own data. To time work, call `torch.lazy.synchronize()`."""


_only_stream = Stream()


def current_stream(device: torch.types.Device = None) -> Stream:
    return _only_stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
