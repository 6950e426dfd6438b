"""One executable of a program: when it applies to a tape, and running it."""

import copy
import functools
import math
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_lazy import native
from torch_lazy._torch.tensors import storage_identity
from torch_lazy.backends.base import Backend, Executable
from torch_lazy.backends.results import NotStarted, check_results
from torch_lazy.backends.transfer import shard, upload
from torch_lazy.graph.sizes import Size
from torch_lazy.lowering.fitting import Integers
from torch_lazy.lowering.plan import Plan, Request
from torch_lazy.memory import hardware, mirrors, weight_cache
from torch_lazy.runtime.execute import rollback
from torch_lazy.runtime.execute.backend_data import evict, host_copy
from torch_lazy.runtime.execute.speed_check import SpeedCheck
from torch_lazy.runtime.execute.stages import Staged
from torch_lazy.runtime.execute.verdict import Verdict
from torch_lazy.trace.program import Program
from torch_lazy.trace.run import Run
from torch_lazy.trace.storage.buffer import BackendData, Failure


def same_number(a: Any, b: Any) -> bool:
    """Equal as a constant in compiled code: NaN is itself, and -0.0 is not 0.0."""
    return bool(a == b) if isinstance(a, int) else repr(a) == repr(b)


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda numbers: [numbers[i] for i in positions]


