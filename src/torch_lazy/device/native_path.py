"""When the native path is built, and which kernels it replaces.

It works on Python's own tape, so it can take over or step aside between any two ops.
"""

import atexit
import contextlib
import shutil
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

import torch

from torch_lazy import metrics, native
from torch_lazy._torch import autocast, dispatch, flags
from torch_lazy.backends import topology
from torch_lazy.config import NATIVE_CHOICES, config, require_choice, set_check
from torch_lazy.native import build
from torch_lazy.runtime.cache import disk
from torch_lazy.runtime.execute import interpreter
from torch_lazy.trace.device_state import states
from torch_lazy.trace.ops.operator import Kind, operator_for
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.program import Instruction
from torch_lazy.trace.source_lines import Branch
from torch_lazy.trace.storage.buffer import Buffer
from torch_lazy.trace.storage.layout import Layout
from torch_lazy.trace.tape import Tape, lock

_OPERANDS = Kind.TENSOR, Kind.TENSOR_LIST, Kind.SCALAR
_FAILURES = OSError, ImportError, build.BuildError
_EXIT_SECONDS = 1.0

_kernels: list[tuple[str, str, str]] = []
"""The kernels that have native twins: the overload, the dispatch key, and the twin's kind."""
_builder: threading.Thread | None = None
_is_in_use = _has_tried = False


def replaces(name: str, key: str, kind: str) -> None:
    """Note a registered kernel's twin. `native/module.cpp` lists the kinds."""
    _kernels.append((name, key, kind))
    if native.is_on:
        native.library.set_kernel(name, key, kind, True)


def install() -> None:
    topology.before_first_use.append(_start)
    set_check("native", _change)
    atexit.register(_abandon)


def wait() -> None:
    """For a build in the background."""
    if _builder is not None:
        _builder.join()


def copy_library_to(cache_dir: Path) -> None:
    """For processes whose cache is otherwise empty. If it cannot be built, they will say why."""
    if config.native != "off":
        with contextlib.suppress(*_FAILURES):
            disk.store(build.key(), _obtained(), disk.LIBRARY_SUFFIX, cache_dir)


def _start() -> None:
    global _is_in_use
    _follow(config.native)
    _is_in_use = True


def _change(setting: str) -> None:
    require_choice("native", setting, NATIVE_CHOICES)
    if _is_in_use:
        _follow(setting)


def _follow(setting: str) -> None:
    global _builder, _has_tried
    if setting == "on":
        wait()
        try:
            _load()
        except _FAILURES as error:
            raise RuntimeError(f"config.native is 'on', but {_no_library(error)}") from error
    elif setting == "auto" and not _has_tried:
        _has_tried = True
        if _stored() or not shutil.which(build.compiler()[0]):
            _try_to_load()
        else:
            _builder = threading.Thread(target=_in_background, name="native build", daemon=True)
            _builder.start()
    _switch(setting != "off" and native.library is not None)


def _in_background() -> None:
    _try_to_load()
    _switch(config.native != "off" and native.library is not None)


def _try_to_load() -> None:
    try:
        _load()
    except _FAILURES as error:
        if not build.is_stopped:
            advice = "set torch_lazy.config.native = 'off' to silence this"
            message = f"torch_lazy records in Python, since {_no_library(error)}; {advice}"
            warnings.warn(message, stacklevel=1)


def _no_library(error: Exception) -> str:
    return f"its native path cannot be built or loaded: {error}"


def _stored() -> bytes | None:
    return disk.load(build.key(), disk.LIBRARY_SUFFIX)


def _load() -> None:
    if native.library is None:
        _connect(build.load(_obtained()))


def _obtained() -> bytes:
    if (library := _stored()) is None:
        with disk.reserved(build.key()):
            library = _stored() or _built()
    return library


def _built() -> bytes:
    if not shutil.which(name := build.compiler()[0]):
        raise build.BuildError(f"there is no C++ compiler {name!r}; install g++ or name one in CXX")
    print(f"torch_lazy: building its native path, once, into {config.cache_dir}", file=sys.stderr)
    library = build.compile_library()
    build.load(library)  # One that cannot be loaded must not be kept.
    disk.store(build.key(), library, disk.LIBRARY_SUFFIX)
    return library


class _BufferOnDemand:
    """`lazy_buffer` for a storage that has none of its own yet."""

    def __get__(self, storage: Any, owner: Any = None) -> Any:
        if storage is not None and storage.device.type == "lazy":
            with lock:
                native.library.give_buffer_to(storage)
            if "lazy_buffer" in vars(storage):
                return vars(storage)["lazy_buffer"]
        raise AttributeError("lazy_buffer")


def _operand_positions(name: str) -> int:
    parameters = operator_for(dispatch.op_named(name)).parameters
    return sum(1 << i for i, each in enumerate(parameters) if each.kind in _OPERANDS)


def _connect(library: Any) -> None:
    types = Branch, Buffer, Instruction, Layout, Signature, Tape, metrics.Counter
    functions = interpreter.describe, interpreter.run_instruction, interpreter.store
    library.connect({
        **{each.__name__: each for each in (*types, *functions)},
        "autocast_state": autocast.state, "flags": vars(flags), "lock": lock, "states": states,
        "operand_positions": _operand_positions,
    })  # fmt: skip
    torch.UntypedStorage.lazy_buffer = _BufferOnDemand()  # type: ignore[attr-defined]
    native.library = library


def _switch(is_on: bool) -> None:
    if is_on != native.is_on:
        native.is_on = is_on
        for each in _kernels:
            native.library.set_kernel(*each, is_on)


def _abandon() -> None:
    if _builder is not None:
        build.stop()
        _builder.join(_EXIT_SECONDS)
