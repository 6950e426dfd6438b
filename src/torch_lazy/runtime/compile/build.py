"""Getting a graph's executable: from the disk, from a worker process, or by compiling here."""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy import metrics, worker
from torch_lazy._torch.modes import no_user_modes
from torch_lazy._torch.pickling import dumps
from torch_lazy.backends import settings
from torch_lazy.backends.base import Backend, Executable
from torch_lazy.backends.settings import Settings
from torch_lazy.lowering.plan import Plan, Request, make_plan
from torch_lazy.runtime.cache import disk
from torch_lazy.runtime.execute.runner import Compiled
from torch_lazy.runtime.execute.verdict import Verdict
from torch_lazy.runtime.hooks import Hooks
from torch_lazy.trace.program import Program

_Stored = tuple[Plan, list[bytes]]


@dataclass(frozen=True, slots=True)
class Compiler:
    """A backend as it was chosen when a graph was cut; the settings may have changed since."""

    name: str
    backend: Backend
    executor: Hooks
    factory: Callable[[], Backend] | None = None
    """Set if another process could compile in this one's place."""


class NotPortable(Exception):
    """A worker cannot do this compile."""


def load(key: str, program: Program, compiler: Compiler) -> Compiled | None:
    """What the disk has under this key. An entry that will not load is as good as none."""
    if (entry := disk.load(key)) is not None:
        with contextlib.suppress(Exception):
            data, passed, *fault = pickle.loads(entry)
            compiled = _revived(pickle.loads(data), program, compiler)
            compiled.origin = key, hashlib.sha256(data).digest()
            # A checked run gives the interpreter's bits, so each process must check the same runs.
            passed = set() if torch.are_deterministic_algorithms_enabled() else passed
            compiled.verdict = Verdict(passed, *fault)
            return compiled
    return None


def store_verdict(compiled: Compiled) -> None:
    """Add it to the executable's entry on the disk, unless another has taken its place."""
    if compiled.origin is None or (entry := disk.load(compiled.origin[0])) is None:
        return
    (key, digest), verdict = compiled.origin, compiled.verdict
    data = pickle.loads(entry)[0]
    if hashlib.sha256(data).digest() == digest:
        disk.store(key, _entry(data, verdict))


def _entry(data: bytes, verdict: Verdict) -> bytes:
    return pickle.dumps((data, verdict.passed, verdict.is_wrong, verdict.to_leave))


def obtain(request: Request, key: str | None, compiler: Compiler) -> Compiled:
    """Compile, unless another process that shares the cache has done so, or is about to."""
    if key is None:
        return _compile(request, None, compiler)
    with disk.reserved(key):
        found = load(key, request.program, compiler)
        if found is not None and found.serves(request) and not found.verdict.to_leave:
            metrics.increment("DiskCacheHit", len(found.plan.graphs))
            return found
        return _compile(request, key, compiler)


def _compile(request: Request, key: str | None, compiler: Compiler) -> Compiled:
    backend = compiler.backend
    if (data := _ask_worker(request, compiler)) is not None:
        compiled = _revived(pickle.loads(data), request.program, compiler)
        metrics.increment("BackendCompile", len(compiled.plan.graphs))
    else:
        with no_user_modes(), settings.compiling_under(_settings_of(request)):
            plan = make_plan(request, backend)
            executables = [_compile_graph(graph, compiler) for graph in plan.graphs]
            data = _serialized(plan, executables, backend) if key else None
        compiled = Compiled(compiler.name, backend, plan, executables, request.program)
    if key and data is not None:
        disk.store(key, _entry(data, compiled.verdict))
        compiled.origin = key, hashlib.sha256(data).digest()
    return compiled


def _settings_of(request: Request) -> Settings:
    (default_dtype,), (flags,) = request.program.default_dtypes, request.program.flags
    return Settings(torch.get_num_threads(), default_dtype, flags)


def _compile_graph(graph: Any, compiler: Compiler) -> Executable:
    executable = compiler.executor.compile(graph, compiler.backend)
    metrics.increment("BackendCompile")
    if not callable(executable):
        raise TypeError(f"backend {compiler.name!r} compiled to {executable!r}, not to a callable")
    return executable


def _serialized(plan: Plan, executables: list[Executable], backend: Backend) -> bytes | None:
    payloads = [backend.serialize(each) for each in executables]
    return None if None in payloads else dumps((plan, payloads))


def _revived(stored: _Stored, program: Program, compiler: Compiler) -> Compiled:
    plan, payloads = stored
    with no_user_modes():
        executables = list(map(compiler.backend.deserialize, payloads, plan.graphs))
    return Compiled(compiler.name, compiler.backend, plan, executables, program)


def _ask_worker(request: Request, compiler: Compiler) -> bytes | None:
    if worker.local.worker is None or compiler.factory is None:
        return None
    try:
        job = dumps(compiler.factory), dumps(request)
    except (pickle.PicklingError, AttributeError, TypeError):  # Such as a lambda.
        return None
    setting = compiler.backend.cache_key(), _settings_of(request)
    try:
        return worker.local.worker.call(dumps(functools.partial(_in_worker, *job, *setting)))
    except NotPortable:
        return None


@functools.cache
def _backend_from(factory: bytes) -> Backend:
    return pickle.loads(factory)()


def _in_worker(factory: bytes, pickled_request: bytes, cache_key: str, users: Settings) -> bytes:
    users.apply()
    try:
        # The backend or a custom op may exist only in the user's process.
        backend, request = _backend_from(factory), pickle.loads(pickled_request)
    except Exception as error:
        raise NotPortable from error
    if backend.cache_key() != cache_key:  # The user has configured it in code.
        raise NotPortable
    with no_user_modes():
        plan = make_plan(request, backend)
        data = _serialized(plan, [backend.compile(graph) for graph in plan.graphs], backend)
    if data is None:
        raise NotPortable
    return pickle.dumps(data)
