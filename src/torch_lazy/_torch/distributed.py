"""The private side of `torch.distributed`: its ops, and the objects that they pass around."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroup, PythonCallbackWork, Work

from torch_lazy._torch.dispatch import Kernel

_C: Any = torch._C

_libraries: dict[str, Any] = {}
_latest = threading.local()


def c10d_ops() -> list[str]:
    """The ops behind every collective. The functional ones are defined by these too."""
    names = _C._dispatch_get_registrations_for_dispatch_key("CPU")
    return [name for name in names if name.startswith("c10d::")]


def register_lazy_kernel(name: str, kernel: Kernel) -> None:
    """Give an op outside ATen a kernel. The op need not have been defined yet."""
    namespace = name.partition("::")[0]
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    _libraries[namespace].m.impl(name, _C.DispatchKey.Lazy, kernel, False)


def rank_in(boxed_group: Any) -> int:
    return ProcessGroup.unbox(boxed_group).rank()


def unbox_work(boxed: Any) -> Work | None:
    """None while NCCL is coalescing: it then has one work for all the calls."""
    return Work.unbox(boxed)


def source_rank(receive: Work) -> int:
    """`Work.source_rank` warns that it is deprecated; `dist.recv` calls this one."""
    return receive._source_rank()


class CallbackWork(PythonCallbackWork):
    """A work whose future is complete from the start, and whose `wait` calls a function.

    C++ callers, such as DDP's reducer, outlive the Python object. They cannot use a plain subclass
    of `Work`, whose overrides die with it.
    """

    def __init__(self, wait: Callable[[timedelta], None], results: list[torch.Tensor]) -> None:
        def callback(timeout: timedelta) -> bool:
            _latest.work = None
            wait(timeout)
            return True

        super().__init__(callback)
        super().get_future().set_result(results)

    def boxed(self) -> Any:
        """For a kernel to return. A Python caller gets this very object, if it is still alive."""
        _latest.work = self
        return super().boxed()


def serve_lazy_from(hardware: Callable[[], torch.device]) -> None:
    """Asked about a lazy device, a group answers for the hardware, as `batch_isend_irecv` needs."""

    def redirect(original: Any) -> Any:
        def method(group: ProcessGroup, device: Any) -> Any:
            return original(group, hardware() if device.type == "lazy" else device)

        return functools.wraps(original)(method)

    for name in ("_get_backend", "_start_coalescing", "_end_coalescing"):
        setattr(ProcessGroup, name, redirect(getattr(ProcessGroup, name)))


def watch_coalescing(on_start: Callable[[], None], on_end: Callable[[Work | None], None]) -> None:
    """`on_end` gets the one work that stands for all the calls in the batch."""
    group: Any = ProcessGroup
    stock_start, stock_end = group._start_coalescing, group._end_coalescing

    def start(self: ProcessGroup, device: Any) -> None:
        stock_start(self, device)
        on_start()

    def end(self: ProcessGroup, device: Any) -> Any:
        work = None
        try:
            work = stock_end(self, device)
        finally:
            on_end(work)
        return work

    group._start_coalescing, group._end_coalescing = start, end


def accept_lazy_device_ids(ordinal: Callable[[torch.device], int]) -> None:
    """DDP takes a device without an index for the accelerator's current one, whatever its type."""
    module: Any = torch.nn.parallel.distributed
    original = module._get_device_index

    def device_index(device: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(device, (str, torch.device)) and torch.device(device).type == "lazy":
            return ordinal(torch.device(device))
        return original(device, *args, **kwargs)

    module._get_device_index = device_index


def before_shutdown(finish: Callable[[], None], in_use: Callable[[], bool]) -> None:
    """Call `finish` from `destroy_process_group`, which has no hook but does call `shutdown`.

    The group is then kept for a while. If DDP's reducer dropped it last, that would join gloo's
    threads while holding the GIL, which one of them may still need to free the last tensor it sent.
    """
    original = ProcessGroup.shutdown
    retired: deque[ProcessGroup] = deque(maxlen=8)

    def shutdown(group: ProcessGroup) -> None:
        try:
            if in_use():
                retired.append(group)
                finish()
        finally:
            original(group)

    ProcessGroup.shutdown = shutdown  # type: ignore[method-assign, assignment]
