"""Running a tape both ways, compiled and then interpreted, in about the memory of one."""

import contextlib
import errno
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from torch_lazy.backends.base import Backend, Executable, shards
from torch_lazy.backends.transfer import shard
from torch_lazy.graph.sharding import Sharding
from torch_lazy.memory import allocator
from torch_lazy.runtime.check import closeness, referee
from torch_lazy.runtime.check.replay import replay
from torch_lazy.runtime.execute.backend_data import copy_to_host, fetch
from torch_lazy.runtime.execute.interpreter import run_instruction
from torch_lazy.runtime.execute.out_of_memory import is_out_of_memory
from torch_lazy.runtime.execute.runner import Compiled
from torch_lazy.runtime.execute.stash import IN_MEMORY_BYTES, Stash, pieces_of
from torch_lazy.trace.program import Instruction, Program
from torch_lazy.trace.run import Run
from torch_lazy.trace.storage.buffer import BackendData

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Trial:
    """One comparison. After a mismatch it holds all that is needed to run the ops again."""

    def __init__(self, program: Program, run: Run) -> None:
        self.program, self.numbers, self.device = program, run.numbers, run.tape.device
        self.outputs = set(program.changed).intersection(run.live)
        self.has_passed = False
        self.mismatch: str | None = None
        self.wrong_slot: int | None = None
        self.obstacle: str | None = None
        """The lack of memory or of disk space that left the comparison without a verdict."""
        self.is_too_large_to_interpret = False
        self._before, self._got = Stash(program.layouts), Stash(program.layouts)
        self._inputs: dict[int, Any] = dict(run.values)
        """Those that the stash lacks."""
        self._shardings: dict[int, tuple[str, Backend, Sharding]] = {}

    def compare(
        self, compiled: Compiled, run: Run, execute: Callable[[Executable, Sequence[Any]], Any]
    ) -> bool:
        """Settle the run with the interpreter's values. If False, it is still to be done."""
        written = set(self.program.changed).intersection(run.values)
        dead = run.values.keys() - run.live.keys()
        is_small = sum(self.program.layouts[x].nbytes for x in run.values) <= IN_MEMORY_BYTES
        try:
            self._save([*run.values] if is_small else written | dead)
            if not self._run_compiled(compiled, run, execute, written | dead):
                return False
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
            self.obstacle = str(error)
            return False
        try:
            wanted = self._interpret(run, dead)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the run's memory.
            self._put_back(run, written | dead)
            if is_out_of_memory(error):
                self.obstacle, self.is_too_large_to_interpret = str(error), self.mismatch is None
            else:
                self._find(f"it missed an error: {error}")
            return False
        run.values.update(wanted | self._divided_as_compiled(wanted))
        run.settle()
        try:
            self._judge(wanted)
        except Exception as error:
            if not (is_out_of_memory(error) or isinstance(error, OSError)):
                raise
            self.obstacle, self.mismatch = str(error), None
        return True

    def load(self, slot: int) -> torch.Tensor:
        """An input as it was. What the program writes is a new copy."""
        if slot in self._before:
            return self._before.load(slot)
        return fetch(self._inputs[slot], self.program.layouts[slot])

    def step(self, instruction: Instruction, values: dict[int, Any]) -> None:
        run_instruction(instruction, self.program.layouts, values, self.numbers)

    def _save(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._before.put(slot, self._inputs[slot])
            del self._inputs[slot]

    def _run_compiled(
        self, compiled: Compiled, run: Run, execute: Callable[..., Any], at_stake: set[int]
    ) -> bool:
        """Stash the executable's results, and undo its writes. False if its own checks failed."""
        try:
            results, passed = compiled.try_on(run, execute)
            for slot in self.outputs if passed else ():
                self._got.put(slot, results[slot])
                self._note_sharding(slot, results[slot])
        finally:
            results = {}
            self._put_back(run, at_stake)
        for slot, data in run.values.items():
            if slot in self._inputs:
                self._inputs[slot] = data  # It may have moved to the backend.
            elif slot in at_stake or isinstance(data, BackendData):
                continue
            elif not self._before.holds(slot, data):
                self._put_back(run, {slot})
                self.mismatch = "it overwrote an input that was not donated"
        return passed

    def _note_sharding(self, slot: int, result: Any) -> None:
        if isinstance(result, BackendData) and shards(result.backend):
            sharding = result.backend.sharding_of(result.data)
            if sharding and sharding.spec:
                self._shardings[slot] = result.name, result.backend, sharding

    def _divided_as_compiled(self, wanted: dict[int, torch.Tensor]) -> dict[int, Any]:
        """Or what reads them would be compiled twice: for whole values, and then for pieces."""
        divided = {}
        with contextlib.suppress(Exception):  # They serve on the host too.
            for slot, (name, backend, sharding) in self._shardings.items():
                divided[slot] = BackendData(name, backend, shard(backend, wanted[slot], sharding))
        return divided

    def _put_back(self, run: Run, slots: set[int]) -> None:
        values = run.for_write(slots)
        for slot in slots:
            self._before.put_back(slot, values)

    def _interpret(self, run: Run, dead: set[int]) -> dict[int, torch.Tensor]:
        layouts = self.program.layouts

        def take(slot: int) -> torch.Tensor:
            data = run.values.pop(slot) if slot in dead else run.values[slot]
            return copy_to_host(data, layouts[slot]) if isinstance(data, BackendData) else data

        allocator.release(self.program.nbytes)
        return dict(replay(self.program.instructions, take, self.step, self.outputs))

    def _judge(self, wanted: dict[int, torch.Tensor]) -> None:
        def before(slot: int) -> Iterator[torch.Tensor] | None:
            return self._before.pieces(slot) if slot in self._before else None

        def measure(slot: int, pieces: Iterable[torch.Tensor]) -> closeness.Distance:
            return closeness.distance(pieces, wanted[slot], before(slot))

        if self.mismatch is not None:
            return self._find(self.mismatch)
        distances = {slot: measure(slot, self._got.pieces(slot)) for slot in wanted}
        wrong = referee.unexcused(
            {slot: each for slot, each in distances.items() if each.worst > 1},
            self.program,
            self.numbers,
            self.load,
            lambda slot, data: measure(slot, pieces_of(data)),
        )
        self.has_passed = not wrong
        if wrong:
            slot = self.wrong_slot = wrong[0]
            self._find(closeness.describe(self._got.pieces(slot), wanted[slot], before(slot)))

    def _find(self, mismatch: str) -> None:
        """The program goes on, and may write the inputs that the search for the op needs."""
        self.mismatch = mismatch
        self._save([*self._inputs])
