"""The ops recorded since the last cut, on each device."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet, ref

import torch

from torch_lazy.backends import topology
from torch_lazy.memory import allocator
from torch_lazy.trace import source_lines
from torch_lazy.trace.block import Block, Kept
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.storage import pool
from torch_lazy.trace.storage.buffer import BackendData, Buffer, Failure
from torch_lazy.trace.storage.layout import Layout

MAX_CODE_LENGTH = 60_000
"""About 20,000 ops: a program that never reads must not fill the memory with its tape."""

MAX_UPLOADED_BYTES = 256 << 20
"""Nor with the uploads and random draws that the tape holds on to."""

DEAD = ref(Buffer(Layout.flat(0), torch.device("lazy", 0)))
_ONE_DEAD: tuple[ref[Buffer], ...] = (DEAD,)
_NO_LINES = source_lines.Branch()

lock = threading.RLock()
"""Guards every tape, and every buffer's data."""


class Tape:
    """Flat lists, so that recording is an append and the graph's key is `tuple(code)`."""

    __slots__ = (
        "before_release",
        "branch",
        "buffers",
        "code",
        "countdown",
        "device",
        "done",
        "kept",
        "limit",
        "numbers",
        "pending_writes",
        "replayed",
        "root",
        "shells",
        "sites",
        "stale",
        "started",
        "step_site",
        "unawaited",
        "unraised",
        "uploaded",
        "values",
    )  # fmt: skip

    when_full: ClassVar[Callable[["Tape"], None]]
    """Cuts a tape that has reached its `limit`. The device supplies it."""

    def __init__(self, ordinal: int) -> None:
        self.device = torch.device("lazy", ordinal)
        self.unraised: dict[threading.Thread, Failure] = {}
        """Each thread's first failure since it last read or waited."""
        self.stale: WeakKeyDictionary[Buffer, Failure] = WeakKeyDictionary()
        """Buffers that lost a write to such a failure, in the present optimizer step."""
        self.unawaited: WeakSet[BackendData] = WeakSet()
        """Results in a backend that nobody has waited for."""
        self.before_release: Callable[[], None] | None = None
        """Every cut starts by releasing the shells, so a capture stops cuts here."""
        self.pending_writes: dict[Buffer, list[Any]] = {}
        """What collectives have yet to write to each buffer."""
        self.clear()

    def clear(self) -> None:
        self.limit = MAX_CODE_LENGTH
        """Once `code` is longer than this, the next op calls `when_full` first."""
        self.countdown: Any = None
        """For that function's own use."""
        self.step_site: str | None = None
        """The line of the `optimizer.step()` that lowered the limit, if one did."""
        self.uploaded = 0
        """Bytes, since the first op."""
        self.replayed = 0
        """How many of the first ops were left out of the last cut, and recorded again."""
        self.started = 0.0
        """When the first op was recorded."""
        self.root = _NO_LINES
        self.branch: source_lines.Branch | None = None
        """Where the ops so far lead from `root`, in the tree of source lines."""
        self.code: list[Any] = []
        """For an input, its layout. For an op, its signature, then the slot of each tensor operand.

        A `Block` stands for many ops. Inputs and results take slots in order of appearance.
        """
        self.numbers: list[Any] = []
        """What the key leaves out: for each operand, a tensor's offset or a scalar's value."""
        self.buffers: list[ref[Buffer]] = []
        """By slot, and weak: a result that nobody holds need not be stored.

        A result's slot holds DEAD until `release_shells` finds it alive.
        """
        self.values: dict[int, Any] = {}
        """By slot: the inputs' data, and while the tape runs, its results."""
        self.sites: dict[int, tuple[str, threading.Thread]] = {}
        """For each op that can fail on data, by where its numbers start: its line and thread."""
        self.shells: list[pool.Shell] = []
        """The results' shells, which keep their buffers alive until `release_shells`."""
        self.kept: list[ref[Kept]] = []
        self.done = 0
        """How many ops have run already; not 0 only after an interrupt."""

    def append(
        self,
        signature: Signature,
        operands: Sequence[Any],
        numbers: Iterable[Any],
        results: Sequence[pool.Shell],
    ) -> None:
        with lock:
            while True:
                code, before = self.code, self.branch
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
                if signature.can_fail:
                    self.sites[len(self.numbers)] = (
                        source_lines.user_line(),
                        threading.current_thread(),
                    )
                parent = self._start() if before is None else before
                branch = parent.latest
                if branch is None or branch.signature is not signature:
                    branch = source_lines.turn(parent, signature)
                slot = len(self.buffers)
                if signature.result is not None:
                    references = _ONE_DEAD
                    results[0].buffer.slot = slot
                else:
                    references = (DEAD,) * len(results)
                    for i, shell in enumerate(results, slot):
                        shell.buffer.slot = i
                # Otherwise a signal handler or a finalizer has recorded or cut meanwhile.
                if self.code is code and self.branch is before:
                    break
            # No call stands between these, so no handler can run between them.
            self.branch = branch
            self.shells += results
            self.code += entry
            self.numbers += numbers
            self.buffers += references
            signature.counter.value += 1

    def append_block(
        self,
        block: Block,
        operands: Sequence[Buffer],
        numbers: Iterable[Any],
        lines: source_lines.Lines,
        results: dict[int, pool.Shell],
        keep: Kept | None,
        earlier: Kept | None,
        places: Sequence[int],
    ) -> None:
        """Record a block's call on `operands`, followed by those `places` of an `earlier` one's.

        Of its own results, some have shells, by place, and those in `keep` are read later.
        """
        with lock:
            while True:
                code, before = self.code, self.branch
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
                branch = source_lines.leap(
                    self._start() if before is None else before, block, lines
                )
                slot = len(self.buffers)
                references = _ONE_DEAD * len(block.results)
                for place, shell in results.items():
                    shell.buffer.slot = slot + place
                held = list(results.values())
                if keep is not None:
                    keep.first_slot = slot
                kept = [] if keep is None else [ref(keep)]
                if self.code is code and self.branch is before:
                    break
            self.branch = branch
            self.shells += held
            self.kept += kept
            self.code += entry
            self.numbers += numbers
            self.buffers += references

    def note_upload(self, nbytes: int) -> None:
        """The tape keeps what its ops read, so a loop over batches must not go on for ever."""
        with lock:
            allocator.release(nbytes)
        if self.code:
            self.uploaded += nbytes
            if self.uploaded > MAX_UPLOADED_BYTES:
                self.limit = 0

    def _start(self) -> source_lines.Branch:
        self.started = time.perf_counter()
        self.root = source_lines.root()
        return self.root

    def exchange(self, a: Buffer, b: Buffer) -> None:
        """Exchange the contents of two buffers, pending or not."""
        with lock:
            self.release_shells()
            to_a, to_b = ref(a), ref(b)
            if a.slot >= 0:
                self.buffers[a.slot] = to_b
            if b.slot >= 0:
                self.buffers[b.slot] = to_a
            a.layout, a.data, a.slot, b.layout, b.data, b.slot = (
                b.layout, b.data, b.slot, a.layout, a.data, a.slot,
            )  # fmt: skip
            if self.pending_writes:
                other = {a: b, b: a}
                self.pending_writes = {
                    other.get(x, x): each for x, each in self.pending_writes.items()
                }

    def _add_input(self, buffer: Buffer) -> None:
        code, before = self.code, self.branch
        slot, reference = len(self.buffers), ref(buffer)
        if self.code is code and self.branch is before:
            self.code += (buffer.layout,)
            self.buffers += (reference,)
            self.values[slot] = buffer.data
            buffer.slot = slot

    def release_shells(self) -> None:
        """Make `buffers` tell which results are alive, and free the others' shells."""
        if self.before_release is not None:
            self.before_release()
        for reference in self.kept:
            if (kept := reference()) is not None:
                kept.make_buffers(self.device, self.buffers)
        for shell in pool.in_use(self.shells):
            self.buffers[shell.buffer.slot] = ref(shell.buffer)
            shell.free_list = None
        held, self.shells = self.shells, []
        for shell in held:
            if shell.free_list is not None:
                shell.free_list.append(shell)

    def has_poisoned_input(self) -> bool:
        return bool(self.stale) or Failure in map(type, self.values.values())

    def settle(self) -> None:
        """Hand each live buffer its value, once the tape has run, and start a new tape."""
        values = self.values
        for slot, value in values.items():
            buffer = self.buffers[slot]()
            if buffer is not None:
                buffer.data = value
                buffer.slot = -1
        self.clear()


def is_op(item: Any) -> bool:
    """Whether an item of a tape's `code` is a signature or a block, and not a slot or an input."""
    return item.__class__ is not int and item.__class__ is not Layout


class _Tapes(dict[int, Tape]):
    def __missing__(self, ordinal: int) -> Tape:
        return self.setdefault(ordinal, Tape(ordinal))


tapes = _Tapes()
"""By ordinal."""


def tape_for(device: torch.device) -> Tape:
    return tapes[topology.check_ordinal(device)]


# A child must not inherit the lock from a thread that it does not have.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
