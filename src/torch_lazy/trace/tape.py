"""One recording: a device's ops since its last cut."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch

from torch_lazy import native, system
from torch_lazy.interrupts import new_lock
from torch_lazy.trace import source_lines
from torch_lazy.trace.block import Block, Kept
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.program import Code, Program
from torch_lazy.trace.storage import pool
from torch_lazy.trace.storage.buffer import Buffer
from torch_lazy.trace.storage.layout import Layout

MAX_LENGTH = 60_000
"""About 20,000 ops: a program that never reads must not fill the memory with its tape."""

MAX_UPLOADED_BYTES = 256 << 20
"""Nor with the uploads and random draws that the tape holds on to."""

_LOOKED_BACK = 24
"""Enough for two ops."""

_NO_LINES = source_lines.Branch()

lock = new_lock()
"""Guards every tape, and every buffer's data."""

# A child must not inherit the lock from a thread that it does not have.
system.at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@dataclass(slots=True)
class CutHints:
    """What decides where a tape is cut, if the program does not cut it."""

    step_site: str | None = None
    """The line of the `optimizer.step()` that lowered the limit, if one did."""
    uploaded: int = 0
    """Bytes, since the first op."""
    postponed: int = 0
    """How many of the first ops were left out of the last cut, and recorded again."""
    countdown: Any = None
    """To the end of a loop's iteration."""
    mesh: Any = None
    """A sharding that one of its ops asks for."""


