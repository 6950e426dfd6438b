"""One compile of a graph or of its family, from the request to the swap."""

import contextvars
import dataclasses
import hashlib
import time
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch_lazy import worker
from torch_lazy.backends import topology
from torch_lazy.backends.base import Backend, BackendUnavailable, serializes
from torch_lazy.config import config
from torch_lazy.graph import Device
from torch_lazy.lowering.plan import Example, Request
from torch_lazy.memory import hardware
from torch_lazy.runtime import events, faults
from torch_lazy.runtime.cache import disk
from torch_lazy.runtime.cache.compile_state import CompileState
from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.runtime.compile import bisection, build
from torch_lazy.runtime.compile.bisection import Culprit
from torch_lazy.runtime.compile.build import Compiler
from torch_lazy.runtime.execute.out_of_memory import is_out_of_memory
from torch_lazy.runtime.execute.runner import Compiled
from torch_lazy.trace.tape import lock

STORED_VARIANTS = 8
"""How many symbolic executables of one family the disk keeps."""

MAX_UNCOMPILED_OPS = 8
"""How many kinds of op one compile looks for, before the whole graph is left."""

_START_UP_OPS = 50
"""Starting a compile takes as long as compiling this many."""

unavailable: weakref.WeakSet[Backend] = weakref.WeakSet()


class Job:
    def __init__(self, entry: Entry, compiler: Compiler, symbolic: bool) -> None:
        self.entry, self.compiler, self.symbolic = entry, compiler, symbolic
        self.compile_state = entry.family.compile_state if symbolic else entry.compile_state
        self.change = entry.misfit
        """Why an earlier executable will not do, and the line to blame."""
        variant = len(self.compile_state.compiled)
        if variant >= STORED_VARIANTS:  # Models that differ only in width are of one family.
            variant = hash(tuple(entry.integers)) % STORED_VARIANTS
        entry.family.compile_state.disk_key = None  # The backend's settings may have changed since.
        self._key = disk_key(entry, compiler, variant if symbolic else None)
        # Inductor's config is in context variables. The compile must see what the key saw.
        self._context = contextvars.copy_context()
        self._compiled: Compiled | None = None
        self._seconds = 0.0
        self._uncompiled: list[tuple[int, str]] = []
        """Each instruction that the backend failed on, by position, and how."""
        self.is_parallel = entry.is_region and compiler.factory is not None

    @property
    def priority(self) -> float:
        return priority_of(self.entry, self.compile_state)

    def run(self) -> None:
        start = time.perf_counter()
        with events.span("compiling", self.entry.number):
            # Made only now, with all that has been learnt while the job was waiting.
            request = request_for(self.entry, self.compiler.backend, self.symbolic)
            self._compiled = self._context.run(self._obtain, request)
        self._seconds = time.perf_counter() - start

    def _obtain(self, request: Request) -> Compiled:
        """Leave each op that fails the compile to PyTorch, while the backend can do others."""
        entry, backend = self.entry, self.compiler.backend
        while True:
            try:
                return build.obtain(request, self._key, self.compiler)
            except Exception as error:
                if self.symbolic or not _may_be_an_ops_fault(error):
                    raise
                if len(self._uncompiled) == MAX_UNCOMPILED_OPS:
                    raise
                culprit = _failing_op(request, self.compiler)
                if culprit is None or culprit.is_general or culprit.position in request.left:
                    raise
                self._uncompiled.append((culprit.position, _reason(error)))
            with lock:
                leave_to_pytorch(entry, backend, culprit)
                request = dataclasses.replace(request, left=left_in(entry, backend))

    def run_here(self) -> None:
        """Without the queue, but with its way of reporting a failure."""
        try:
            self.run()
        except Exception as error:
            self.finish(error)
        else:
            self.finish(None)

    def abandon(self) -> None:
        self.compile_state.is_queued = False

    def finish(self, error: BaseException | None) -> None:
        entry, compile_state = self.entry, self.compile_state
        compile_state.is_queued, compile_state.cost = False, 0.0
        if error is not None and self.symbolic and not isinstance(error, BackendUnavailable):
            compile_state.compiles_left = 0  # Its members can still be compiled one by one.
            note_failure(entry, error, "for symbolic sizes, ")
        elif error is not None:
            compile_state.compiles_left = 0
            note_failure(entry, error)
            warn_of_failure(error, entry, self.compiler.name, self.compiler.backend)
        else:
            assert self._compiled is not None
            self._compiled.seconds = self._seconds
            compile_state.compiles_left -= 1
            kept = compile_state.compiled if self.symbolic else []
            compile_state.compiled = [*kept, self._compiled]
            events.logger.info("graph %d took %.2f s to compile", entry.number, self._seconds)
            if self.change:
                events.note("recompile", *self.change, self._seconds)
            else:
                entry.seconds += self._seconds
            for position, reason in self._uncompiled:
                self._tell_of_uncompiled(position, reason)
            for mistake in self._compiled.plan.lowered.mistakes:
                warnings.warn(f"backend {self.compiler.name!r}: {mistake}", stacklevel=1)

    def _tell_of_uncompiled(self, position: int, reason: str) -> None:
        entry = self.entry
        name = f"aten::{entry.program.instructions[position].signature.operator.name}"
        summary, line = reason.partition("\n")[0], entry.lines[position]
        events.note("not compiled", f"{name} in graph {entry.number}: {summary}", line)
        message = (
            f"backend {self.compiler.name!r} failed to compile {name}, recorded at {line}, "
            f"which is left to PyTorch: {reason}"
        )
        warnings.warn(message, faults.UncompiledOpWarning, stacklevel=1)


