"""Which runs are checked, and what follows from a check's outcome."""

import warnings

from torch_lazy import metrics
from torch_lazy.backends.base import Backend
from torch_lazy.config import config
from torch_lazy.runtime import events
from torch_lazy.runtime.cache.graphs import Entry
from torch_lazy.runtime.check.blame import Inquiry
from torch_lazy.runtime.check.trial import Trial
from torch_lazy.runtime.compile import build, selection
from torch_lazy.runtime.execute.runner import Compiled
from torch_lazy.runtime.hooks import Hooks
from torch_lazy.trace.run import Run


def is_due(compiled: Compiled, backend: Backend) -> bool:
    if config.check == "first":
        return not compiled.verdict.covers(compiled.sizes) and backend.may_interpret
    return config.check == "on"


def run_checked(compiled: Compiled, entry: Entry, run: Run, executor: Hooks) -> bool:
    """As `Compiled.run`. The trial is left with the entry, for `follow_up`."""
    metrics.increment("ExecuteChecked")
    trial = Trial(entry.program, run)
    is_settled = trial.compare(compiled, run, executor.execute)
    entry.trial = trial, compiled
    if trial.is_too_large_to_interpret:
        compiled.verdict.waived.add(tuple(compiled.sizes))
        return compiled.run(run, executor.execute)
    return is_settled


def has_finding(entry: Entry) -> bool:
    """Whether `follow_up` has more to do than to note a pass."""
    trial = entry.trial[0]
    return trial.mismatch is not None or trial.obstacle is not None


def follow_up(entry: Entry, backend: Backend, executor: Hooks) -> None:
    """Once the tape has run, since this may warn, raise or compile."""
    assert entry.trial is not None
    (trial, compiled), entry.trial = entry.trial, None
    verdict = compiled.verdict
    if trial.mismatch is not None:
        metrics.increment("CheckMismatch")
        Inquiry(entry, compiled, trial, selection.compiler_for(backend, executor)).start()
    elif trial.obstacle is not None:
        verdict.is_wrong = not trial.is_too_large_to_interpret
        outcome = "will be interpreted" if verdict.is_wrong else "runs compiled all the same"
        cause = f"graph {entry.number}: it could not be checked, and {outcome}: {trial.obstacle}"
        events.note("not checked", cause, entry.cut_site)
        warnings.warn(f"torch_lazy: {cause}", stacklevel=1)
    elif trial.has_passed and not verdict.covers(compiled.sizes):
        verdict.passed.add(tuple(compiled.sizes))
        build.store_verdict(compiled)
