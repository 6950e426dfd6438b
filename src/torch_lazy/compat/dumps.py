"""Graphs as text, where `torch._lazy` shows them."""

import os
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from torch_lazy.graph.dot import digraph
from torch_lazy.graph.text import type_text
from torch_lazy.lowering.subprogram import Subprogram
from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.runtime.pending import graph_text, pending_for
from torch_lazy.trace import recorder
from torch_lazy.trace.run import Run
from torch_lazy.trace.storage.layout import Layout

_FORMATS = ("text", "backend", "dot")

_latest: list[Any] = []
"""The last cut's program, numbers and live slots."""


def of_tensors(tensors: Sequence[torch.Tensor], format: str) -> str:
    return graph_text(pending_for(tensors).subprogram, format)


def of_latest_cut(format: str = "backend") -> str:
    if not _latest:
        raise RuntimeError("no graph has been cut yet")
    program, numbers, slots = _latest
    live = [slot for slot in program.changed if slot in slots]
    return graph_text(Subprogram(program.instructions, program.layouts, numbers, live), format)


def observe_cut(entry: Entry, run: Run) -> None:
    _latest[:] = entry.program, run.numbers, set(run.live)
    path = os.environ.get("LTC_SAVE_TENSORS_FILE")
    if not path:
        return
    format = os.environ.get("LTC_SAVE_TENSORS_FMT", "text")
    if format not in _FORMATS:
        raise ValueError(f"LTC_SAVE_TENSORS_FMT is {format!r}; choose from {', '.join(_FORMATS)}")
    frames = reversed(traceback.extract_stack())
    stack = "".join(f"  {frame.name} ({frame.filename}:{frame.lineno})\n" for frame in frames)
    with open(path, "a", encoding="utf-8") as file:
        file.write(
            f"[graph {entry.number}]\nTensorsGraphInfo:\nPython Stacktrace:\n{stack}\n"
            f"## BEGIN_GRAPH\n{of_latest_cut(format)}\n## END_GRAPH\n\n"
        )


def write_record_cache(filename: str) -> None:
    """Each op that has been recorded, with an arrow to each of its cached signatures."""
    labels: list[str] = []
    edges = []
    for each in recorder.recorders:
        op = len(labels)
        labels += [str(each.operator.op)] * bool(each.signatures)
        for signature in list(each.signatures.values()):
            operands = [type_text(x) for x in signature.operands if isinstance(x, Layout)]
            edges.append((op, len(labels)))
            labels.append(
                f"({', '.join(operands)}) -> {', '.join(map(type_text, signature.results))}"
            )
    Path(filename).write_text(digraph(labels, edges), encoding="utf-8")
