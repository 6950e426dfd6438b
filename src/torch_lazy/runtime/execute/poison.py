"""Which ops to skip once one has failed.

Eager would have stopped at the failing op, but we have already returned from the calls after it.
Those that do not depend on it run. Those that do are skipped, and their new results poisoned. A
buffer that loses one write loses all its writes after the failure, so an optimizer's update
happens whole or not at all.
"""

from torch_lazy.runtime.execute.out_of_memory import is_out_of_memory
from torch_lazy.trace.ops.op_tables import UNINITIALISED
from torch_lazy.trace.program import Instruction, Program
from torch_lazy.trace.storage.buffer import Failure
from torch_lazy.trace.tape import Tape

_OVERWRITES = frozenset({"copy", "fill", "zero"})


def first_affected(program: Program, tape: Tape) -> int | None:
    """The first instruction that a failure in an earlier tape may cause to be skipped."""
    if not tape.has_poisoned_input():
        return None
    if tape.unraised:  # Eager would not have got as far as this tape.
        return tape.done
    poisoned = {slot for slot, value in tape.values.items() if isinstance(value, Failure)}
    rest = range(tape.done, len(program.instructions))
    return next((i for i in rest if not poisoned.isdisjoint(program.instructions[i].slots)), None)


def after_old_failures(program: Program, tape: Tape) -> dict[int, Failure]:
    """The instructions to skip, by index, from the current one on."""
    stale = {buffer.slot: failure for buffer, failure in tape.stale.items() if buffer.slot >= 0}
    return _plan(program, tape, tape.done, stale)


def after_failure(program: Program, tape: Tape, failure: Failure) -> dict[int, Failure]:
    """The instructions to skip, by index, now that the current one has failed."""
    written = program.instructions[tape.done].written
    if is_out_of_memory(failure.error()):
        # It can strike half way through the gradients, and no weight must then be updated.
        rest = program.instructions[tape.done :]
        written = [slot for each in rest for slot in each.written if slot in tape.values]
    return _plan(program, tape, tape.done + 1, dict.fromkeys(written, failure))


def skip(instruction: Instruction, tape: Tape, failure: Failure) -> Failure | None:
    """Poison the instruction's new results. Gives `failure` if a sound buffer lost a write."""
    tape.values.update(dict.fromkeys(instruction.results, failure))
    sound = [slot for slot in instruction.written if not isinstance(tape.values[slot], Failure)]
    for slot in sound:
        if buffer := tape.buffers[slot]():
            tape.stale[buffer] = failure
    return failure if sound else None


def _plan(
    program: Program, tape: Tape, start: int, stale: dict[int, Failure]
) -> dict[int, Failure]:
    poisoned = {slot: value for slot, value in tape.values.items() if isinstance(value, Failure)}
    existing = tape.values.keys() - poisoned.keys()
    frozen = dict(stale)
    while True:
        count = len(frozen)
        skipped = _follow(program, start, poisoned | stale, set(existing), frozen)
        if len(frozen) == count:
            return skipped


def _follow(
    program: Program,
    start: int,
    unusable: dict[int, Failure],
    atomic: set[int],
    frozen: dict[int, Failure],
) -> dict[int, Failure]:
    """Follow failures forward, through `unusable` operands and changes to `frozen` buffers.

    An `atomic` buffer that loses a write is added to `frozen`. A fresh allocation is atomic until
    it is filled, so that it ends up poisoned instead of holding garbage.
    """
    skipped = {}
    unfilled = set()
    for index in range(start, len(program.instructions)):
        instruction = program.instructions[index]
        changed = [*instruction.results, *instruction.written]
        replaced = _replaced_slot(program, instruction)
        reads = instruction.slots if replaced is None else instruction.slots[1:]
        causes = [unusable[slot] for slot in reads if slot in unusable]
        causes += [frozen[slot] for slot in changed if slot in frozen]
        if causes:
            skipped[index] = causes[0]
            for slot in changed:
                unusable[slot] = causes[0]
                if slot in atomic or slot in unfilled:
                    frozen.setdefault(slot, causes[0])
        elif replaced is not None:
            unusable.pop(replaced, None)
            unfilled.discard(replaced)
        elif instruction.signature.operator.family in UNINITIALISED:
            unfilled.update(instruction.results)
    return skipped


def _replaced_slot(program: Program, instruction: Instruction) -> int | None:
    """The buffer that the instruction overwrites whole, without reading it."""
    signature = instruction.signature
    if signature.operator.family not in _OVERWRITES or signature.written != [0]:
        return None
    slot: int = instruction.slots[0]
    view = signature.operands[0]
    return slot if view.dense and view.nbytes == program.layouts[slot].nbytes else None
