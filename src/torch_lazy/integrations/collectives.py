"""`torch.distributed`'s collectives on lazy tensors.

Each cuts, and starts the hardware's own collective on the data, so ranks agree on their order
wherever else they cut. Only the wait is put off: see `runtime/execute/futures.py`.
"""

import atexit
import functools
import warnings
from datetime import timedelta
from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy._torch import distributed
from torch_lazy._torch.dispatch import op_named, schema_named
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy._torch.tensors import map_tensors
from torch_lazy.backends import topology
from torch_lazy.integrations import batches
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.memory import hardware
from torch_lazy.runtime import cuts, events, executor
from torch_lazy.runtime.execute import futures
from torch_lazy.runtime.execute.backend_data import copy_to_host, fetch
from torch_lazy.runtime.execute.futures import Future, PendingWrite, View
from torch_lazy.runtime.packing import pack
from torch_lazy.trace.device_state import DeviceState, states
from torch_lazy.trace.source_lines import user_line
from torch_lazy.trace.storage.buffer import BackendData, Buffer, Failure, buffer_of, is_lazy
from torch_lazy.trace.storage.layout import Layout
from torch_lazy.trace.tape import lock

# The schemas do not say what is written. In the other ops it is the arguments named "output...".
_IN_PLACE = frozenset({"allreduce_", "allreduce_coalesced_", "reduce_"})
_RECEIVES = frozenset({"recv_", "recv_any_source_"})
_BARRIERS = frozenset({"barrier", "monitored_barrier_"})
_NOT_COLLECTIVES = frozenset({"check_for_nan"})

_started = metrics.counter("Collective")


def install() -> None:
    for name in distributed.c10d_ops():
        short = name.removeprefix("c10d::")
        if short not in _NOT_COLLECTIVES:
            kernel = _barrier if short in _BARRIERS else _collective
            distributed.register_lazy_kernel(name, functools.partial(kernel, short))
    distributed.serve_lazy_from(lambda: hardware.device)
    distributed.watch_coalescing(batches.start, batches.end)
    distributed.accept_lazy_device_ids(topology.check_ordinal)
    distributed.before_shutdown(futures.wait_for_all, in_use=lambda: bool(states))
    atexit.register(futures.wait_for_all)


def _cut(state: DeviceState, tensors: list[torch.Tensor]) -> None:
    with lock:
        state.refuse_in_capture()  # A capture must send nothing, even if its tape is empty.
        cuts.wait_for_run(state)
        pack(state, map(buffer_of, tensors))
        executor.cut(state, events.COLLECTIVE)


def _barrier(name: str, tensor: torch.Tensor, *args: Any) -> Any:
    """Its tensor only names the device. It orders more than tensors, so its wait is real."""
    _cut(_state_of(name, [tensor]), [tensor])
    with bare_kernels(), no_overrides():
        return op_named(f"c10d::{name}")(Layout.of(tensor).empty(), *args)


def _collective(name: str, *args: Any) -> Any:
    defaults = _defaults(name)
    named = defaults | dict(zip(defaults, args, strict=False))
    if "async_op" in named:
        named["async_op"] = True  # Otherwise NCCL gives no work to wait for.
    tensors = _tensors_in(args)
    state = _state_of(name, tensors)
    reads, writes = _roles(name, named)
    with lock, bare_kernels(), no_overrides():
        _cut(state, tensors)
        futures.make_room()
        for each in tensors:
            futures.wait_for_buffer(buffer_of(each), [_view_of(each)])
        operands = _Operands(state, _tensors_in([named[key] for key in reads]))
        with HeldInterrupt():
            lowered = [
                map_tensors(functools.partial(operands.lower, key in reads, key in writes), value)
                for key, value in named.items()
            ]
            returned = op_named(f"c10d::{name}")(*lowered)
            _started.value += 1
            boxed = returned[-1] if isinstance(returned, tuple) else returned
            started = distributed.unbox_work(boxed) or batches.holding(lowered)
            if name == "send":  # It has a copy of its own, so no buffer depends on it.
                work = returned
            else:
                results = _tensors_in([named[key] for key in writes or reads])
                work = _work_for(name, started, operands, results).boxed()
    if operands.failure is not None:
        warnings.warn(
            f"c10d::{name} sent NaN, or the largest integer, to the other ranks in place of data "
            f"that could not be computed: {operands.failure.message}",
            stacklevel=1,
        )
    return (args[0], work) if isinstance(returned, tuple) else work


@functools.cache
def _defaults(name: str) -> dict[str, Any]:
    return {each.name: each.default_value for each in schema_named(f"c10d::{name}").arguments}


