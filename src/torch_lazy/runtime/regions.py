"""A run that goes region by region, each compiled or interpreted."""

import time
import traceback
from dataclasses import dataclass

from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.backends.base import Backend
from torch_lazy.interrupts import HeldInterrupt
from torch_lazy.memory import allocator, hardware
from torch_lazy.runtime import events, sharding
from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.runtime.cache.schedule import Schedule, schedule_of
from torch_lazy.runtime.check import first_run
from torch_lazy.runtime.compile import policy, selection, threads
from torch_lazy.runtime.execute import rollback
from torch_lazy.runtime.execute.backend_data import evict
from torch_lazy.runtime.execute.interpreter import interpret
from torch_lazy.runtime.execute.out_of_memory import has_room_for, is_out_of_memory
from torch_lazy.runtime.execute.part import Part
from torch_lazy.runtime.execute.runner import Compiled
from torch_lazy.runtime.hooks import Hooks
from torch_lazy.trace.run import Run
from torch_lazy.trace.storage.buffer import Failure


@dataclass(frozen=True, slots=True)
class Fault:
    """What a region's executable, or its compile, raised."""

    error: Exception
    region: Entry
    compiled: Compiled | None


def schedule_for(entry: Entry, run: Run, backend: Backend) -> Schedule | None:
    """CUDA graphs need the whole step. A cut that waits for the compiler gets no later tier."""
    if not backend.accepts_regions or hardware.on_gpu or selection.waits_for(backend):
        return None
    return schedule_of(entry) if selection.may_run_compiled(entry, run, backend) else None


class RunInRegions:
    def __init__(self, entry: Entry, run: Run, backend: Backend, executor: Hooks) -> None:
        """Chooses each region's executable. The entry must have its schedule."""
        self._entry, self._run, self._backend, self._executor = entry, run, backend, executor
        self._schedule: Schedule = entry.schedule
        self._parts = self._schedule.parts_of(run)
        self._chosen: dict[Entry, Compiled | None] = {}
        self._choose()
        self._seconds = dict.fromkeys(self._schedule.regions, 0.0)
        self._is_timed = True
        self._is_checked = False
        self.compiled_calls: list[tuple[Entry, Compiled]] = []
        self.fault: Fault | None = None
        self.failure: Failure | None = None
        """The first op that failed on its data."""

    def _choose(self) -> None:
        entry = self._entry
        for region, positions in self._schedule.regions.items():
            parts = [self._parts[i] for i in positions]
            self._chosen[region] = selection.executable_for_region(
                region, entry, parts, self._backend, self._executor
            )
            entry.misfit = entry.misfit or region.misfit

    def run(self) -> bool:
        """False if a signal's handler has cut first. An interrupt may leave the run unfinished."""
        run, chosen = self._run, [*filter(None, self._chosen.values())]
        self._is_checked = any(first_run.is_due(each, self._backend) for each in chosen)
        is_compiled = chosen or self._entry.placement
        kind = "checking" if self._is_checked else "compiled" if is_compiled else "interpreted"
        with (
            events.span(kind, self._entry.number),
            HeldInterrupt() as interrupt,
            threads.sharing_cores(),
            bare_kernels(),
            no_overrides(),
        ):
            if run.is_settled or run.done or run.in_flight:
                return False
            self._call_each(interrupt)
        return True

    def _call_each(self, interrupt: HeldInterrupt) -> None:
        run, schedule = self._run, self._schedule
        for (call, region), part in zip(schedule.calls, self._parts, strict=True):
            if call.end > schedule.outline.unmoved and run.reordered is None:
                # As recorded, an optimizer allocates before it writes any weight.
                if not has_room_for(schedule.moved_bytes + rollback.LEAST_ROOM):
                    return self._interpret_the_rest(interrupt)
                run.reordered = schedule.program
            start = time.perf_counter()
            if not self._run_compiled(region, part) and self.fault is None:
                allocator.release(region.program.nbytes)
                evict(run.values, self._entry.program.layouts, only=call.input_slots)
                program = run.reordered or self._entry.program
                self.failure = interpret(program, run, interrupt, call.end)
            self._seconds[region] += time.perf_counter() - start
            if self.fault is not None:
                return self._interpret_the_rest(interrupt)
            if run.is_settled or run.done < call.end:
                return None
        return run.settle()

    def _run_compiled(self, region: Entry, part: Part) -> bool:
        compiled = self._chosen[region]
        if compiled is None or region.trial is not None:
            return False
        try:
            with part:
                if self._is_checked and first_run.is_due(compiled, self._backend):
                    first_run.run_checked(compiled, region, part, self._executor)
                else:
                    compiled.run(part, self._executor.execute)
        except Exception as error:
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # They hold the run's memory.
            self.fault = Fault(error, region, compiled)
            return False
        if region.trial is not None and not first_run.has_finding(region):
            first_run.follow_up(region, self._backend, self._executor)
        if part.is_settled and region.trial is None:
            self.compiled_calls.append((region, compiled))
        return part.is_settled

    def _interpret_the_rest(self, interrupt: HeldInterrupt) -> None:
        run, program = self._run, self._run.reordered or self._entry.program
        self._is_timed = False
        evict(run.values, program.layouts)
        self.failure = interpret(program, run, interrupt)

    def note_costs(self) -> None:
        if self._run.is_settled and self._is_timed and not (self._is_checked or self.failure):
            policy.after_regions(self._entry, self._seconds, self._backend, self._executor)


class ShardedRunInRegions(RunInRegions):
    """A call's placement is known only once the calls before it have run. It is compiled then."""

    def _choose(self) -> None:
        self._marked = sharding.marked_in(self._run)
        self._marked |= dict(self._entry.placement.inputs)  # type: ignore[union-attr]

    def _run_compiled(self, region: Entry, part: Part) -> bool:
        backend, mesh = self._backend, self._entry.placement.mesh  # type: ignore[union-attr]
        marked = {i: self._marked[x] for i, x in enumerate(part.slots) if x in self._marked}
        try:
            with part:
                placement = sharding.placement_of(part.values, marked, mesh, backend)
                assert placement is not None
                region = self._schedule.placed_region(region, placement)
                region.sightings += 1
                compiled = selection.executable_for(region, part, backend, self._executor)
        except Exception as error:
            self.fault = Fault(error, region, None)
            return False
        self._chosen[region] = compiled
        self._is_checked = compiled is not None and first_run.is_due(compiled, backend)
        return super()._run_compiled(region, part)

    def note_costs(self) -> None:
        """All is compiled at first sight."""
