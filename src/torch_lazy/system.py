"""The calls that only Linux is sure to have, and what stands in for each elsewhere."""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import signal
import sys
from collections.abc import Callable

IS_LINUX = sys.platform == "linux"
HUGE_PAGE_BYTES = 2 << 20

_IS_WINDOWS = sys.platform == "win32"

if not _IS_WINDOWS:
    import fcntl


def require_linux(what: str) -> None:
    if not IS_LINUX:
        raise OSError(f"{what} needs Linux, and this is {sys.platform}")


def at_fork(**handlers: Callable[[], object]) -> None:
    if not _IS_WINDOWS:
        os.register_at_fork(**handlers)


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if IS_LINUX else os.cpu_count() or 1


def memory_bytes() -> int:
    return sys.maxsize if _IS_WINDOWS else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def could_allocate(nbytes: int) -> bool:
    """No page is touched, yet every limit applies."""
    try:
        mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY).close()
    except OSError:
        return False
    return True


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    start = address + -address % HUGE_PAGE_BYTES
    length = (address + nbytes - start) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
    if IS_LINUX and length > 0:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def trim_heap() -> None:
    """Hand back the free pages inside malloc's heap, which stays as large as it has ever been."""
    if IS_LINUX and platform.libc_ver()[0] == "glibc":
        _libc().malloc_trim(0)


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to the file. A status cannot tell on Windows."""
    return not _IS_WINDOWS and status.st_uid == os.getuid() and not status.st_mode & 0o022


def lock_byte(file: int, position: int) -> None:
    """Wait for it. Closing the file, or this process's death, releases it."""
    if not _IS_WINDOWS:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, position)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
