"""The most bytes that a device's tensors have taken, with results freed as the interpreter does.

A count looks at every buffer. So until a program asks, it is made at only a few of the cuts, and
their ops are not gone through.
"""

import collections
import weakref
from collections.abc import Collection

from torch_lazy.runtime import cuts
from torch_lazy.runtime.cache.graphs import Entry, Family
from torch_lazy.trace.program import Program
from torch_lazy.trace.run import Run
from torch_lazy.trace.storage.buffer import bytes_held
from torch_lazy.trace.tape import lock

_peaks: dict[int, int] = collections.defaultdict(int)
_counted: weakref.WeakSet[Family] = weakref.WeakSet()
_put_off: weakref.WeakKeyDictionary[Entry, tuple[int, set[int]]] = weakref.WeakKeyDictionary()
"""The bytes that were held when a graph started, and the slots that it kept."""
_is_watched = False


def install() -> None:
    cuts.observers.append(_count)


def update(ordinal: int, nbytes: int) -> int:
    _start_watching()
    _peaks[ordinal] = max(_peaks[ordinal], nbytes)
    return _peaks[ordinal]


def reset(ordinal: int, nbytes: int) -> None:
    _start_watching()
    _peaks[ordinal] = nbytes


def _start_watching() -> None:
    global _is_watched
    with lock:
        _is_watched = True
        while _put_off:
            entry, (held, live) = _put_off.popitem()
            _peaks[entry.ordinal] = max(_peaks[entry.ordinal], held + _growth(entry.program, live))


def _count(entry: Entry, run: Run) -> None:
    if _is_watched or entry.sightings == 2 or entry.family not in _counted:
        _counted.add(entry.family)
        program, live = entry.program, run.live
        # No buffer holds these inputs now.
        unheld = (x for x in program.inputs if x not in live or live[x].data is None)
        held = bytes_held(run.tape.device) + sum(program.layouts[x].nbytes for x in unheld)
        if _is_watched:
            held += _growth(program, live)
        else:
            _put_off[entry] = held, set(live)
        _peaks[entry.ordinal] = max(_peaks[entry.ordinal], held)


def _growth(program: Program, live: Collection[int]) -> int:
    layouts, now, most = program.layouts, 0, 0
    for each in program.instructions:
        now += sum([layouts[slot].nbytes for slot in each.results])
        most = max(most, now)
        now -= sum([layouts[slot].nbytes for slot in each.last_uses if slot not in live])
    return most
