"""Writing the integers of a family of programs as polynomials in a few symbols.

A fit is a guess from a few examples. It is safe because `Fit.sizes_for` checks every integer.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from torch_lazy.graph.sizes import NotPolynomial, Symbols, sizes_at

MAX_SYMBOLS = 8

Integers: TypeAlias = Sequence[tuple[int, ...]]
_Column: TypeAlias = tuple[int, ...]
"""What one integer was in each example."""


class Fit:
    def __init__(self, examples: Sequence[Integers]) -> None:
        """The last example stands for the others wherever a compiler needs a value."""
        items = list(zip(*examples, strict=True))
        columns = {item: list(zip(*item, strict=True)) for item in dict.fromkeys(items)}
        self.symbols = Symbols(())
        self._bases: list[_Column] = []
        self._linear: dict[_Column, Any] = {}
        """The sizes that are linear in one symbol, and so may be factors of others."""
        distinct = dict.fromkeys(itertools.chain.from_iterable(columns.values()))
        # Sizes come before the strides that are their products.
        ordered = sorted(distinct, key=lambda each: (min(each) < 2, sum(each)))
        self._formulas = [
            self._symbol_for(each) if (known := self.formula(each)) is None else known
            for each in ordered
        ]

        place = {column: i for i, column in enumerate(ordered)}
        self._templates = [[place[each] for each in own] for own in columns.values()]
        number = {item: i for i, item in enumerate(columns)}
        self._uses = [number[item] for item in items]
        self._sources = [
            next((i, columns[x].index(base)) for i, x in enumerate(items) if base in columns[x])
            for base in self._bases
        ]

    def integers(self, values: Sequence[Any]) -> list[tuple[Any, ...]]:
        """A program's integers, given the symbols' values, or the symbols themselves."""
        look_up = sizes_at(self._formulas, values).__getitem__
        filled = [tuple(map(look_up, each)) for each in self._templates]
        return [filled[i] for i in self._uses]

    def sizes_for(self, integers: Integers) -> tuple[int, ...] | None:
        """The symbols' values for a program of the family, or None if the fit is wrong for it."""
        values = tuple(integers[item][index] for item, index in self._sources)
        fits = min(values) >= 2 and self.integers(values) == integers
        return values if fits and self.symbols.allow(values) else None

    def formula(self, column: _Column) -> Any:
        """The column in the symbols so far, or None if it cannot be written in them."""
        if len(set(column)) == 1:
            return column[0]
        for number, base in enumerate(self._bases):
            if line := _line_through(base, column):
                size = line[0] * self.symbols[number] + line[1]
                self._linear.setdefault(column, size)
                return size
        for factors in self._products():
            product, size = (1,) * len(column), 1
            for each in factors:
                product = tuple(a * b for a, b in zip(product, each, strict=True))
                size *= self._linear[each]
            line = _line_through(product, column)
            if line and not line[1]:
                return line[0] * size
        return None

    def _products(self) -> Iterable[tuple[_Column, ...]]:
        factors = list(self._linear)[:24]
        for degree in (2, 3, 4):
            yield from itertools.combinations_with_replacement(factors, degree)

    def _symbol_for(self, column: _Column) -> Any:
        if len(self._bases) == MAX_SYMBOLS or column[-1] < 2:
            raise NotPolynomial("the sizes do not follow from a few symbols")
        self._bases.append(column)
        self.symbols.examples += (column[-1],)
        self._linear[column] = self.symbols[len(self._bases) - 1]
        return self._linear[column]


def _line_through(xs: _Column, ys: _Column) -> tuple[int, int] | None:
    """Integers a and b for which y = a * x + b, if there are any."""
    low, high = xs.index(min(xs)), xs.index(max(xs))
    slope = (ys[high] - ys[low]) // (xs[high] - xs[low] or 1)
    intercept = ys[low] - slope * xs[low]
    fits = all(y == slope * x + intercept for x, y in zip(xs, ys, strict=True))
    return (slope, intercept) if fits else None
