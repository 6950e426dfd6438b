"""Running one op at once, on the hardware, because it cannot be recorded."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy._torch.tensors import set_view, storage_identity
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.memory import hardware, mirrors
from torch_lazy.runtime import events, executor
from torch_lazy.runtime.peek import peek
from torch_lazy.trace.device_state import states
from torch_lazy.trace.ops import op_tables
from torch_lazy.trace.ops.operator import Operator
from torch_lazy.trace.ops.placement import device_of
from torch_lazy.trace.source_lines import user_line
from torch_lazy.trace.storage.buffer import adopt, buffer_of, is_lazy, view_on
from torch_lazy.trace.storage.layout import HOST, Layout
from torch_lazy.trace.tape import lock


def hardware_view(tensor: torch.Tensor, may_be_mirror: bool = False) -> torch.Tensor:
    """The lazy tensor's own memory, up to date. It is valid while the tape's lock is held."""
    layout, offset = view = Layout.of(tensor), int(tensor.storage_offset())
    data = executor.read(buffer_of(tensor), view)
    return layout.view(mirrors.nearest(data) if may_be_mirror else data, offset)


def look_at(tensor: torch.Tensor, kernel: Callable[[torch.Tensor], Any], name: str) -> Any:
    """A kernel's result on the tensor's data. If that is pending, it is a cut and a fallback."""
    buffer = buffer_of(tensor)
    if buffer.data is not None:
        return kernel(hardware_view(tensor))
    if (peeked := peek(tensor)) is not None:
        return kernel(peeked)
    executor.cut(states[buffer.ordinal], name)
    start = time.perf_counter()
    result = kernel(hardware_view(tensor))
    _note_fallback(name, start)
    return result


def _note_fallback(name: str, start: float) -> None:
    site = user_line()
    metrics.increment(name)
    events.note("fallback", name, site, time.perf_counter() - start)
    events.announce("fallback", name, site)


def run_now(operator: Operator, arguments: Sequence[Any]) -> Any:
    """Cut if need be, and run the op on its real data."""
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    name = f"aten::{operator.name}"
    device = device_of(operator, arguments)
    # Some ops write without saying so.
    writes = bool(operator.written) or operator.family in op_tables.NEVER_RECORDED

    def lower(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [lower(item) for item in value]
        if isinstance(value, torch.device) and value.type == "lazy":
            return hardware.device
        if not is_lazy(value):
            return value
        layout, offset = view = Layout.of(value), int(value.storage_offset())
        only_reads = operator.op.name() in op_tables.ONLY_READS
        if only_reads and (peeked := peek(value)) is not None:
            return peeked
        if only_reads and buffer_of(value).data is not None:
            data = executor.read(buffer_of(value), view)
        else:
            data = executor.for_write(buffer_of(value), view, name, on_host=writes)
        pairs.append((value, layout.view(data, offset)))
        return pairs[-1][1]

    def lift(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(map(lift, value))
        if not isinstance(value, torch.Tensor):
            return value
        for lazy, real in pairs:
            if value is real:
                return lazy
        for lazy, real in pairs if value.layout is torch.strided else ():
            if storage_identity(value) == storage_identity(real):
                return view_on(
                    lazy.untyped_storage(), Layout.of(value), int(value.storage_offset())
                )
        # A custom op may keep the tensor that it returns.
        return adopt(value if operator.op.namespace == "aten" else value.clone(), device)

    with lock, bare_kernels(), no_overrides():
        lowered = [
            torch.tensor(value, dtype=dtype, device=HOST)
            if (dtype := operator.tensor_dtype_for(parameter, value, arguments))
            else lower(value)
            for parameter, value in zip(operator.parameters, arguments, strict=True)
        ]
        start = time.perf_counter()
        with events.span("fallback"), HeldInterrupt():
            try:
                returned = operator.call(lowered)
            finally:
                for lazy, real in pairs:
                    _follow_resize(lazy, real)
            returned = lift(returned)
        if not operator.is_random:
            _note_fallback(name, start)
    return returned


def _follow_resize(lazy: torch.Tensor, real: torch.Tensor) -> None:
    """Give a lazy `out=` tensor the size that the op gave its stand-in."""
    geometry = real.storage_offset(), real.shape, real.stride()
    if geometry == (lazy.storage_offset(), lazy.shape, lazy.stride()):
        return
    buffer, nbytes = buffer_of(lazy), real.untyped_storage().nbytes()
    if nbytes > buffer.layout.nbytes:
        buffer.layout = Layout.flat(nbytes, real.dtype)
        buffer.data = buffer.layout.view(real, 0)
    set_view(lazy, buffer.fitted(lazy.untyped_storage()), *geometry)
