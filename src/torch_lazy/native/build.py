"""Compiling the C++ against the installed torch, and loading the result."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

from torch_lazy import system
from torch_lazy.config import PACKAGE_DIR

FLAGS = ["-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-access-control"]
FLAGS += ["-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS", "-fopenmp-simd"]

_SOURCES = PACKAGE_DIR / "native"
_TORCH = Path(torch.__file__).parent
_MODULE = "torch_lazy_native"

_running: set[int] = set()
"""The compilers' process groups."""
is_stopped = False


class BuildError(RuntimeError):
    pass


def key() -> str:
    """The compiler is no part of it, so a process without one takes what another has built."""
    files = sorted(x for x in _SOURCES.iterdir() if x.suffix in (".cpp", ".h"))
    versions = torch.__version__, torch.version.git_version, sys.version, platform.libc_ver()
    parts = [x.read_bytes() for x in files], FLAGS, versions, platform.machine()
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "g++")


def compile_library() -> bytes:
    system.require_linux("building it")
    # A `TemporaryDirectory` would be removed by the exit of a child that is forked meanwhile.
    folder = tempfile.mkdtemp()
    try:
        _compile(library := Path(folder, "library.so"))
        return library.read_bytes()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _compile(library: Path) -> None:
    includes = _TORCH / "include", sysconfig.get_path("include")
    command = [*compiler(), *FLAGS, *(f"-isystem{x}" for x in includes), f"{_SOURCES}/module.cpp"]
    command += ["-shared", f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    with subprocess.Popen(
        [*command, "-o", library],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=os.environ | {"TMPDIR": str(library.parent)},
        process_group=0,  # So that the compiler's children can be killed with it.
    ) as process:
        _running.add(process.pid)
        try:
            output = "" if is_stopped else process.communicate()[0]
        finally:
            system.kill_group(process.pid)
            _running.discard(process.pid)
    if process.returncode:
        cause = next((x for x in output.splitlines() if "error" in x), output[-500:])
        raise BuildError(f"{compiler()[0]} ended with status {process.returncode}: {cause}")


def load(library: bytes) -> ModuleType:
    """From a copy, which no other process can change while it is mapped."""
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        spec = importlib.util.spec_from_file_location(_MODULE, file.name)
        assert spec is not None
        return importlib.util.module_from_spec(spec)


def stop() -> None:
    """End the build, or the one that is about to start."""
    global is_stopped
    is_stopped = True
    for group in list(_running):
        system.kill_group(group)


system.at_fork(after_in_child=_running.clear)
