"""Where to divide a sequence of ops, so that few distinct pieces make it up.

The places in a repeat do not depend on how often it repeats, so a deeper model has the same pieces.
"""

import collections
import itertools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

from torch_lazy.trace.program import Instruction
from torch_lazy.trace.storage.layout import Layout

MIN_OPS = 16
"""Calling an executable costs about as much as interpreting this many."""

MAX_OPS = 160
"""Inductor takes about 5 s for this many, so even a short script finishes some compiles."""

MIN_SAVED = 48
"""Compiling fewer ops than this costs less than starting another compile."""

_CANDIDATES = 16
_NEAR = 16


def piece_ends(instructions: Sequence[Instruction], layouts: Sequence[Layout]) -> list[int]:
    signatures = [each.signature for each in instructions]
    return _ends(signatures, _traffic(instructions, layouts), 0, len(signatures))


def _traffic(instructions: Sequence[Instruction], layouts: Sequence[Layout]) -> list[int]:
    """Before each op: the bytes that have just been made and are about to be read.

    A division there has to store them, where a compiler might have fused the two ops.
    """
    changes = [0] * (len(instructions) + 2)
    made_at: dict[int, int] = {}
    for position, each in enumerate(instructions):
        for slot in each.slots:
            if position - made_at.get(slot, -math.inf) <= _NEAR:
                changes[made_at[slot] + 1] += layouts[slot].nbytes
                changes[position + 1] -= layouts[slot].nbytes
        made_at.update(dict.fromkeys([*each.results, *each.written], position))
    return list(itertools.accumulate(changes))


def _ends(ops: list[Any], traffic: list[int], start: int, end: int) -> list[int]:
    period, runs = _best_repeats(ops[start:end])
    unit = period * math.ceil(MIN_OPS / period)
    ends, done = [], start
    for first, last in runs:
        first, last = max(start + first, done), start + last
        length = (last - first) // period * period
        if length < unit + period:
            continue
        phases = range(first, last - length + 1)
        first = min(phases, key=lambda phase: traffic[phase + period])
        ends += _ends(ops, traffic, done, first) if done < first else []
        inner = _ends(ops, traffic, first, first + unit)
        ends += [each + k * unit for k in range(length // unit) for each in inner]
        ends += [first + length] if length % unit else []
        done = first + length
    if done == start:
        return _even_ends(traffic, start, end)
    return ends + (_ends(ops, traffic, done, end) if done < end else [])


def _even_ends(traffic: list[int], start: int, end: int) -> list[int]:
    count = math.ceil((end - start) / MAX_OPS)
    marks = (start + (end - start) * k // count for k in range(1, count))
    return [*(min(range(x - _NEAR, x + _NEAR), key=traffic.__getitem__) for x in marks), end]


def _best_repeats(ops: list[Any]) -> tuple[int, list[tuple[int, int]]]:
    """The period that saves the most ops, and the start and end of each run that has it."""
    best: tuple[int, int, list[tuple[int, int]]] = 0, 1, []
    for period in sorted(_likely_periods(ops)):
        agree = bytes(map(operator.is_, ops, ops[period:]))
        spans = [x.span() for x in re.finditer(b"\1{%d,}" % max(period, MIN_SAVED), agree)]
        saved = sum((last - first) // period * period for first, last in spans)
        if saved > best[0]:
            best = saved, period, [(first, last + period) for first, last in spans]
    return best[1:]


def _likely_periods(ops: list[Any]) -> list[int]:
    """The commonest distances from an op to one of its next few occurrences."""
    places = collections.defaultdict(list)
    for position, op in enumerate(ops):
        places[op].append(position)
    votes: collections.Counter[int] = collections.Counter()
    for own, step in itertools.product(places.values(), (1, 2, 3, 4)):
        votes.update(map(operator.sub, own[step:], own))
    return [period for period, _ in votes.most_common(_CANDIDATES)]
