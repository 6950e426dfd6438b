"""The executor: the points at which a vendor can change how graphs are cut and run."""

import itertools
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy.backends.base import Backend, Executable
from torch_lazy.backends.registry import current_backend
from torch_lazy.graph import Graph
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.memory import hardware
from torch_lazy.runtime import cuts, events
from torch_lazy.runtime.compile import policy, progress, queue
from torch_lazy.runtime.execute import futures
from torch_lazy.runtime.execute.backend_data import copy_to_host, fetch
from torch_lazy.runtime.postpone import postponing
from torch_lazy.trace.device_state import DeviceState, state_for, states
from torch_lazy.trace.run import IN_FLIGHT
from torch_lazy.trace.source_lines import is_validating
from torch_lazy.trace.storage import pool
from torch_lazy.trace.storage.buffer import BackendData, Buffer, Failure, buffer_of
from torch_lazy.trace.tape import lock

_steps = metrics.counter("MarkStep")
_ids = itertools.count(1)

reads = 0
"""How often a buffer's values have been looked at."""


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A lazy tensor's memory, which its views share, as it was made."""

    id: int
    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorInfo":
        if tensor.device.type != "lazy":
            raise ValueError(f"this is not a lazy tensor: it is on {tensor.device}")
        buffer = buffer_of(tensor)
        with lock, HeldInterrupt():
            states[buffer.ordinal].release_shells()  # So that no later result gets this buffer.
        return info_of(buffer)


def info_of(buffer: Buffer) -> TensorInfo:
    if buffer.info is None:
        layout = buffer.layout
        buffer.info = TensorInfo(next(_ids), buffer.device, layout.dtype, layout.shape)
    return buffer.info


class GraphExecutor:
    """Subclass this, override what you need, and pass an instance to `register_executor`.

    It holds no state, so a subclass need not call `__init__`, and caches outlast a change of
    executor. A method that is not overridden costs nothing per op.
    """

    def register_tensor(self, info: TensorInfo) -> None:
        """Called for each new tensor that is not a view. Override it to account for memory."""

    def unregister_tensor(self, info: TensorInfo) -> None:
        """Called once that tensor and its views are gone, by the next cut at the latest.

        Override it to release what `register_tensor` set aside. It may run on any thread.
        """

    def should_sync_tensor(self, info: TensorInfo) -> bool:
        """Whether a live new result is stored when a step ends. If not, it waits a step.

        Override it to leave out results that are large and seldom read. A read still gives the
        right value, for which the result's ops stay recorded, on copies of their inputs.
        """
        return True

    def sync_live_tensors(self, device: torch.device) -> None:
        """Run what is pending on one device, at the end of a step.

        Override it to act round each step's graph, or to let several steps form one graph.
        """
        state = state_for(device)
        with lock:
            if not self._overrides("should_sync_tensor"):
                cuts.cut(state, self, events.MARK_STEP)
                return
            cuts.wait_for_run(state)
            with postponing(state, lambda buffer: self.should_sync_tensor(info_of(buffer))):
                cuts.cut(state, self, events.MARK_STEP)
                cuts.wait_for_run(state)
            if state.errors.unraised:  # A postponed op that fails must not be reported twice.
                cuts.cut(state, self, events.MARK_STEP)

    def mark_step(self, device: torch.device | None = None, wait: bool = False) -> None:
        """End the step on one device, or on all. Override it for work that is due once a step."""
        _steps.value += 1
        chosen = [state_for(device)] if device is not None else list(states.values())
        for state in chosen:
            self.sync_live_tensors(state.device)
        if wait:
            wait_for(chosen)
        for state in chosen:
            cuts.raise_lack_of_memory(state)
        events.current.steps += 1

    def set_seed(self, seed: int) -> None:
        """Called by `torch.manual_seed`; each backend gets the seed before its next run.

        Override it to derive the backend's seed, for instance from the process's rank.
        """
        cuts.offer_seed(seed)

    def graph_key(self, device: torch.device) -> str:
        """Text that is added to the key of the graph being cut, in memory and on disk.

        Override it if your `compile` depends on a setting, so that each value compiles anew.
        """
        return ""

    def compile(self, graph: Graph, backend: Backend) -> Executable:
        """Compile a graph that no cache holds. Override it to rewrite, log or dump graphs."""
        return backend.compile(graph)

    def execute(self, executable: Executable, inputs: Sequence[Any]) -> Sequence[Any]:
        """Run a compiled graph. Override it to profile runs, or to place them on a stream."""
        return executable(*inputs)

    def _overrides(self, name: str) -> bool:
        """Whether a subclass, or an assignment, has replaced this method."""
        return getattr(getattr(self, name), "__func__", None) is not _DEFAULT_METHODS[name]