class Tape:
    """Flat lists, so that recording is an append and the graph's key is a tuple of one of them.

    `native/recorder.h` has a twin of `append`, which works on these same fields.
    """

    __slots__ = (
        "_branch", "_buffers", "_code", "_is_open", "_kept", "_make_room", "_shells", "_slots",
        "device", "hints", "inputs", "limit", "numbers", "root", "sites", "started",
    )  # fmt: skip

    def __init__(
        self,
        device: torch.device,
        make_room: Callable[[int], "Tape"],
        root: source_lines.Branch | None = None,
    ) -> None:
        """`make_room` gives the tape for a device's next op, once this one is full or closed."""
        self.device = device
        self.limit = MAX_LENGTH
        self.hints = CutHints()
        self.numbers: list[Any] = []
        """What the key leaves out: for each operand, a tensor's offset or a scalar's value."""
        self.inputs: dict[int, Any] = {}
        """By slot: each input's data, or None while an unfinished run has yet to make it."""
        self.sites: dict[int, tuple[str, threading.Thread]] = {}
        """For each op that can fail on data, by where its numbers start: its line and thread."""
        self.started = 0.0
        """When the first op was recorded."""
        self.root = root or _NO_LINES
        self._branch = root
        """Where the ops so far lead from `root`, in the tree of source lines."""
        self._code: list[Any] = []
        self._slots = 0
        self._buffers: dict[int, ref[Buffer]] = {}
        """By slot: the inputs, and the results that `release_shells` has found alive."""
        self._shells: list[pool.Shell] = []
        self._kept: list[ref[Kept]] = []
        self._is_open = True
        self._make_room = make_room

    @property
    def length(self) -> int:
        """About three for each op."""
        return len(self._code)

    def code(self) -> Code:
        return tuple(self._code)

    def program(self) -> Program:
        return Program(self._code)

    def ops(self, start: int = 0) -> Iterator[tuple[int, Signature | Block]]:
        """Each entry since the tape had that length, and the length that it had before it."""
        items = enumerate(self._code[start:], start)
        return ((i, x) for i, x in items if x.__class__ is not int and x.__class__ is not Layout)

    def last_op_making(
        self, buffer: Buffer
    ) -> tuple[Signature, list[Buffer | None], list[Any]] | None:
        """The last op, if it makes that and follows others; its live operands, and its numbers."""
        entries = [*self.ops(max(0, self.length - _LOOKED_BACK))]
        if len(entries) < 2 or buffer.slot != self._slots - 1:
            return None
        start, last = entries[-1]
        if not isinstance(last, Signature) or len(last.results) != 1:
            return None
        held = map(self._buffers.get, self._code[start + 1 :])
        return last, [x() if x else None for x in held], self.numbers[-len(last.operands) :]

    def append(
        self,
        signature: Signature,
        operands: Sequence[Any],
        numbers: Iterable[Any],
        results: Sequence[pool.Shell],
    ) -> None:
        with lock:
            while True:
                if len(self._code) > self.limit or not self._is_open:
                    self = self._make_room(signature.ordinal)
                before = self._branch
                entry: list[Any] = [signature]
                for buffer in operands:
                    if buffer is not None:
                        if buffer.slot < 0:
                            self._add_input(buffer)
                        entry.append(buffer.slot)
                if signature.written:
                    for i in signature.written:
                        if operands[i].slot >= 0:
                            operands[i].data = None  # Reads now wait for the tape.
                branch = before and before.latest
                if branch is None or branch.signature is not signature or signature.can_fail:
                    branch = self._follow(signature)
                slot = self._slots
                for shell in results:
                    shell.buffer.slot = slot
                    slot += 1
                # Otherwise a signal handler or a finalizer has recorded or cut meanwhile.
                if self._is_open and self._branch is before:
                    break
            # No call stands between these, so no handler can run between them.
            self._branch, self._slots = branch, slot
            self._shells += results
            self._code += entry
            self.numbers += numbers
            signature.counter.value += 1

    def append_block(
        self,
        block: Block,
        operands: Sequence[Buffer],
        numbers: Iterable[Any],
        lines: source_lines.Lines,
        results: dict[int, pool.Shell],
        keep: Kept | None = None,
        earlier: Kept | None = None,
        places: Sequence[int] = (),
    ) -> None:
        """Record a block's call on `operands`, followed by those `places` of an `earlier` one's.

        Of its own results, some have shells, by place, and those in `keep` are read later.
        """
        with lock:
            while True:
                if len(self._code) > self.limit or not self._is_open:
                    self = self._make_room(self.device.index)
                before = self._branch
                made = earlier and earlier.buffers
                buffers = [*operands, *map(made.__getitem__, places)] if made else operands
                for buffer in buffers:
                    if buffer.slot < 0:
                        self._add_input(buffer)
                entry: list[Any] = [block, *[buffer.slot for buffer in buffers]]
                if earlier and not made:
                    entry += map(earlier.first_slot.__add__, places)
                entry += block.padding
                for i in block.written:
                    if buffers[i].slot >= 0:
                        buffers[i].data = None
                if lines.failing:
                    first, thread = len(self.numbers), threading.current_thread()
                    here = source_lines.user_line()
                    for position, line in lines.failing:
                        self.sites[first + position] = line or here, thread
                branch = source_lines.leap(before or self._start(), block, lines)
                slot = self._slots
                for place, shell in results.items():
                    shell.buffer.slot = slot + place
                held, end = list(results.values()), slot + len(block.results)
                if keep is not None:
                    keep.first_slot = slot
                kept = [] if keep is None else [ref(keep)]
                if self._is_open and self._branch is before:
                    break
            self._branch, self._slots = branch, end
            self._shells += held
            self._kept += kept
            self._code += entry
            self.numbers += numbers

    def _follow(self, signature: Signature) -> source_lines.Branch:
        """The next op's place in the tree of source lines. One that can fail gets a site."""
        if signature.can_fail:
            self.sites[len(self.numbers)] = source_lines.user_line(), threading.current_thread()
        return source_lines.turn(self._branch or self._start(), signature)

    def _start(self) -> source_lines.Branch:
        self.started = time.perf_counter()
        self.root = source_lines.root()
        return self.root

    def _add_input(self, buffer: Buffer) -> None:
        item, reference = (buffer.layout,), ref(buffer)  # Allocating may run a finalizer.
        if self._is_open and buffer.slot < 0:
            buffer.slot = slot = self._slots
            self._slots += 1
            self._code += item
            self._buffers[slot] = reference
            self.inputs[slot] = buffer.data

    def load(
        self, code: Code, numbers: Iterable[Any], inputs: dict[int, Any], outputs: dict[int, Buffer]
    ) -> None:
        """Take ops that were recorded elsewhere. No more can follow them."""
        self._code, self.numbers, self.inputs = list(code), list(numbers), inputs
        self._buffers = {slot: ref(buffer) for slot, buffer in outputs.items()}

    def release_shells(self) -> None:
        """Find out which results are alive, and give the others' shells back to the pool."""
        if native.library is not None:
            native.library.give_buffers()
        for reference in self._kept:
            if (kept := reference()) is not None:
                self._buffers.update((x.slot, ref(x)) for x in kept.make_buffers(self.device))
        for shell in pool.in_use(self._shells):
            self._buffers[shell.buffer.slot] = ref(shell.buffer)
            shell.free_list = None
        held, self._shells = self._shells, []
        for shell in held:
            if shell.free_list is not None:
                shell.free_list.append(shell)

    def live(self) -> dict[int, Buffer]:
        """By slot. Call `release_shells` first."""
        return {slot: x for slot, each in self._buffers.items() if (x := each()) is not None}

    def put(self, slot: int, buffer: Buffer | None) -> None:
        """Have a slot's value go to another buffer, or to none."""
        if buffer is None:
            del self._buffers[slot]
        else:
            self._buffers[slot] = ref(buffer)

    def close(self) -> dict[int, Buffer]:
        """End the recording. Gives the live buffers, whose slots are then free for another tape."""
        self.release_shells()
        self._is_open = False
        live = self.live()
        for buffer in live.values():
            buffer.slot = -1
        return live
