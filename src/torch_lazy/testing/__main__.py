"""Compare a backend with CPU eager on PyTorch's own operator, module and optimizer samples."""

import argparse
import dataclasses
import fnmatch
import pkgutil
import random
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from torch_lazy.backends.registry import register_backend
from torch_lazy.config import config
from torch_lazy.testing import report, workers
from torch_lazy.testing.check import check
from torch_lazy.testing.results import Result, ResultsFile
from torch_lazy.testing.selection import DTYPES, Selection, some
from torch_lazy.trace import shapes

if TYPE_CHECKING:
    from torch_lazy.testing.suites import Subject

_SUITES = ("ops", "modules", "optimizers")


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m torch_lazy.testing", description=__doc__)
    add = parser.add_argument
    add("--backend", default=config.backend, help="a backend's name, or module:factory")
    add("--suites", nargs="+", choices=_SUITES, default=_SUITES)
    add("--only", nargs="+", metavar="NAME", help="such as add, 'linalg.*', nn.GRU or optim.SGD")
    add("--dtypes", nargs="+", choices=(*DTYPES, "float16", "int32", "uint8"), default=DTYPES)
    add("--samples", type=_positive, metavar="N", help="samples for each dtype and form, at most")
    add("--cases", type=_positive, metavar="N", help="cases for each subject, at most")
    add("--slice", type=_positive, metavar="N", help="subjects from each suite, at most")
    add("--seed", type=int, default=0, help="decides the data, and what the limits choose")
    add("--meta-shapes", action="store_true", help="infer shapes as for large tensors")
    add("--exceptions", type=Path, action="append", default=[], metavar="TOML", help="more of them")
    add("--results", type=Path, metavar="FILE", help="keep results here, and resume from it")
    add("--retry", action="store_true", help="when resuming, run what failed again")
    add("--jobs", type=_positive, default=1, metavar="N", help="worker processes")
    add("--timeout", type=_positive, default=1800, metavar="SECONDS", help="for each subject")
    return parser


def _configure(options: argparse.Namespace, cache_dir: Path) -> None:
    """Only workers call this: a backend may start threads, which a fork would lose."""
    if ":" in options.backend and config.backend != options.backend:
        register_backend(options.backend, pkgutil.resolve_name(options.backend))
    config.backend = options.backend
    config.compile = "blocking"
    # An executable stored by an earlier run would hide what the backend does now.
    config.cache_dir = cache_dir
    if options.meta_shapes:
        shapes.REAL_KERNEL_LIMIT = -1


def _require_backend(options: argparse.Namespace, cache_dir: Path) -> None:
    def attempt(index: int) -> Result:
        try:
            _configure(options, cache_dir)
        except Exception as error:
            return Result("", "", failures=[str(error)])
        return Result("", "")

    for _, outcome in workers.run_all(attempt, [0], 1, options.timeout):
        for problem in [outcome] if isinstance(outcome, str) else outcome.failures:
            raise ValueError(f"cannot load the backend {options.backend!r}: {problem}")


def _chosen_subjects(options: argparse.Namespace) -> list["Subject"]:
    try:
        from torch_lazy.testing.suites import subjects
    except ModuleNotFoundError as error:
        raise ValueError(
            f"PyTorch's test suites need {error.name}; pip install 'torch-lazy[testing]'"
        ) from None

    found = [each for each in subjects() if each.suite in options.suites]
    if options.only:
        names = [each.name for each in found]
        for pattern in options.only:
            if not fnmatch.filter(names, pattern):
                raise ValueError(f"nothing in {', '.join(options.suites)} is named {pattern!r}")
        found = [x for x in found if any(fnmatch.fnmatch(x.name, each) for each in options.only)]
    kept = {
        name
        for suite in options.suites
        for name in some(
            random.Random(options.seed), [x.name for x in found if x.suite == suite], options.slice
        )
    }
    return [each for each in found if each.name in kept]


def _check_subject(subject: "Subject", selection: Selection, is_listed: bool) -> Result:
    result = Result(subject.suite, subject.name)
    with warnings.catch_warnings(action="ignore"):
        check(result, subject.cases(selection))
        if is_listed and not result.failures:
            # The limits may have left out the cases that differ.
            everything = subject.cases(Selection(seed=selection.seed))
            check(result, everything, until_failure=True)
    return result


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status: 0 if all that differs is listed, and all that is listed differs."""
    parser = _parser()
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="torch_lazy_conformance_") as cache_dir:
        return _run(parser, options, Path(cache_dir))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace, cache_dir: Path) -> int:
    selection = Selection(options.dtypes, options.samples, options.cases, options.seed)
    settings = {
        "backend": options.backend,
        "torch": torch.__version__,
        "meta_shapes": options.meta_shapes,
        **dataclasses.asdict(selection),
    }
    tables = ["all", options.backend, *(["meta-shapes"] if options.meta_shapes else [])]
    try:
        _require_backend(options, cache_dir)
        exceptions = report.exceptions_for(tables, options.exceptions)
        subjects = _chosen_subjects(options)
        file = ResultsFile(options.results, settings)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    def is_due(subject: "Subject") -> bool:
        done = file.results.get(subject.name)
        return done is None or (options.retry and bool(done.failures))

    def work(index: int) -> Result:
        _configure(options, cache_dir)
        return _check_subject(subjects[index], selection, subjects[index].name in exceptions)

    due = [i for i, subject in enumerate(subjects) if is_due(subject)]
    outcomes = workers.run_all(work, due, options.jobs, options.timeout)
    for count, (index, outcome) in enumerate(outcomes, 1):
        subject = subjects[index]
        if isinstance(outcome, str):
            outcome = Result(subject.suite, subject.name, failures=[outcome])
        file.add(outcome)
        verdict = "differs" if outcome.failures else "ok"
        print(f"[{count}/{len(due)}] {subject.name}: {verdict}", file=sys.stderr, flush=True)
    return 0 if report.summarise([file.results[x.name] for x in subjects], exceptions) else 1


if __name__ == "__main__":
    sys.exit(main())
