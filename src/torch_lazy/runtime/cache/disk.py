"""Executables kept between processes, for backends that can serialise them.

An entry is its payload's SHA-256 digest and then the payload. Entries are code, so the folder must
be private to its user. They are disposable: any trouble costs a warning or a compile, no more.
"""

import contextlib
import functools
import hashlib
import os
import platform
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torch_lazy import system
from torch_lazy.config import PACKAGE_DIR, VERSION, config
from torch_lazy.memory import hardware

LIBRARY_SUFFIX = ".native"
_SUFFIX = ".executable"
_COST_SUFFIX = ".cost"
_DRAFT_SUFFIX = ".draft"
_MONTH = 30 * 24 * 3600
_LIFETIMES = {_COST_SUFFIX: _MONTH, LIBRARY_SUFFIX: _MONTH, _DRAFT_SUFFIX: 3600}
"""The seconds for which other files may go unused. An old draft's writer was killed."""
_DIGEST_BYTES = hashlib.sha256().digest_size


def key_for(parts: dict[str, Any]) -> str:
    everything = parts | _machine()
    if hardware.on_gpu:
        everything["gpu"] = torch.cuda.get_device_name(hardware.device)
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:32]


@functools.cache
def _machine() -> dict[str, Any]:
    # An entry pickles our classes, which can change in a checkout while the version does not.
    files = sorted(x for x in PACKAGE_DIR.rglob("*") if x.suffix in (".py", ".cpp"))
    source = hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()
    features = sorted(torch.cpu.get_capabilities().items())
    return {
        "versions": (VERSION, source, str(torch.__version__), sys.version, platform.libc_ver()),
        "processor": (platform.machine(), torch.backends.cpu.get_cpu_capability(), features),
    }


def load(key: str, suffix: str = _SUFFIX) -> bytes | None:
    try:
        path = _checked(config.cache_dir) / f"{key}{suffix}"
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by time of last use.
    digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


def store(key: str, payload: bytes, suffix: str = _SUFFIX, folder: Path | None = None) -> None:
    try:
        folder = folder or _folder()
        handle, draft = tempfile.mkstemp(_DRAFT_SUFFIX, dir=folder)
        try:
            with open(handle, "wb") as file:
                file.write(hashlib.sha256(payload).digest() + payload)
            os.replace(draft, folder / f"{key}{suffix}")
        finally:
            Path(draft).unlink(missing_ok=True)
        _evict()
    except OSError as error:
        reason = error.strerror or error  # Without the file's name, so that it is said once.
        message = f"torch_lazy cannot use its disk cache in {config.cache_dir}: {reason}"
        warnings.warn(message, stacklevel=1)


def load_cost(key: str) -> float:
    """The seconds that processes have spent interpreting a family, as far as they stored them."""
    return float(load(key, _COST_SUFFIX) or 0)


def store_cost(key: str, seconds: float) -> None:
    store(key, repr(seconds).encode(), _COST_SUFFIX)


@contextlib.contextmanager
def reserved(key: str) -> Iterator[None]:
    """Keep other processes from compiling this key meanwhile. A process's death releases it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # `store` will warn.
            path = _folder() / "lock"
            byte = int.from_bytes(hashlib.sha256(key.encode()).digest()[:4])
            handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, handle)
            system.lock_byte(handle, byte)
        yield


def sizes() -> list[int]:
    """Of each entry, in bytes."""
    return [status.st_size for status, _ in _files(_SUFFIX)]


def clear() -> None:
    """Remove the entries, and nothing else that the folder may hold."""
    for suffix in (_SUFFIX, *_LIFETIMES):
        for _, path in _files(suffix):
            path.unlink(missing_ok=True)


def refusal() -> str | None:
    """Why the folder is not used, if it exists and is not."""
    try:
        _checked(config.cache_dir)
    except PermissionError as error:
        return str(error)
    except FileNotFoundError:
        pass
    return None


def _folder() -> Path:
    config.cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    return _checked(config.cache_dir)


def _checked(folder: Path) -> Path:
    if not system.is_private(folder.stat()):
        raise PermissionError(
            f"others can write to {folder}, which would hold executable code; make it private "
            f"with chmod 700, or set torch_lazy.config.cache_dir"
        )
    return folder


def _files(suffix: str) -> list[tuple[os.stat_result, Path]]:
    found = []
    for path in config.cache_dir.glob(f"*{suffix}"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
            found.append((path.stat(), path))
    return found


def _evict() -> None:
    total = 0
    for status, path in sorted(_files(_SUFFIX), key=lambda entry: -entry[0].st_mtime_ns):
        if total + status.st_size > config.cache_bytes:
            path.unlink(missing_ok=True)
        else:
            total += status.st_size
    for suffix, seconds in _LIFETIMES.items():
        for status, path in _files(suffix):
            if status.st_mtime < time.time() - seconds:
                path.unlink(missing_ok=True)
