"""Which cases a run takes. Every choice follows from the seed and the subject's name."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

DTYPES = ("float32", "float64", "bfloat16", "int64", "bool", "complex64")

_Item = TypeVar("_Item")


@dataclass(frozen=True, slots=True)
class Selection:
    dtypes: Sequence[str] = DTYPES
    samples: int | None = None
    """At most this many samples of a subject for each dtype and form."""
    cases: int | None = None
    """At most this many cases of a subject in all, and as many error samples."""
    seed: int = 0

    def dtypes_among(self, supported: Iterable[torch.dtype]) -> list[torch.dtype]:
        wanted = [getattr(torch, name) for name in self.dtypes]
        return [dtype for dtype in wanted if dtype in set(supported)]

    def choose(self, name: str, groups: Iterable[list[_Item]]) -> list[_Item]:
        """Cases from groups of one dtype and form, spread over as many groups as the limits allow.

        The first two groups go first: they are float32's values and gradients.
        """
        rng = random.Random(f"{self.seed} {name}")
        shuffled = [some(rng, group, self.samples) for group in groups if group]
        shuffled[2:] = some(rng, shuffled[2:], None)
        depth = max(map(len, shuffled), default=0)
        return [group[i] for i in range(depth) for group in shuffled if i < len(group)][
            : self.cases
        ]


def some(rng: random.Random, items: Sequence[_Item], limit: int | None) -> list[_Item]:
    """Up to `limit` items in a random order. A larger limit only adds to them."""
    return rng.sample(items, len(items))[:limit]
