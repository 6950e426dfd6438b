"""Executables kept between processes, for backends that can serialise them.

An entry is its payload's SHA-256 digest and then the payload. Entries are code, so the folder must
be private to its user. They are disposable: any trouble costs a warning or a compile, no more.
"""

import contextlib
import hashlib
import os
import platform
import tempfile
import warnings
from pathlib import Path

import torch

from torch_lazy.backends.base import Backend
from torch_lazy.config import VERSION, config
from torch_lazy.graph import Graph

MAX_BYTES = 2 << 30
_SUFFIX = ".executable"
_DIGEST_BYTES = hashlib.sha256().digest_size


def key_for(graph: Graph, backend: Backend, executor_key: str) -> str:
    parts = {
        "graph": str(graph),
        "strides": graph.input_strides,
        "devices": (graph.device, graph.devices),
        "default dtype": torch.get_default_dtype(),
        "backend": (config.backend, type(backend).__qualname__, backend.cache_key()),
        "executor": executor_key,
        "versions": (VERSION, str(torch.__version__)),
        "processor": (platform.machine(), sorted(torch.cpu.get_capabilities().items())),
    }
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def load(key: str) -> bytes | None:
    try:
        path = _folder() / f"{key}{_SUFFIX}"
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # Eviction goes by time of last use.
    digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


def store(key: str, payload: bytes) -> None:
    try:
        folder = _folder()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, key)
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.chmod(0o600)
            draft.replace(folder / f"{key}{_SUFFIX}")
        _evict(folder)
    except OSError as error:
        warnings.warn(f"torch_lazy cannot use its disk cache: {error}", stacklevel=1)


def _folder() -> Path:
    folder = config.cache_dir
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(
            f"others can write to {folder}, which would hold executable code; make it private "
            f"with chmod 700, or set torch_lazy.config.cache_dir"
        )
    return folder


def _evict(folder: Path) -> None:
    entries = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
            entries.append((path.stat(), path))
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
