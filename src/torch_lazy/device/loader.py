"""`DeviceLoader`: batches that are loaded and uploaded while the step before them runs."""

import copy
import dataclasses
import queue
import threading
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_map

from torch_lazy.device.module import mark_step, named_device

_END = object()
_SECONDS_TO_END = 10
"""A loader that is stuck for longer is left behind, and its thread ends when it returns."""


@dataclasses.dataclass(frozen=True, slots=True)
class _Raised:
    error: BaseException


class DeviceLoader:
    """Iterates over `loader`, uploads batches ahead on a thread, and marks a step after each."""

    def __init__(self, loader: Iterable[Any], device: Any = "lazy", prefetch: int = 2) -> None:
        if not isinstance(prefetch, int) or prefetch < 1:
            raise ValueError(f"prefetch must be a positive number of batches, but is {prefetch!r}")
        named_device(device)
        self._loader, self._device, self._prefetch = loader, device, prefetch

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        """The loader's own, such as `dataset` and `sampler`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        device = named_device(self._device or "lazy")
        batches = (_moved(each, device) for each in self._loader)
        # On this thread, so that a shuffle draws its seed where a plain loop would.
        if (batch := next(batches, _END)) is _END:
            return
        ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        room, stop = threading.Semaphore(self._prefetch), threading.Event()

        @torch.inference_mode(torch.is_inference_mode_enabled())
        @torch.set_grad_enabled(torch.is_grad_enabled())
        def load() -> None:
            try:
                while room.acquire() and not stop.is_set():
                    ready.put(loaded := next(batches, _END))
                    if loaded is _END:
                        return
            except BaseException as error:
                ready.put(_Raised(error))

        thread = threading.Thread(target=load, name="DeviceLoader", daemon=True)
        thread.start()
        try:
            while batch is not _END:
                if isinstance(batch, _Raised):
                    raise batch.error
                yield batch
                mark_step(device)
                batch = ready.get()
                room.release()
        finally:
            stop.set()
            room.release()
            if thread is not threading.current_thread():  # The collector may close this anywhere.
                thread.join(_SECONDS_TO_END)


def _moved(batch: Any, device: torch.device | None) -> Any:
    """What has a `to` of its own, such as a packed sequence, is moved by that."""

    def move(item: Any) -> Any:
        if isinstance(item, MutableMapping):
            moved = copy.copy(item)
            moved.update({key: _moved(value, device) for key, value in item.items()})
            return moved
        if isinstance(item, torch.Tensor):
            return item.to(device)
        if _has_to(item):
            return copy.copy(item).to(device)
        if isinstance(item, Mapping):
            return {key: _moved(value, device) for key, value in item.items()}
        if isinstance(item, list):
            items = copy.copy(item)
            items[:] = [_moved(each, device) for each in item]
            return items
        if isinstance(item, SimpleNamespace):
            return SimpleNamespace(**_moved(vars(item), device))
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            names = [each.name for each in dataclasses.fields(item) if each.init]
            return dataclasses.replace(item, **{x: _moved(getattr(item, x), device) for x in names})
        return item

    return tree_map(move, batch, is_leaf=_has_to)


def _has_to(item: Any) -> bool:
    return callable(getattr(type(item), "to", None))
