"""What a run's workers do. It can be pickled, for a worker that cannot be forked."""

import argparse
import contextlib
import dataclasses
import fnmatch
import functools
import pkgutil
import random
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torch_lazy.backends import topology
from torch_lazy.backends.registry import register_backend
from torch_lazy.config import config
from torch_lazy.runtime.compile import jobs
from torch_lazy.runtime.faults import MismatchWarning, UncompiledOpWarning
from torch_lazy.testing.check import check, check_together
from torch_lazy.testing.packing import Pack
from torch_lazy.testing.results import Result
from torch_lazy.testing.selection import Selection, some
from torch_lazy.trace.ops import shape_inference

if TYPE_CHECKING:
    from torch_lazy.testing.suites import Subject


@dataclasses.dataclass
class Job:
    options: argparse.Namespace
    selection: Selection
    cache_dir: Path
    exceptions: Collection[str] = ()

    @functools.cached_property
    def subjects(self) -> list["Subject"]:
        return _chosen_subjects(self.options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.options, self.selection, self.cache_dir, self.exceptions)

    def try_backend(self, index: int) -> Result:
        try:
            self._configure()
        except Exception as error:
            return Result("", "", failures=[str(error)])
        return Result("", "")

    def check_subject(self, index: int) -> Result:
        self._configure()
        subject = self.subjects[index]
        return _check_subject(subject, self.selection, subject.name in self.exceptions)

    def count_cases(self, index: int) -> int:
        self._configure()
        with _failing_on_hidden_faults():
            return len(self.subjects[index].cases(self.selection))

    def check_pack(self, pack: Pack) -> list[Result]:
        self._configure()
        work = []
        with _failing_on_hidden_faults():
            for index, start, stop in pack:
                subject = self.subjects[index]
                cases = subject.cases(self.selection)[start:stop]
                work.append((Result(subject.suite, subject.name), cases))
            check_together(work)
        return [result for result, _ in work]

    def _configure(self) -> None:
        """Only workers call this: a backend may start threads, which a fork would lose."""
        options = self.options
        if ":" in options.backend and config.backend != options.backend:
            register_backend(options.backend, pkgutil.resolve_name(options.backend))
        config.backend = options.backend
        config.compile = "blocking"
        config.check = "off"  # Or the interpreter's values would stand in for the backend's.
        jobs.MAX_UNCOMPILED_OPS = 0  # Or one failure would keep the op from every later subject.
        # An executable stored by an earlier run would hide what the backend does now.
        config.cache_dir = self.cache_dir
        if options.meta_shapes:
            shape_inference.REAL_KERNEL_LIMIT = -1
        if options.device_type:
            config.device_type = options.device_type
        topology.claim(torch.device("lazy"))  # Eager runs on the hardware that this settles.


@contextlib.contextmanager
def _failing_on_hidden_faults() -> Iterator[None]:
    """A program gets eager's answers after these warnings, but not from the backend."""
    with warnings.catch_warnings(action="ignore"):
        for category in (MismatchWarning, UncompiledOpWarning):
            warnings.simplefilter("error", category)
        yield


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
    with _failing_on_hidden_faults():
        check(result, subject.cases(selection))
        if is_listed and not result.failures:
            # The limits may have left out the cases that differ.
            everything = subject.cases(Selection(seed=selection.seed))
            check(result, everything, until_failure=True)
    return result
