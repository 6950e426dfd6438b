"""Running cases on both devices.

Compiling costs far more than a case does, so many cases are recorded and then cut once. Only when
that cut fails are they run again, in halves, to find the one at fault.
"""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from torch_lazy import metrics
from torch_lazy.config import config
from torch_lazy.device.module import mark_step
from torch_lazy.testing.case import Case
from torch_lazy.testing.compare import difference
from torch_lazy.testing.results import Result

CASES_PER_GRAPH = 48

_LAZY = torch.device("lazy")

_Piece: TypeAlias = tuple[Result, list[tuple[Case, Any]]]
"""Some of a subject's cases, each with eager's results."""


def check(result: Result, cases: list[Case], *, until_failure: bool = False) -> None:
    """Run the cases, and note in `result` how they went."""
    batches = [cases[i : i + CASES_PER_GRAPH] for i in range(0, len(cases), CASES_PER_GRAPH)]
    for batch in batches:
        if until_failure and result.failures:
            return
        sound, refused = [], []
        for case in batch:
            try:
                sound.append((case, case.run_in_eager()))
            except Exception as error:
                refused.append((case, error))
        # An error sample that eager accepts has nothing to show.
        _check_sound(result, [(case, wanted) for case, wanted in sound if case.error is None])
        for case, expected in refused:
            result.cases += 1
            if (found := _error_difference(case, expected)) is not None:
                result.failures.append(f"{case.label}: {found}")


def check_together(pieces: Sequence[tuple[Result, list[Case]]]) -> None:
    """Run several subjects' cases in one graph, which cannot tell whose a fallback is."""
    sound: list[_Piece] = []
    for result, cases in pieces:
        result.cases += len(cases)
        pairs = []
        for case in cases:
            try:
                pairs.append((case, case.run_in_eager()))
            except Exception as error:
                if (found := _error_difference(case, error)) is not None:
                    result.failures.append(f"{case.label}: {found}")
        sound += [(result, pairs)] if pairs else []
    _check_shared(sound)


def _check_shared(pieces: list[_Piece]) -> None:
    if len(pieces) < 2:
        for result, pairs in pieces:
            result.failures += _failures(pairs)
        return
    found = _differences([pair for _, pairs in pieces for pair in pairs])
    if not isinstance(found, str):
        owned = ((result, case) for result, pairs in pieces for case, _ in pairs)
        for (result, case), text in zip(owned, found, strict=True):
            if text is not None:
                result.failures.append(f"{case.label}: {text}")
        return
    before = sum(len(result.failures) for result, _ in pieces)
    _check_shared(pieces[: len(pieces) // 2])
    _check_shared(pieces[len(pieces) // 2 :])
    if sum(len(result.failures) for result, _ in pieces) == before:
        names = " ".join(dict.fromkeys(result.name for result, _ in pieces))
        for result, _ in pieces:
            result.failures.append(f"in one graph of {names}: raised {found}")


def _check_sound(result: Result, pairs: list[tuple[Case, Any]]) -> None:
    float32 = [pair for pair in pairs if pair[0].dtype is torch.float32]
    result.cases += len(pairs)
    result.float32_cases += len(float32)
    if not pairs:
        return
    metrics.reset()
    result.failures += _failures(pairs)
    fallbacks = _fallbacks()
    result.fallbacks = sorted({*result.fallbacks, *fallbacks})
    # The counters cover the whole graph, so only a graph of float32 cases can tell theirs.
    if fallbacks and float32 and not result.float32_fallbacks:
        if len(float32) < len(pairs):
            metrics.reset()
            _failures(float32)
        result.float32_fallbacks = _fallbacks()


def _fallbacks() -> list[str]:
    return [name for name in metrics.counter_names() if name.startswith("aten::")]


def _differences(pairs: list[tuple[Case, Any]]) -> list[str | None] | str:
    """How each case differs when they run as one graph, or else what that raised."""
    interpreted = metrics.counter_value("ExecuteInterpreted")
    try:
        actual = [case.run(_LAZY) for case, _ in pairs]
        mark_step(wait=True)
        if config.backend != "interpreter" and (
            metrics.counter_value("ExecuteInterpreted") != interpreted
        ):
            raise RuntimeError("the graph was interpreted instead of being run by the backend")
        return [
            difference(case, got, wanted) for got, (case, wanted) in zip(actual, pairs, strict=True)
        ]
    except Exception as error:
        raised = _described(error)
    actual = []
    _discard_pending()
    return raised


def _failures(pairs: list[tuple[Case, Any]]) -> list[str]:
    found = _differences(pairs)
    if not isinstance(found, str):
        labelled = zip((case.label for case, _ in pairs), found, strict=True)
        return [f"{label}: {text}" for label, text in labelled if text is not None]
    if len(pairs) == 1:
        return [f"{pairs[0][0].label}: raised {found}"]
    half = len(pairs) // 2
    together = [f"{len(pairs)} cases in one graph, from {pairs[0][0].label}: raised {found}"]
    return _failures(pairs[:half]) or _failures(pairs[half:]) or together


def _error_difference(case: Case, expected: Exception) -> str | None:
    try:
        held = case.run(_LAZY)
        mark_step(wait=True)
        del held
    except Exception as error:
        # PyTorch's patterns are for the CPU's messages, but some miss them in this version.
        pattern = case.error if case.error and re.search(case.error, str(expected)) else ""
        if type(error) is type(expected) and re.search(pattern, str(error)):
            return None
        return f"raised {_described(error)}; eager raises {_described(expected)}"
    finally:
        _discard_pending()
    return f"raised nothing; eager raises {_described(expected)}"


def _discard_pending() -> None:
    """Leave nothing of a failed case for the next, without paying to compile it."""
    backend, config.backend = config.backend, "interpreter"
    with contextlib.suppress(Exception):
        mark_step(wait=True)
    config.backend = backend


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
