"""Which cases a run takes. Every choice follows from the seed and the subject's name."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from torch_lazy.testing.case import Case, tensors_in

DTYPES = ("float32", "float64", "bfloat16", "int64", "bool", "complex64")

_Item = TypeVar("_Item")


@dataclass(frozen=True, slots=True)
class Candidate:
    """A case that is made only if it is chosen, since a subject can have thousands."""

    inputs: Any
    make: Callable[[], Case | None]

    @classmethod
    def of(cls, case: Case) -> "Candidate":
        return cls(case.inputs, lambda: case)

    def is_trivial(self) -> bool:
        return any(each.numel() <= 1 for each in tensors_in(self.inputs)[:1])


@dataclass(frozen=True, slots=True)
class Selection:
    dtypes: Sequence[str] = DTYPES
    samples: int | None = None
    """At most this many samples of a subject for each dtype and form."""
    cases: int | None = None
    """At most this many cases of a subject in all, and as many error samples."""
    seed: int = 0
    once: bool = False
    """Each sample in one dtype and one form, and no error samples."""
    share: float = 1.0
    """Of the cases that the other limits leave. It is rounded up, so that every subject runs."""

    def dtypes_among(self, supported: Iterable[torch.dtype]) -> list[torch.dtype]:
        wanted = [getattr(torch, name) for name in self.dtypes]
        found = [dtype for dtype in wanted if dtype in set(supported)]
        return found[:1] if self.once else found

    def choose(self, name: str, groups: Iterable[list[Candidate]]) -> list[Case]:
        """Cases from groups of one dtype and form, spread over as many groups as the limits allow.

        The first two groups are float32's values and gradients. They go first, each with a sample
        that has enough elements to show a wrong value.
        """
        rng = random.Random(f"{self.seed} {name}")
        shuffled = [some(rng, group, None) for group in groups if group]
        for group in shuffled[:2]:
            first = next((i for i, each in enumerate(group) if not each.is_trivial()), 0)
            group.insert(0, group.pop(first))
        shuffled[2:] = some(rng, shuffled[2:], None)
        depth = self.samples or max(map(len, shuffled), default=0)
        made = (group[i].make() for i in range(depth) for group in shuffled if i < len(group))
        cases = list(itertools.islice(filter(None, made), self.cases))
        return cases[: math.ceil(len(cases) * self.share)]


def some(rng: random.Random, items: Sequence[_Item], limit: int | None) -> list[_Item]:
    """Up to `limit` items in a random order. A larger limit only adds to them."""
    return rng.sample(items, len(items))[:limit]
