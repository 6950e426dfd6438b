"""The user's source line for each op, without a look at the stack for ops that were seen before.

A tree holds every sequence of signatures that a tape has started with. Recording follows it, one
dictionary lookup an op, and notes the line only where it has to add a branch.
"""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

from torch_lazy import metrics

MAX_BRANCHES = 200_000
UNKNOWN = "<unknown>:0"

Branch: TypeAlias = dict[Any, Any]
"""From a signature to the next branch, and from None to the line of the op that led here."""

_PACKAGES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

_root: Branch = {None: UNKNOWN}
_branches = 0


@functools.lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return is_standard or file.startswith((*_PACKAGES, "<frozen "))


def user_line() -> str:
    """The innermost caller outside PyTorch, torch_lazy and Python's library, as "file.py:LINE"."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return sys.intern(f"{frame.f_code.co_filename}:{frame.f_lineno}")


def root() -> Branch:
    if _branches > MAX_BRANCHES:
        forget()
    return _root


def grow(branch: Branch, signature: Any) -> Branch:
    global _branches
    _branches += 1
    new = branch[signature] = {None: user_line()}
    return new


def lines_along(branch: Branch, signatures: Iterable[Any]) -> list[str]:
    lines = []
    for signature in signatures:
        branch = branch.get(signature) or {None: UNKNOWN}
        lines.append(branch[None])
    return lines


@metrics.on_reset
def forget() -> None:
    global _root, _branches
    _root, _branches = {None: UNKNOWN}, 0
