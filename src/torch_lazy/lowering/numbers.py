"""Which scalars and offsets a compiled graph takes as inputs, and which it holds as constants."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy.graph.builder import Builder
from torch_lazy.graph.node import Value


@dataclass(frozen=True, slots=True)
class Scalar:
    """A number on the tape, before it is known whether it will be a constant or an input."""

    position: int
    example: Any


class Numbers:
    """Run-time numbers travel in one vector per dtype: a tensor each would cost more than they do.

    Every use of a number goes through `constant` or `tensor`, so each constant gets a guard.
    """

    def __init__(self, builder: Builder, values: Sequence[Any], varying: Collection[int]) -> None:
        self._builder = builder
        self._values = values
        self._varying = varying
        self.guarded: set[int] = set()
        self.vectors: dict[Value, list[int]] = {}
        """Each input vector, and the positions of the numbers in it."""
        self._vector_of: dict[torch.dtype, Value] = {}

    def scalar(self, position: int) -> Scalar:
        return Scalar(position, self._values[position])

    def has_varied(self, scalar: Scalar) -> bool:
        return scalar.position in self._varying

    def constant(self, scalar: Scalar) -> Any:
        self.guarded.add(scalar.position)
        return scalar.example

    def tensor(self, scalar: Scalar, dtype: torch.dtype) -> Value:
        """The number as a 0-d value of `dtype`, read at run time."""
        carrier = _carrier(scalar.example, dtype)
        if carrier not in self._vector_of:
            self._vector_of[carrier] = self._builder.value(carrier, (0,))
            self.vectors[self._vector_of[carrier]] = []
        vector = self._vector_of[carrier]
        positions = self.vectors[vector]
        positions.append(scalar.position)
        # The vector's length is known only at the end, and nothing reads it before then.
        object.__setattr__(vector, "shape", (len(positions),))
        return self._builder.cast(self._builder.element(vector, len(positions) - 1), dtype)

    def offset(self, position: int) -> int | Value:
        scalar = self.scalar(position)
        has_varied = self.has_varied(scalar)
        return self.tensor(scalar, torch.int64) if has_varied else self.constant(scalar)


def _carrier(example: Any, dtype: torch.dtype) -> torch.dtype:
    if isinstance(example, complex):
        return torch.complex128
    if dtype is torch.float32:
        return dtype
    return torch.float64 if isinstance(example, float) else torch.int64