class Compiled:
    def __init__(
        self,
        name: str,
        backend: Backend,
        plan: Plan,
        executables: Sequence[Executable],
        program: Program,
    ) -> None:
        """`executables` are for `plan.graphs`. With symbolic sizes, only `sized_for` it can run."""
        self.plan = plan
        self.verdict = Verdict()
        self.seconds = 0.0
        """What this process spent on compiling it."""
        self.origin: tuple[str, bytes] | None = None
        """Its key in the disk cache, and the digest of what is stored there."""
        # A GPU runs on after a cut returns, so the cut's time says little about it.
        self.speed_check = SpeedCheck(None if hardware.on_gpu else plan.interpreted)
        self.left_over = [
            x.op for part, supported in plan.parts if not supported for x in part.nodes
        ]
        """The ops that PyTorch runs, because the backend lacks them."""
        self.left_over_lines: list[tuple[str, str]] | None = None
        lowered = plan.lowered
        self._name = name
        self._backend = backend
        self._owns_data = backend.owns_data
        if len(plan.parts) == len(executables) == 1:
            self._executable = executables[0]
        else:
            self._executable = Staged(lowered.graph, plan.parts, name, backend, executables)
        self._device = lowered.graph.device
        self._input_slots = lowered.input_slots
        self._vectors = [(dtype, _picker(positions)) for dtype, positions in lowered.vectors]
        self._output_slots = lowered.output_slots
        self._has_flag = lowered.has_flag
        self._borrowed = lowered.borrowed
        donations = lowered.graph.donations
        self._updated = [o for o, donor in donations.items() if donor not in lowered.borrowed]
        self._donors = set(donations.values())
        self._donor_slots = [lowered.input_slots[i] for i in self._donors]
        self._headroom = rollback.Headroom()
        # Our own backends fail only for lack of memory, which is foreseen.
        self._is_foreign = not type(backend).__module__.startswith("torch_lazy.")
        self._may_alias = True
        # The results that were dead in every tape so far, and so are not outputs.
        self._omitted = set(program.changed) - set(lowered.output_slots)
        self._changed = program.changed

        # `==` is right for all but a few values, and compares the whole tuple in one call.
        self._special = [(i, x) for i, x in plan.constants.items() if _is_special(x)]
        ordinary = [i for i, x in plan.constants.items() if not _is_special(x)]
        self._pick_constants = _picker(ordinary)
        self._symbolic = [(i, x) for i, x in plan.constants.items() if isinstance(x, Size)]
        self._take_sizes(program, (), plan.constants)

    def _take_sizes(self, program: Program, sizes: Sequence[int], constants: Any) -> None:
        self.sizes = sizes
        self._layouts, self._program_bytes = program.layouts, program.nbytes
        others = len(self.plan.lowered.graph.outputs) - len(self._output_slots)
        self._output_types: list[Any] = [program.layouts[slot] for slot in self._output_slots]
        self._output_types += [None] * others
        self._guarded: dict[int, Any] = constants
        self._constants = self._pick_constants(constants)

    def sized_for(self, program: Program, integers: Integers) -> "Compiled | None":
        """This symbolic one for one member of its family, or None if that has other sizes."""
        sizes = self.plan.fit and self.plan.fit.sizes_for(integers)
        if not sizes or not self._backend.fits_sizes(self._executable, sizes):
            return None
        sized = copy.copy(self)
        offsets = {i: size.at(sizes) for i, size in self._symbolic}
        sized._take_sizes(program, sizes, self.plan.constants | offsets)
        return sized

    def serves(self, request: Request) -> bool:
        """Whether compiling that request would gain nothing."""
        own = (
            self.sized_for(request.program, request.examples[-1].integers)
            if request.examples
            else self
        )
        return (
            own is not None
            and request.outputs <= set(self._output_slots)
            and request.left <= self.plan.left
            and all(
                same_number(request.numbers[i], value)
                and (i not in request.varying or i in self.plan.varying)
                for i, value in own._guarded.items()
            )
        )

    def fits(self, run: Run) -> bool:
        """Whether the tape has this one's constants, and needs no result that it omits."""
        numbers = run.numbers
        return (
            self._pick_constants(numbers) == self._constants
            and self._omitted.isdisjoint(run.live)
            and all(same_number(numbers[i], value) for i, value in self._special)
        )

    def misfits(self, run: Run) -> tuple[set[int], set[int]]:
        """The positions of the constants that differ, and the omitted slots that are alive."""
        numbers = run.numbers
        positions = {i for i, value in self._guarded.items() if not same_number(numbers[i], value)}
        return positions, self._omitted.intersection(run.live)

    def run(self, run: Run, execute: Callable[[Executable, Sequence[Any]], Any]) -> bool:
        """Finish the run. False if a check failed: the run is then still to be done."""
        return self.start(run, execute)()

    @property
    def would_wait(self) -> bool:
        """Whether finishing a run waits for hardware that works beside the host."""
        return self._has_flag and (self._owns_data or hardware.on_gpu)

    def start(self, run: Run, execute: Callable[..., Any]) -> Callable[[], bool]:
        """Call the executable. What this gives reads its error flag, and then does as `run`."""
        inputs = self._inputs(run)
        if not self._donors:
            results, flag = self._call(inputs, execute)
        elif (free := self._headroom.shortage(self._program_bytes)) is None:
            results, flag = self._call_at_risk(run, inputs, execute)
        else:
            results, flag = self._call_with_backup(run, inputs, execute)
            self._headroom.note_success(self._program_bytes, free)
        return functools.partial(self._finish, run, results, flag)

    def _finish(self, run: Run, results: list[Any], flag: Any) -> bool:
        try:
            passed = self._has_passed(flag)
        except Exception as error:
            if self._donors:
                raise self._lose(run, error) from error
            raise
        if self._owns_data:
            run.unawaited.update(results)
        if not passed:
            run.values.update((self._output_slots[i], results[i]) for i in self._updated)
            return False
        run.values.update(zip(self._output_slots, results, strict=True))
        run.settle()
        return True

    def _has_passed(self, flag: Any) -> bool:
        return not self._has_flag or bool(self._backend.download(mirrors.nearest(flag)))

    def try_on(self, run: Run, execute: Callable[..., Any]) -> tuple[dict[int, Any], bool]:
        """The results by slot, and whether the checks held. The caller restores donated inputs."""
        results, flag = self._call(self._inputs(run), execute)
        return dict(zip(self._output_slots, results, strict=True)), self._has_passed(flag)

    def _call_at_risk(
        self, run: Run, inputs: list[Any], execute: Callable[..., Any]
    ) -> tuple[list[Any], Any]:
        donors = [run.values[slot] for slot in self._donor_slots] if self._is_foreign else None
        sums = donors and rollback.checksums(donors)
        try:
            return self._call(inputs, execute)
        except NotStarted:
            raise
        except Exception as error:
            if donors and sums and sums == rollback.checksums(donors):
                raise
            raise self._lose(run, error) from error

    def _call_with_backup(
        self, run: Run, inputs: list[Any], execute: Callable[..., Any]
    ) -> tuple[list[Any], Any]:
        backup = rollback.Backup(run, self._donor_slots, self._layouts)
        try:
            results, flag = self._call(inputs, execute)
            for result in results if self._owns_data else ():
                self._backend.wait(result.data)
            self._has_passed(flag)  # It may be the only result that the backend can wait for.
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the run's memory.
            backup.restore()
            raise
        return results, flag

    def _call(self, inputs: list[Any], execute: Callable[..., Any]) -> tuple[list[Any], Any]:
        """The results, and the error flag if there is one."""
        arguments = [*inputs, *self.sizes] if self.sizes else inputs
        returned = weight_cache.run_on(inputs, execute, self._executable, arguments)
        return self._results(returned, inputs), returned[-1] if self._has_flag else None

    def _inputs(self, run: Run) -> list[Any]:
        backend, values, device = self._backend, run.for_write(self._donor_slots), self._device
        evict(values, self._layouts, keep=backend)
        inputs = [values[slot] for slot in self._input_slots]
        # Donated because their buffers were dead when the graph was compiled, but alive this time.
        spared = [i for i in self._borrowed if self._input_slots[i] in run.live]
        for i in spared:
            inputs[i] = host_copy(inputs[i], self._layouts[self._input_slots[i]])
        if self._owns_data:
            shardings = self.plan.lowered.graph.input_shardings
            for i, value in enumerate(inputs):
                is_held = value.__class__ is BackendData
                if shardings:
                    inputs[i] = shard(backend, value.data if is_held else value, shardings[i])
                else:
                    inputs[i] = value.data if is_held else upload(backend, value, device)
                if i not in spared and not (is_held and inputs[i] is value.data):
                    values[self._input_slots[i]] = BackendData(self._name, backend, inputs[i])
        for dtype, pick in self._vectors:
            inputs.append(backend.upload_scalars(pick(run.numbers), dtype, device))
        return inputs

    def _results(self, returned: Any, inputs: list[Any]) -> list[Any]:
        """What the buffers are to hold, once the backend's results have been checked."""
        name, backend = self._name, self._backend
        if self._are_as_promised(returned):
            results = list(returned[: len(self._output_slots)])
        else:
            check_results(name, backend, returned, self._output_types)
            pairs = zip(self._output_slots, returned, strict=False)
            if self._owns_data:
                return [BackendData(name, backend, data) for _, data in pairs]
            results = [self._layouts[slot].conform(data) for slot, data in pairs]
        if self._may_alias:
            self._separate(results, inputs)
        return results

    def _are_as_promised(self, returned: Any) -> bool:
        """A quick look, where there is a native path to take it."""
        if not native.is_on or self._owns_data or returned.__class__ not in (list, tuple):
            return False
        wanted = self._output_types
        return len(returned) == len(wanted) and native.library.have_layouts(returned, wanted)

    def _separate(self, results: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        """Copy results that share memory, as they do if a compiler drops a `clone`.

        An executable that did not do so in its first run is not looked at again.
        """
        taken = {storage_identity(x) for i, x in enumerate(inputs) if i not in self._donors}
        self._may_alias = False
        for i, result in enumerate(results):
            if storage_identity(result) in taken:
                results[i], self._may_alias = result.clone(), True
            taken.add(storage_identity(result))

    def _lose(self, run: Run, error: Exception) -> "InputsLost":
        """The run stopped after it may have overwritten inputs, so it cannot be repeated."""
        message = (
            f"backend {self._name!r} failed in mid-run, and the tensors that it was to make or "
            f"update are lost: {type(error).__name__}: {error}"
        )
        run.values.update(dict.fromkeys(self._changed, Failure(RuntimeError, message)))
        run.settle()
        return InputsLost(message)


class InputsLost(RuntimeError):
    pass


def _is_special(number: Any) -> bool:
    return isinstance(number, complex) or (
        isinstance(number, float) and (number == 0 or math.isnan(number))
    )
