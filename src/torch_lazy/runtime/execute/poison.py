"""Which ops to skip once one has failed.

Eager would have stopped at the failing op, but we have already returned from the calls after it.
Those that do not depend on it run. Those that do are skipped, and their new results poisoned. A
buffer that loses one write loses all its writes after the failure, so an optimizer's update
happens whole or not at all.
"""

from torch_lazy.runtime.execute.out_of_memory import is_out_of_memory
from torch_lazy.trace.ops.op_tables import UNINITIALISED
from torch_lazy.trace.program import Instruction, Program
from torch_lazy.trace.run import Run
from torch_lazy.trace.storage.buffer import Failure

_OVERWRITES = frozenset({"copy", "fill", "zero"})


def first_affected(program: Program, run: Run) -> int | None:
    """The first instruction that a failure in an earlier tape may cause to be skipped."""
    if not run.has_poisoned_input():
        return None
    if run.errors.unraised:  # Eager would not have got as far as this tape.
        return run.done
    poisoned = {slot for slot, value in run.values.items() if isinstance(value, Failure)}
    rest = range(run.done, len(program.instructions))
    return next((i for i in rest if not poisoned.isdisjoint(program.instructions[i].slots)), None)


def after_old_failures(program: Program, run: Run) -> dict[int, Failure]:
    """The instructions to skip, by index, from the current one on."""
    known = run.errors.stale
    stale = {slot: known[buffer] for slot, buffer in run.live.items() if buffer in known}
    return _plan(program, run, run.done, stale)


def after_failure(program: Program, run: Run, failure: Failure) -> dict[int, Failure]:
    """The instructions to skip, by index, now that the current one has failed."""
    written = program.instructions[run.done].written
    if is_out_of_memory(failure.error()):
        # It can strike half way through the gradients, and no weight must then be updated.
        rest = program.instructions[run.done :]
        written = [slot for each in rest for slot in each.written if slot in run.values]
    return _plan(program, run, run.done + 1, dict.fromkeys(written, failure))


def skip(instruction: Instruction, run: Run, failure: Failure) -> Failure | None:
    """Poison the instruction's new results. Gives `failure` if a sound buffer lost a write."""
    run.values.update(dict.fromkeys(instruction.results, failure))
    sound = [slot for slot in instruction.written if not isinstance(run.values[slot], Failure)]
    for slot in sound:
        if buffer := run.live.get(slot):
            run.errors.stale[buffer] = failure
    return failure if sound else None


def _plan(program: Program, run: Run, start: int, stale: dict[int, Failure]) -> dict[int, Failure]:
    poisoned = {slot: value for slot, value in run.values.items() if isinstance(value, Failure)}
    existing = run.values.keys() - poisoned.keys()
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
