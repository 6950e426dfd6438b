"""Compare a backend with eager on PyTorch's own operator, module and optimizer samples."""

import argparse
import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from torch_lazy.config import chosen_settings, config
from torch_lazy.device import native_path
from torch_lazy.testing import report, workers
from torch_lazy.testing.job import Job
from torch_lazy.testing.packing import Pack, packed, starts_of
from torch_lazy.testing.results import Result, ResultsFile
from torch_lazy.testing.selection import DTYPES, Selection
from torch_lazy.testing.workers import Done, Task

if TYPE_CHECKING:
    from torch_lazy.testing.suites import Subject

_SUITES = ("ops", "modules", "optimizers")


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m torch_lazy.testing", description=__doc__)
    add = parser.add_argument
    add("--backend", default=config.backend, help="a backend's name, or module:factory")
    chosen_type = config.device_type if "device_type" in chosen_settings else None
    add("--device-type", default=chosen_type, help="such as cuda; by default, the backend's own")
    add("--suites", nargs="+", choices=_SUITES, default=_SUITES)
    add("--only", nargs="+", metavar="NAME", help="such as add, 'linalg.*', nn.GRU or optim.SGD")
    add("--dtypes", nargs="+", choices=(*DTYPES, "float16", "int32", "uint8"), default=DTYPES)
    add("--samples", type=_positive, metavar="N", help="samples for each dtype and form, at most")
    add("--cases", type=_positive, metavar="N", help="cases for each subject, at most")
    add("--slice", type=_positive, metavar="N", help="subjects from each suite, at most")
    add("--once", action="store_true", help="each sample in one dtype and form, in full graphs")
    add("--share", type=_fraction, default=1.0, metavar="F", help="of each subject's cases")
    add("--seed", type=int, default=0, help="decides the data, and what the limits choose")
    add("--meta-shapes", action="store_true", help="infer shapes as for large tensors")
    add("--exceptions", type=Path, action="append", default=[], metavar="TOML", help="more of them")
    add("--results", type=Path, metavar="FILE", help="keep results here, and resume from it")
    add("--retry", action="store_true", help="when resuming, run what failed again")
    add("--jobs", type=_positive, default=1, metavar="N", help="worker processes")
    add("--timeout", type=_positive, default=1800, metavar="SECONDS", help="for a subject or graph")
    return parser


def _require_backend(job: Job) -> None:
    for _, outcome in _run_all(job.try_backend, [0], job.options):
        for problem in [outcome] if isinstance(outcome, str) else outcome.failures:
            raise ValueError(f"cannot load the backend {job.options.backend!r}: {problem}")


def _run_all(
    work: Callable[[Task], Done], tasks: Sequence[Task], options: argparse.Namespace
) -> Iterator[tuple[Task, Done | str]]:
    # Loading PyTorch's databases starts CUDA, which a forked process then cannot use.
    start = "spawn" if options.device_type == "cuda" else "fork"
    return workers.run_all(work, tasks, options.jobs, options.timeout, start)


def _run_singly(job: Job, indices: Sequence[int]) -> Iterator[Result]:
    for index, outcome in _run_all(job.check_subject, indices, job.options):
        subject = job.subjects[index]
        if isinstance(outcome, str):
            outcome = Result(subject.suite, subject.name, failures=[outcome])
        yield outcome


def _run_packed(job: Job, indices: Sequence[int], file: ResultsFile) -> Iterator[Result]:
    """A subject's result so far, after each piece of it."""
    counts = _run_all(job.count_cases, indices, job.options)
    cases = {i: count if isinstance(count, int) else 0 for i, count in counts}
    results = {}
    for i in indices:
        subject = job.subjects[i]
        begun = file.results.get(subject.name)
        fresh = Result(subject.suite, subject.name, pending=starts_of(cases[i]))
        results[i] = begun if begun and begun.pending else fresh
    packs = packed(cases, {i: result.pending for i, result in results.items()})
    while packs:
        suspects: list[Pack] = []
        for pack, outcome in _run_all(job.check_pack, packs, job.options):
            if isinstance(outcome, str) and len(pack) > 1:
                suspects += [(piece,) for piece in pack]
                continue
            parts = [Result("", "", failures=[outcome])] if isinstance(outcome, str) else outcome
            for piece, part in zip(pack, parts, strict=True):
                result = results[piece.subject]
                result.cases += part.cases
                result.failures += part.failures
                result.pending.remove(piece.start)
                yield result
        packs = suspects


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status: 0 if all that differs is listed, and all that is listed differs."""
    parser = _parser()
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="torch_lazy_conformance_") as cache_dir:
        return _run(parser, options, Path(cache_dir))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace, cache_dir: Path) -> int:
    selection = Selection(
        options.dtypes, options.samples, options.cases, options.seed, options.once, options.share
    )
    settings = {
        "backend": options.backend,
        "device_type": options.device_type,
        "torch": torch.__version__,
        "meta_shapes": options.meta_shapes,
        **dataclasses.asdict(selection),
    }
    tables = ["all", options.backend, *(["meta-shapes"] if options.meta_shapes else [])]
    native_path.copy_library_to(cache_dir)
    job = Job(options, selection, cache_dir)
    try:
        _require_backend(job)
        job.exceptions = exceptions = report.exceptions_for(tables, options.exceptions)
        subjects = job.subjects
        file = ResultsFile(options.results, settings)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    def is_due(subject: "Subject") -> bool:
        done = file.results.get(subject.name)
        return done is None or bool(done.pending) or (options.retry and bool(done.failures))

    due = [i for i, subject in enumerate(subjects) if is_due(subject)]
    count = 0
    for result in _run_packed(job, due, file) if options.once else _run_singly(job, due):
        file.add(result)
        if not result.pending:
            count += 1
            verdict = "differs" if result.failures else "ok"
            print(f"[{count}/{len(due)}] {result.name}: {verdict}", file=sys.stderr, flush=True)
    results = [file.results[x.name] for x in subjects]
    return 0 if report.summarise(results, exceptions, values_only=options.once) else 1


if __name__ == "__main__":
    sys.exit(main())