_DEFAULT_METHODS = dict(vars(GraphExecutor))
_current = GraphExecutor()


def register_executor(executor: GraphExecutor) -> GraphExecutor:
    """Use `executor` from now on. Gives the one that it replaces."""
    global _current
    if not isinstance(executor, GraphExecutor):
        raise TypeError(f"expected an instance of a torch_lazy.GraphExecutor, got {executor!r}")

    def register(buffer: Buffer) -> None:
        info = info_of(buffer)
        executor.register_tensor(info)
        weakref.finalize(buffer, executor.unregister_tensor, info).atexit = False

    watches = executor._overrides("register_tensor") or executor._overrides("unregister_tensor")
    with lock:
        previous, _current = _current, executor
        for state in states.values():
            state.release_shells()
        Buffer.watcher = register if watches else None
        pool.forget()
    return previous


def current_executor() -> GraphExecutor:
    return _current


def cut(state: DeviceState, cause: str, site: str | None = None) -> None:
    cuts.cut(state, _current, cause, site)


def wait_compiles() -> None:
    """Queue every graph that has repeated and is not compiled, and wait until they all are."""
    while True:
        with lock:
            queue.finish_ended()
            backend = current_backend()
            if backend is not None:
                policy.queue_repeated(cuts.cache.entries(), backend, _current)
            if queue.is_idle():
                return
        start = time.perf_counter()
        with events.span("waiting"), queue.lending_cores():
            progress.wait_for_queue()
        for tape in [x.tape for x in list(states.values())]:  # The wait was no part of recording.
            tape.started = tape.started and tape.started + time.perf_counter() - start


def wait_for(chosen: Sequence[DeviceState]) -> None:
    """Wait for the graphs that have been cut on these devices, and raise if one failed."""
    with lock:
        hardware.synchronize()
        if futures.outstanding:
            futures.wait_for_all(lambda future: future.awaited)
        for state in chosen:
            cuts.wait_for_run(state)
            if results := list(state.unawaited):
                state.unawaited.clear()
                with events.span("waiting"):
                    for held in results:
                        held.backend.wait(held.data)
            cuts.raise_failure(state)


def read(buffer: Buffer, view: futures.View) -> torch.Tensor:
    """The buffer's data on the host, with that view up to date. Hold the lock while using it."""
    global reads
    reads += 1
    state = states[buffer.ordinal]
    if state.is_exporting:
        state.refuse_in_capture()
    cuts.wait_for_run(state)
    if buffer.data is None or buffer.data is IN_FLIGHT:
        cut(state, events.VALIDATION if is_validating() else events.READ)
    if state.pending_writes:
        futures.wait_for_buffer(buffer, [view])
    cuts.raise_failure(state)
    data = buffer.data
    if isinstance(data, Failure):
        raise data.error()
    assert data is not None
    if not isinstance(data, BackendData):
        return data
    with events.span("waiting"):
        return fetch(data, buffer.layout)


def for_write(buffer: Buffer, view: futures.View, cause: str, on_host: bool) -> torch.Tensor:
    """As `read`, once no pending op needs the data. With `on_host` it leaves the backend."""
    state = states[buffer.ordinal]
    cuts.wait_for_run(state)
    if buffer.slot >= 0 or state.unfinished:
        cut(state, cause)
    if isinstance(data := state.for_write(buffer), BackendData) and on_host:
        buffer.data = copy_to_host(data, buffer.layout)
    return read(buffer, view)