def priority_of(entry: Entry, compile_state: CompileState) -> float:
    """What doing without an executable has cost, for the size of its compile."""
    return compile_state.cost / (_START_UP_OPS + len(entry.program.instructions))


def _may_be_an_ops_fault(error: Exception) -> bool:
    is_of_the_machine = isinstance(error, (BackendUnavailable, OSError)) or is_out_of_memory(error)
    return not is_of_the_machine and not isinstance(error, (Warning, worker.WorkerDied))


def _failing_op(request: Request, compiler: Compiler) -> Culprit | None:
    def fails(positions: bisection.Positions) -> bool:
        try:
            build.obtain(bisection.part_of(request, positions)[1], None, compiler)
        except Exception as error:
            if not _may_be_an_ops_fault(error):
                raise
            return True
        return False

    program = request.program
    if len(set(map(faults.kind_of, program.instructions))) == 1:
        return None  # There would be nothing left to compile.
    return bisection.complete(bisection.search(program, range(len(program.instructions))), fails)


def leave_to_pytorch(entry: Entry, backend: Backend, culprit: Culprit) -> None:
    """In every graph if the op fails alone, and only in this family if it takes its neighbours."""
    if len(culprit.positions) == 1:
        faults.distrust(backend, entry.program.instructions[culprit.position])
    else:
        entry.family.compile_state.left |= bisection.alike(
            entry.program, entry.lines, culprit.position
        )


def left_in(entry: Entry, backend: Backend) -> frozenset[int]:
    return entry.family.compile_state.left | faults.distrusted_in(entry.program, backend)


def request_for(entry: Entry, backend: Backend, symbolic: bool = False) -> Request:
    owner = entry.family if symbolic else entry
    with lock:
        profile, numbers = owner.profile, entry.profile.numbers or []
        others = [each for each in entry.family.examples if each.integers != entry.integers]
        return Request(
            entry.program,
            numbers,
            frozenset(profile.varying | profile.unlike_compiled),
            frozenset(profile.outputs),
            frozenset(profile.dead_inputs),
            _devices(backend, entry.ordinal),
            examples=[*others, Example(entry.integers, numbers)] if symbolic else (),
            interpreted=min(owner.compile_state.rates, default=None),
            left=left_in(entry, backend),
            placement=entry.placement,
        )


def request_like(
    compiled: Compiled, entry: Entry, numbers: Sequence[Any], outputs: Iterable[int]
) -> Request:
    """For one tape, with all that may have brought about a fault in that executable."""
    plan, graph = compiled.plan, compiled.plan.lowered.graph
    devices = graph.device, tuple(graph.devices)
    profile = plan.varying, frozenset(outputs), frozenset[int]()
    return Request(
        entry.program, numbers, *profile, devices, left=plan.left, placement=entry.placement
    )


def note_failure(entry: Entry, error: BaseException, prefix: str = "") -> None:
    summary = _reason(error).partition("\n")[0]
    events.note("not compiled", f"graph {entry.number}: {prefix}{summary}", entry.cut_site)


def warn_of_failure(error: BaseException, entry: Entry, name: str, backend: Backend) -> None:
    if not isinstance(error, BackendUnavailable):
        outcome = "stays in its regions" if entry.schedule else "will be interpreted"
        message = f"backend {name!r} failed on a graph, which {outcome}: "
        warnings.warn(message + _reason(error), stacklevel=1)
    elif backend not in unavailable:
        unavailable.add(backend)
        warnings.warn(f"torch_lazy will interpret every graph: {error}", stacklevel=1)


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _devices(backend: Backend, ordinal: int) -> tuple[Device, tuple[Device, ...]]:
    device = topology.hardware_for(backend, ordinal)
    return device, tuple(Device(*each) for each in backend.compilation_devices(device))


def disk_key(entry: Entry, compiler: Compiler, variant: int | None) -> str | None:
    """Of the entry's own executable, or of one of its family's. None if nothing is stored."""
    backend, family = compiler.backend, entry.family
    if not serializes(backend) or config.print_passes:
        return None
    if family.compile_state.disk_key is None:
        template, devices = repr(family.template), repr(_devices(backend, entry.ordinal))
        if hardware.on_gpu and backend._serves_any_gpu:  # So that ranks share their compiles.
            template, devices = template.replace(f"index={entry.ordinal})", ")"), ""
        family.compile_state.disk_key = disk.key_for(
            {
                "graph": hashlib.sha256(template.encode()).hexdigest(),
                "devices": (config.device_type, devices),
                "backend": (compiler.name, type(backend).__qualname__, backend.cache_key()),
                "executor": family.executor_key,
                "threads, flags and passes": family.compile_state.setting[1:],
            }
        )
    if variant is not None:
        return f"{family.compile_state.disk_key}-sizes{variant}"
    # Only the distinct integers are spelled out: this is on the path of every new shape.
    distinct = {each: i for i, each in enumerate(dict.fromkeys(entry.integers))}
    integers = repr(([*distinct], [distinct[each] for each in entry.integers]))
    return f"{family.compile_state.disk_key}-{hashlib.sha256(integers.encode()).hexdigest()[:32]}"
