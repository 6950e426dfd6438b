"""Sending a step's loss and its error flag to the host as soon as they exist.

Both are known when the forward pass ends, so a read of them need not wait for the rest.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_lazy.memory import mirrors

HOOK = "send_early"
MAX_RESULTS = 8
MIN_LINES_AFTER = 32
"""With less of the code left to run, a plain read is as quick."""

_KERNEL = re.compile(r"^def (triton_\w+)\((.*)\):$", re.MULTILINE)
_BUFFER = re.compile(r"buf\d+")
_ONLY_LOOK = ("assert_size_stride", "assert_alignment")


def with_early_sends(source: str, positions: Sequence[int]) -> str:
    """Generated code that calls `HOOK(position, result)` after the last write to each result."""
    if not positions:
        return source
    calls = [x for x in ast.walk(ast.parse(source)) if getattr(x, "name", None) == "call"]
    if len(calls) != 1:
        return source
    *statements, end = _flattened(calls[0].body)  # type: ignore[attr-defined]
    if not (isinstance(end, ast.Return) and isinstance(end.value, ast.Tuple)):
        return source
    parameters = {name: names.split(", ") for name, names in _KERNEL.findall(source)}
    uses = [_use_in(each, parameters) for each in statements]
    lines = source.split("\n")
    for position in positions[-MAX_RESULTS:]:
        result = end.value.elts[position]
        names = _with_aliases(_buffers_in(result), [aliases for aliases, _ in uses])
        writes = (i for i, (aliases, written) in enumerate(uses) if names & (aliases | written))
        last = max(writes, default=len(uses))
        if last + MIN_LINES_AFTER < len(uses):
            indent, line = " " * statements[last].col_offset, statements[last].end_lineno or 0
            lines[line - 1] += f"\n{indent}{HOOK}({position}, {ast.unparse(result)})"
    return "\n".join(lines)


def _flattened(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for each in body:
        yield from _flattened(each.body) if isinstance(each, ast.With) else [each]


def _buffers_in(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and _BUFFER.fullmatch(x.id)}


def _use_in(statement: ast.stmt, parameters: dict[str, list[str]]) -> tuple[set[str], set[str]]:
    """The buffers that it may put on one memory, and those that it may write."""
    if isinstance(statement, ast.Delete):
        return set(), set()
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call):
        return _buffers_in(statement), set()
    name = ast.unparse(call.func).removesuffix(".run")
    if name in parameters:
        pairs = zip(parameters[name], call.args, strict=False)
        written = (_buffers_in(x) for parameter, x in pairs if not parameter.startswith("in_ptr"))
        return set(), set().union(*written)
    return set(), set() if name in _ONLY_LOOK else _buffers_in(statement)


def _with_aliases(names: set[str], groups: list[set[str]]) -> set[str]:
    while more := [each for each in groups if each & names and not each <= names]:
        names = names.union(*more)
    return names


class EarlyResults:
    """One executable's. Its first run is never captured, so that one pins the memory."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[torch.Tensor, Any]] = {}

    def send(self, position: int, result: torch.Tensor) -> None:
        if position not in self._copies:
            with torch.inference_mode(False):
                copy = torch.empty(result.shape, dtype=result.dtype, device="cpu").pin_memory()
            # A CUDA graph records an external event in each replay.
            self._copies[position] = copy, torch.cuda.Event(external=True)
        copy, ready = self._copies[position]
        copy.copy_(result, non_blocking=True)
        ready.record()

    def offer(self, outputs: Sequence[torch.Tensor]) -> None:
        for position, (copy, ready) in self._copies.items():
            mirrors.note_result(outputs[position], copy, ready)
