"""The user's source line for each op, without a look at the stack for ops that were seen before.

A tree holds every sequence of signatures that a tape has started with. Recording follows it, one
comparison an op, and looks for the line only at a signature that is new in its place. If the op and
the line are those of the latest branch there, only sizes have changed, and that branch is shared.
"""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy.config import PACKAGE_DIR
from torch_lazy.trace.block import Block

MAX_BRANCHES = 200_000
UNKNOWN = "<unknown>:0"


class Branch:
    """One op in the tree. Most have one successor, which is found without a dictionary."""

    __slots__ = ("latest", "line", "others", "shares", "signature")

    def __init__(self, signature: Any = None, line: str = UNKNOWN) -> None:
        self.signature = signature
        """The one that led here last."""
        self.line = line
        self.shares = 0
        """How many calls of other sizes have proved to be on this line. Two vouch for the rest."""
        self.latest: Branch | None = None
        """The successor that was taken last."""
        self.others: dict[Any, Branch] | None = None
        """By signature, all successors, if there are several. By block, its last op's branch."""

    def find(self, signature: Any) -> "Branch | None":
        if self.latest is not None and self.latest.signature is signature:
            return self.latest
        return self.others.get(signature) if self.others else None


@dataclass(frozen=True, slots=True)
class Lines:
    """The user's lines for a block's ops. None stands for the line that calls the block."""

    each: list[str | None]
    failing: list[tuple[int, str | None]]
    """For the ops that can fail on their data: the position of the first number, and the line."""


generated: dict[str, dict[int, str]] = {}
"""For each file of generated code: the user's lines that its own stand for."""

_PACKAGES = os.path.dirname(torch.__file__) + os.sep, f"{PACKAGE_DIR}{os.sep}"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_VALIDATOR = torch.distributions.distribution.__file__

_root = Branch()
_branches = 0


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return is_standard or file.startswith((*_PACKAGES, "<frozen ", "<eval_with_key>"))


def user_line() -> str:
    """The innermost caller outside PyTorch, torch_lazy and Python's library, as "file.py:LINE"."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_library(file := frame.f_code.co_filename):
        if file in generated and (line := generated[file].get(frame.f_lineno)):
            return line
        frame = frame.f_back
    return sys.intern(f"{frame.f_code.co_filename}:{frame.f_lineno}")


def is_validating() -> bool:
    """Whether `torch.distributions` is checking arguments, between here and the user's line."""
    frame: Any = sys._getframe(1)
    while frame is not None and is_library(file := frame.f_code.co_filename):
        if file == _VALIDATOR:
            return True
        frame = frame.f_back
    return False


def root() -> Branch:
    if _branches > MAX_BRANCHES:
        forget()
    return _root


def turn(branch: Branch, signature: Any, line: str | None = None) -> Branch:
    """Follow a successor, adding it if it is new."""
    global _branches
    found, latest = branch.find(signature), branch.latest
    if found is None:
        _branches += 1
        is_alike = latest is not None and latest.signature.operator is signature.operator
        line = line or (latest.line if latest and is_alike and latest.shares > 1 else user_line())
        if latest and is_alike and latest.line == line:
            found = latest
            latest.shares += 1
        else:
            found = Branch(signature, line)
        if latest or branch.others:
            _others_of(branch)[signature] = found
    found.signature, branch.latest = signature, found
    return found


def _others_of(branch: Branch) -> dict[Any, Branch]:
    if branch.others is None:
        branch.others = {branch.latest.signature: branch.latest} if branch.latest else {}
    return branch.others


def leap(branch: Branch, block: Block, lines: Lines) -> Branch:
    """Follow all of a block's ops."""
    if branch.others and (end := branch.others.get(block)):
        return end
    end, here = branch, user_line()
    for (signature, _), line in zip(block.steps, lines.each, strict=True):
        end = turn(end, signature, line or here)
    _others_of(branch)[block] = end
    return end


def lines_along(branch: Branch, signatures: Iterable[Any]) -> list[str]:
    lines = []
    for signature in signatures:
        branch = branch.find(signature) or Branch()
        lines.append(branch.line)
    return lines


@metrics.on_reset
def forget() -> None:
    global _root, _branches
    _root, _branches = Branch(), 0
