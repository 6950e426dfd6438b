"""When a graph is compiled, compiled again, or left to the interpreter."""

from __future__ import annotations

import gc
import time
import weakref
from typing import TYPE_CHECKING

import torch

from torch_lazy.backends.base import Backend
from torch_lazy.config import config
from torch_lazy.runtime import journal
from torch_lazy.runtime.cache import Entry
from torch_lazy.runtime.compiled import Compiled
from torch_lazy.runtime.compiling import compile_entry
from torch_lazy.trace.tape import Tape

if TYPE_CHECKING:
    from torch_lazy.runtime.executor import GraphExecutor

MAX_COMPILES_PER_GRAPH = 8

unavailable: weakref.WeakSet[Backend] = weakref.WeakSet()


def compiled_form(
    entry: Entry, tape: Tape, backend: Backend, executor: GraphExecutor
) -> Compiled | None:
    """The compiled form for this tape, compiling one if that is due. None means: interpret."""
    if backend in unavailable or tape.done or tape.has_poisoned_input():
        return None
    if entry.program.default_dtypes != {torch.get_default_dtype()}:
        return None
    if entry.backend is not backend:
        entry.backend, entry.compiled = backend, None
        entry.compiles_left = MAX_COMPILES_PER_GRAPH
    if entry.compiled is not None and entry.compiled.fits(tape):
        return entry.compiled
    at_first_sight = config.compile == "blocking" or not backend.may_interpret
    if entry.sightings == 1 and not at_first_sight:
        return None
    # It has failed, or it changes too often, which is no reason to download a model.
    given_up = entry.compiles_left <= 0 and (entry.compiled is None or backend.may_interpret)
    if given_up and config.compile != "blocking":
        return None

    # Results that only young garbage holds must not become outputs, or what is compiled would
    # depend on when the collector last ran.
    gc.collect(1)
    if not entry.describes(tape):
        return None
    if entry.compiled is not None and entry.compiled.fits(tape):
        return entry.compiled
    change = entry.misfit = _change(entry, entry.compiled, tape) if entry.compiled else None
    if not entry.observe(tape) and change and not at_first_sight:
        journal.note("not compiled", *change)  # A constant that cannot become an input.
        return None

    entry.compiled = None
    start = time.perf_counter()
    with journal.span("compiling", entry.number):
        entry.compiled = compile_entry(entry, tape, backend, executor)
    seconds = time.perf_counter() - start
    journal.logger.info("graph %d took %.2f s to compile", entry.number, seconds)
    if change:
        journal.note("recompile", *change, seconds)
    else:
        entry.seconds += seconds
    entry.compiles_left -= 1
    return entry.compiled


def _change(entry: Entry, compiled: Compiled, tape: Tape) -> tuple[str, str]:
    """Why the compiled form does not fit this tape, and the line to blame."""
    positions, slots = compiled.misfits(tape)
    for each, line in zip(entry.program.instructions, entry.lines, strict=True):
        name = f"aten::{each.signature.operator.name}"
        for i, slot in enumerate(each.slots):
            if each.first_number + i in positions:
                what = "a scalar" if slot is None else "the offset of an operand"
                return f"graph {entry.number}: {what} of {name} changed", line
        if not slots.isdisjoint([*each.results, *each.written]):
            return f"graph {entry.number}: the result of {name} is now kept", line
    return f"graph {entry.number}: other results are kept", entry.cut_site
