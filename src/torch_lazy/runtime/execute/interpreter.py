"""Runs a tape as it was recorded, with PyTorch's own kernels."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from torch_lazy import native
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.runtime.execute import poison
from torch_lazy.runtime.execute.backend_data import evict
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.program import Instruction, Program
from torch_lazy.trace.run import Run
from torch_lazy.trace.source_lines import user_line
from torch_lazy.trace.storage.buffer import Failure
from torch_lazy.trace.storage.layout import HOST, Layout


def interpret(
    program: Program, run: Run, interrupt: HeldInterrupt, end: int | None = None
) -> Failure | None:
    """Finish the run, and give its first failure.

    It returns early after an interrupt, or at instruction `end`, unless an op has failed by then.
    With an `end`, no input may be poisoned.
    """
    instructions = program.instructions
    if end is None:
        run.for_write(program.changed)
        affected = poison.first_affected(program, run)
    else:
        written = (slot for each in instructions[run.done : end] for slot in each.written)
        run.for_write(written)
        affected = None
    first: Failure | None = None
    failure: Failure | None
    skipped: dict[int, Failure] = {}
    run_plainly = native.library.run_plainly if native.is_on else _run_plainly
    while run.done < len(instructions):
        if run.done == affected:
            skipped = poison.after_old_failures(program, run) | skipped
        try:
            if first is None and affected is None:
                run_plainly(program, run, interrupt.arrived, end or len(instructions))
                if run.done < len(instructions):
                    return None
                break
            if run.done not in skipped:
                run_plainly(program, run, [], run.done + 1)
                continue
        except Exception as error:
            failure = _failure(error, instructions[run.done], run)
            evict(run.for_write(program.changed), program.layouts)  # It now runs to the end.
            poison.skip(instructions[run.done], run, failure)
            skipped = poison.after_failure(program, run, failure) | skipped
        else:
            # A write that silently did not happen would be a wrong answer.
            failure = poison.skip(instructions[run.done], run, skipped[run.done])
        if failure is not None:
            first = first or failure
            run.errors.unraised.setdefault(failure.thread, failure)
        _move_on(instructions[run.done], run)
    if run.tape.hints.step_site:  # The optimizer has skipped its update, so the next can go ahead.
        run.errors.stale.clear()
    run.settle()
    return first


def _run_plainly(program: Program, run: Run, arrived: list[Any], end: int) -> None:
    """Up to instruction `end`, or until a signal has arrived. An error leaves `done` at its op."""
    while run.done < end and not arrived:
        instruction = program.instructions[run.done]
        run_instruction(instruction, program.layouts, run.values, run.numbers)
        _move_on(instruction, run)


def _move_on(instruction: Instruction, run: Run) -> None:
    run.done += 1
    for slot in instruction.last_uses:
        if slot not in run.live:
            del run.values[slot]


def describe(signature: Signature) -> tuple[Any, ...] | None:
    """For `native/interpreter.h`: the op, the default dtype, the constants, and the gaps.

    None if the call needs more than the dispatcher, plain views and one tensor for each return.
    """
    operator, operands = signature.operator, filter(None, signature.operands)
    if any(x.conj or x.neg if isinstance(x, Layout) else x.as_tensor for x in operands):
        return None
    if operator.is_wrapped or operator.returns_lists:
        return None
    spans = ((i, x if isinstance(x, slice) else slice(x, x + 1)) for i, x in signature.places)
    gaps = [(position, span.start, span.stop) for position, span in spans]
    return operator.op.name(), signature.default_dtype, signature.arguments, gaps


def run_instruction(
    instruction: Instruction, layouts: Sequence[Layout], values: dict[int, Any], numbers: Any
) -> None:
    signature = instruction.signature
    returned = call(signature, operands_of(instruction, layouts, values, numbers))
    store(signature.returns, returned, values, instruction.results.start)


def operands_of(
    instruction: Instruction, layouts: Sequence[Layout], values: dict[int, Any], numbers: Any
) -> list[Any]:
    operands = []
    position = instruction.first_number
    for operand, slot in zip(instruction.signature.operands, instruction.slots, strict=True):
        if slot is None:
            value = numbers[position]
            if operand is not None and operand.as_tensor:
                value = torch.tensor(value, dtype=operand.as_tensor, device=HOST)
        else:
            value = values[slot]
            if operand is not layouts[slot]:
                if value.__class__ is Failure:  # It is about to be overwritten whole.
                    value = values[slot] = layouts[slot].empty()
                value = operand.view(value, numbers[position])
            elif value.__class__ is Failure:
                value = values[slot] = operand.empty()
        operands.append(value)
        position += 1
    return operands


def call(signature: Signature, operands: list[Any]) -> Any:
    default_dtype = torch.get_default_dtype()
    if default_dtype is signature.default_dtype:
        return signature.operator.call(signature.bind(operands))
    torch.set_default_dtype(signature.default_dtype)
    try:
        return signature.operator.call(signature.bind(operands))
    finally:
        torch.set_default_dtype(default_dtype)


def store(expected: Any, returned: Any, values: dict[int, Any], slot: int) -> int:
    if isinstance(expected, Layout):
        if returned.shape != expected.shape or returned.dtype is not expected.dtype:
            raise RuntimeError(
                f"the kernel gave {returned.dtype}{list(returned.shape)}, but shape inference had "
                f"promised {expected.dtype}{list(expected.shape)}"
            )
        values[slot] = expected.conform(returned)
        return slot + 1
    if isinstance(expected, tuple):
        for each, item in zip(expected, returned, strict=True):
            slot = store(each, item, values, slot)
    return slot


def _failure(error: Exception, instruction: Instruction, run: Run) -> Failure:
    site, thread = run.tape.sites.get(instruction.first_number, (None, threading.current_thread()))
    where = f"at {site}" if site else f"before {user_line()}"
    name = instruction.signature.operator.name
    return Failure(type(error), f"{error}\n(raised by aten::{name}, recorded {where})", thread)
