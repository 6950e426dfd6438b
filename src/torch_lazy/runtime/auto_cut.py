"""Where to cut a tape that nothing else cuts.

A tape that holds a whole number of a loop's iterations ends where it began, so the next one is the
same graph. The places follow from the ops alone, not from time or the garbage collector.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch_lazy.trace import tape as tapes
from torch_lazy.trace.tape import Tape

LOOP_LENGTH = 3000
"""About 1,000 ops. Once a loop has been found, a short graph of it compiles sooner."""

PATIENCE = 4
"""A tape without a loop may grow to this many times its limit, in case the loop is that long."""


@dataclass(slots=True)
class Countdown:
    ops: int
    """Until the cut."""
    counted: int
    """How much of the tape that takes into account."""
    next_limit: int


def next_limit(tape: Tape) -> int | None:
    """For a tape over its limit: None to go on, or else cut, and give the next tape this limit."""
    hints = tape.hints
    if hints.countdown is None:
        entries = dict(tape.ops())
        ops = entries.values()
        period = _period(ops)
        is_heavy = hints.uploaded > tapes.MAX_UPLOADED_BYTES
        may_grow = not is_heavy and tape.limit > 0 and tape.length <= PATIENCE * tapes.MAX_LENGTH
        if period is None and may_grow:
            tape.limit *= 2
            return None
        # Sizes may change from one iteration to the next.
        period = period or _period(getattr(each, "operator", each) for each in ops)
        if period is None:
            return tapes.MAX_LENGTH
        two_iterations = 2 * (tape.length - [*entries][-period])
        limit = max(min(LOOP_LENGTH, tapes.MAX_LENGTH), two_iterations)
        hints.countdown = Countdown(-len(ops) % period, tape.length, limit)
    countdown: Countdown = hints.countdown
    countdown.ops -= len([*tape.ops(countdown.counted)])
    countdown.counted = tape.length
    return countdown.next_limit if countdown.ops <= 0 else None


def _period(ops: Iterable[Any]) -> int | None:
    """The least distance at which the second half has occurred before."""
    letters: dict[Any, str] = {}
    text = "".join([letters.get(op) or letters.setdefault(op, chr(len(letters))) for op in ops])
    half = len(text) // 2
    earlier = text.rfind(text[-half:], 0, -1) if half else -1
    return None if earlier < 0 else len(text) - half - earlier