def _roles(name: str, named: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The arguments that this rank sends, and those that it receives into."""
    keys = [key for key, value in named.items() if _tensors_in(value)]
    if name in _IN_PLACE:
        return keys, keys
    if name in _RECEIVES or (
        name == "broadcast_" and named["root_rank"] != distributed.rank_in(named["process_group"])
    ):
        return [], keys
    writes = [key for key in keys if key.startswith("output")]
    return [key for key in keys if key not in writes], writes


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _view_of(tensor: torch.Tensor) -> View:
    return Layout.of(tensor), int(tensor.storage_offset())


def _state_of(name: str, tensors: list[torch.Tensor]) -> DeviceState:
    device = next(each.device for each in tensors if is_lazy(each))
    for each in tensors:
        if each.device != device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but c10d::{name} got {device} "
                f"and {each.device}; move them with .to('{device}')"
            )
    return states[device.index]


class _Operands:
    """The hardware tensors that stand in for one call's lazy ones."""

    def __init__(self, state: DeviceState, sent: list[torch.Tensor]) -> None:
        self.state = state
        self.failure = next(filter(None, (self._failure_of(buffer_of(x)) for x in sent)), None)
        """Why some of the data to be sent does not exist."""
        self.targets: list[tuple[Buffer, View, torch.Tensor, bool]] = []
        """Each view that is written, its stand-in, and whether that is the whole buffer."""

    def _failure_of(self, buffer: Buffer) -> Failure | None:
        return (
            buffer.data if isinstance(buffer.data, Failure) else self.state.errors.stale.get(buffer)
        )

    def lower(self, is_read: bool, is_written: bool, tensor: torch.Tensor) -> torch.Tensor:
        """Only a buffer that is written whole is used in place.

        Any other may be overwritten, donated or uploaded by a graph before the collective ends.
        """
        buffer, view = buffer_of(tensor), _view_of(tensor)
        layout, data = view[0], buffer.data
        covers = layout.plain and layout.nbytes == buffer.layout.nbytes
        whole = is_written and covers and self.failure is None
        if is_read and self._failure_of(buffer):
            # The other ranks wait for our part, so they get one that cannot pass for a result.
            stand_in = _empty_like(layout).fill_(_conspicuous(layout.dtype))
        elif whole:
            if isinstance(data, BackendData) and is_read:
                data = buffer.data = copy_to_host(data, buffer.layout)
            elif not isinstance(data, torch.Tensor):
                data = buffer.layout.empty()
            stand_in = layout.view(data, 0)
        elif is_read:
            stand_in = _empty_like(layout).copy_(layout.view(fetch(data, buffer.layout), view[1]))
        else:
            stand_in = _empty_like(layout)
        if is_written and layout.numel:
            self.targets.append((buffer, view, stand_in, whole))
        return stand_in

    def expect(self, future: Future) -> None:
        """Note what the collective, which has now started, will write."""
        for buffer, view, stand_in, whole in self.targets:
            if self.failure is None:
                if whole:
                    buffer.data = buffer.layout.view(stand_in, 0)
                write = PendingWrite(future, view, None if whole else stand_in)
                self.state.pending_writes.setdefault(buffer, []).append(write)
            elif buffer not in self.state.errors.stale:
                buffer.data = self.failure


def _empty_like(layout: Layout) -> torch.Tensor:
    """Transports see only memory, so a dense view keeps its strides, and another is packed."""
    if layout.dense:
        return layout.empty()
    return torch.empty(layout.shape, dtype=layout.dtype, device=hardware.device)


def _conspicuous(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return True if dtype is torch.bool else torch.iinfo(dtype).max


def _work_for(name: str, work: Any, operands: _Operands, results: list[torch.Tensor]) -> "_Work":
    origin = f"c10d::{name}, called at {user_line()}"
    future = Future(origin, work.wait, work.is_completed)
    operands.expect(future)
    if name in _RECEIVES:
        return _Work(future, results, receive=None if isinstance(work, batches.Batch) else work)
    futures.outstanding.append(future)
    return _Work(future, results)


class _Work(distributed.CallbackWork):
    """What `async_op=True` gives. As on a GPU, `wait` orders later ops and does not block.

    It does block when given a timeout, and for a receive, which may be a signal from its sender.
    """

    def __init__(self, future: Future, results: list[torch.Tensor], receive: Any = None) -> None:
        def wait(timeout: timedelta) -> None:
            future.awaited = True
            if timeout:
                future.wait(timeout)
            elif receive is not None or future.is_done():
                future.wait()

        super().__init__(wait, results)
        self._future, self._results, self._receive = future, results, receive

    def is_completed(self) -> bool:
        return self._future.is_done()

    def result(self) -> list[torch.Tensor]:
        return self._results

    def _source_rank(self) -> int:
        if self._receive is None:
            raise RuntimeError("only the work of a receive has a source rank")
        return distributed.source_rank(self._receive)

    source_rank = _source_rank
