"""The state behind a lazy storage. Every tensor on that storage is a view on it."""

import operator
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from torch_lazy._torch.tensors import new_storage, new_tensor, resized_storage, set_lazy_bits
from torch_lazy.backends import topology
from torch_lazy.backends.base import Backend
from torch_lazy.memory import hardware
from torch_lazy.trace.storage.layout import Layout


@dataclass(frozen=True, slots=True)
class Failure:
    """Stands in for data that could not be computed. It keeps no traceback, and so no tensors."""

    kind: type[Exception]
    message: str
    thread: threading.Thread = field(default_factory=threading.current_thread)
    """The one that recorded the op, and so is to hear of it."""

    def error(self) -> Exception:
        return self.kind(self.message)


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class BackendData:
    """Data that a backend holds, in a form of its own."""

    name: str
    backend: Backend
    data: Any


class Buffer:
    """Lives as an attribute of its storage, so it is alive exactly as long as some tensor is.

    Its `data` is a tensor, a backend's data, a failure, or None while pending ops make or write it.
    """

    __slots__ = ("__weakref__", "data", "device", "info", "layout", "ordinal", "slot")

    watcher: ClassVar[Callable[["Buffer"], None] | None] = None
    """Told of each new buffer, if an executor wants that."""

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        data: torch.Tensor | BackendData | Failure | None = None,
    ) -> None:
        self.layout = layout
        """Plain, and covers the storage. A tensor in `data` has this layout and no other owner."""
        self.device = device
        self.ordinal = device.index
        self.data = data
        self.slot = -1
        """Its place on the open tape, if an op there uses it."""
        self.info: Any = None
        """What an executor knows it by."""
        _live.add(weakref.ref(self, _live.discard))
        if Buffer.watcher is not None:
            Buffer.watcher(self)

    def new_storage(self) -> Any:
        storage = new_storage(self.layout.nbytes, self.device)
        storage.lazy_buffer = self
        return storage

    def fitted(self, storage: Any) -> Any:
        """A storage of this buffer's, brought to the size that the buffer has now."""
        if storage.nbytes() != self.layout.nbytes:
            storage = resized_storage(storage, self.layout.nbytes)
            storage.lazy_buffer = self
        return storage

    def new_tensor(self) -> torch.Tensor:
        """The first tensor on this buffer."""
        layout = self.layout
        return new_tensor(self.new_storage(), layout.dtype, layout.shape, layout.stride, 0)


_live: set[weakref.ref[Buffer]] = set()


def live_buffers() -> list[Buffer]:
    return [buffer for each in _live.copy() if (buffer := each())]


def bytes_held(device: torch.device | None = None) -> int:
    return sum(
        each.layout.nbytes
        for each in live_buffers()
        if device in (None, each.device) and isinstance(each.data, torch.Tensor | BackendData)
    )


def buffer_of(tensor: torch.Tensor) -> Buffer:
    return buffer_of_storage(tensor.untyped_storage())


def buffers_of(tensors: Iterable[torch.Tensor]) -> list[Buffer]:
    """In bulk, and with an AttributeError for a storage that has none."""
    return list(map(_buffer_in, map(torch.Tensor.untyped_storage, tensors)))


_buffer_in = operator.attrgetter("lazy_buffer")


def buffer_of_storage(storage: Any) -> Buffer:
    try:
        buffer: Buffer = storage.lazy_buffer
    except AttributeError:
        raise RuntimeError(
            "this lazy storage has no data behind it, as is so for a slice of a storage; "
            "slice the tensor instead"
        ) from None
    return buffer


def is_lazy(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "lazy"


def adopt(data: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A lazy tensor that takes over a hardware tensor, which nobody else may use afterwards."""
    if data.layout is not torch.strided or data.is_quantized or data.is_nested:
        raise NotImplementedError(
            "the lazy device holds only dense tensors; keep sparse, nested and quantized ones on "
            "the CPU, or convert them with to_dense(), to_padded_tensor() or dequantize()"
        )
    device = topology.claim(device)
    if hardware.on_gpu and data.is_cpu:
        data = hardware.send(data)
    layout, offset = Layout.of(data), int(data.storage_offset())
    nbytes = data.untyped_storage().nbytes()
    if layout.plain and not offset and layout.nbytes == nbytes:
        return Buffer(layout, device, data).new_tensor()
    flat = Layout.flat(nbytes, data.dtype)
    whole = set_lazy_bits(flat.view(data, 0), False, False)
    return view_on(Buffer(flat, device, whole).new_storage(), layout, offset)


def view_on(storage: Any, layout: Layout, offset: int) -> torch.Tensor:
    """A lazy tensor on an existing lazy storage."""
    tensor = new_tensor(storage, layout.dtype, layout.shape, layout.stride, offset)
    return set_lazy_bits(tensor, layout.conj, layout.neg)
