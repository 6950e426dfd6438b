"""The most bytes that a device's tensors have taken, with results freed as the interpreter does.

A count looks at every buffer. So until a program asks, it is made at only a few of the cuts.
"""

import collections
import weakref

from torch_lazy.runtime import cuts
from torch_lazy.runtime.cache.graphs import Entry, Family
from torch_lazy.trace.program import Program
from torch_lazy.trace.run import Run
from torch_lazy.trace.storage.buffer import bytes_held

_peaks: dict[int, int] = collections.defaultdict(int)
_counted: weakref.WeakSet[Family] = weakref.WeakSet()
_is_watched = False


def install() -> None:
    cuts.observers.append(_count)


def update(ordinal: int, nbytes: int) -> int:
    reset(ordinal, max(_peaks[ordinal], nbytes))
    return _peaks[ordinal]


def reset(ordinal: int, nbytes: int) -> None:
    global _is_watched
    _peaks[ordinal], _is_watched = nbytes, True


def _count(entry: Entry, run: Run) -> None:
    if _is_watched or entry.sightings == 2 or entry.family not in _counted:
        _counted.add(entry.family)
        program, live = entry.program, run.live
        # No buffer holds these inputs now.
        unheld = (x for x in program.inputs if x not in live or live[x].data is None)
        held = bytes_held(run.tape.device) + sum(program.layouts[x].nbytes for x in unheld)
        _peaks[entry.ordinal] = max(_peaks[entry.ordinal], held + _growth(program, run))


def _growth(program: Program, run: Run) -> int:
    layouts, now, most = program.layouts, 0, 0
    for each in program.instructions:
        now += sum([layouts[slot].nbytes for slot in each.results])
        most = max(most, now)
        now -= sum([layouts[slot].nbytes for slot in each.last_uses if slot not in run.live])
    return most
