"""Symbolic sizes: polynomials with integer coefficients, in symbols that are bound on each run."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

Terms: TypeAlias = tuple[tuple[tuple[int, ...], int], ...]
"""Each term's symbols, by number and with repeats, and its coefficient. The highest comes first."""


class NotPolynomial(ArithmeticError):
    """A size cannot be written in the symbols."""


class Symbols:
    """The symbols of one graph, and what has been assumed of them."""

    def __init__(self, examples: Sequence[int]) -> None:
        self.examples = tuple(examples)
        self.assumed: set[Terms] = set()
        """Polynomials that must not be negative."""

    def __getitem__(self, number: int) -> "Size":
        return Size((((number,), 1),), self)

    def allow(self, values: Sequence[int]) -> bool:
        return all(_total(terms, values) >= 0 for terms in self.assumed)


class Size:
    """A size that differs between runs of a graph. `size.at(values)` is its value in one.

    Equality means the same polynomial. An ordering is answered from the examples, and the graph
    is then used only for values that give the same answer.
    """

    __slots__ = ("_symbols", "_terms")

    def __init__(self, terms: Terms, symbols: Symbols) -> None:
        self._terms = terms
        self._symbols = symbols

    def at(self, values: Sequence[Any]) -> Any:
        """Its value, given one for each symbol: integers, or anything that adds and multiplies."""
        return _total(self._terms, values)

    def _made_of(self, terms: Iterable[tuple[tuple[int, ...], int]]) -> Any:
        sums: dict[tuple[int, ...], int] = collections.defaultdict(int)
        for factors, coefficient in terms:
            sums[tuple(sorted(factors))] += coefficient
        kept = sorted((x for x in sums.items() if x[1]), key=lambda x: (-len(x[0]), x[0]))
        return Size(tuple(kept), self._symbols) if kept and kept[0][0] else sums[()]

    def __add__(self, other: Any) -> Any:
        return self._made_of((*self._terms, *_terms_of(other)))

    def __mul__(self, other: Any) -> Any:
        return self._made_of((f + g, a * b) for f, a in self._terms for g, b in _terms_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _long_division(self, dividend: Any, divisor: Any) -> tuple[Any, Any]:
        leading, unit = _terms_of(divisor)[0]
        quotient = remainder = 0
        while dividend != 0:
            factors, coefficient = _terms_of(dividend)[0]
            rest = collections.Counter(factors) - collections.Counter(leading)
            if rest.total() + len(leading) == len(factors) and coefficient // unit:
                term = self._made_of([(tuple(rest.elements()), coefficient // unit)])
                quotient, dividend = quotient + term, dividend - term * divisor
            else:
                term = self._made_of([(factors, coefficient)])
                remainder, dividend = remainder + term, dividend - term
        return quotient, remainder

    def _divided(self, dividend: Any, divisor: Any) -> tuple[Any, Any]:
        quotient, remainder = self._long_division(dividend, divisor)
        if remainder < 0:  # As for the offset of a last element.
            quotient, remainder = quotient - 1, remainder + divisor
        if not 0 <= remainder < divisor:
            raise NotPolynomial(f"({dividend}) // ({divisor}) is not a polynomial")
        return quotient, remainder

    def __floordiv__(self, other: Any) -> Any:
        return self._divided(self, other)[0]

    def __rfloordiv__(self, other: Any) -> Any:
        return self._divided(other, self)[0]

    def __mod__(self, other: Any) -> Any:
        return self._divided(self, other)[1]

    def __rmod__(self, other: Any) -> Any:
        return self._divided(other, self)[1]

    def __ge__(self, other: Any) -> bool:
        excess = self - other
        if isinstance(excess, int):
            return excess >= 0
        holds: bool = excess.at(self._symbols.examples) >= 0
        self._symbols.assumed.add((excess if holds else -1 - excess)._terms)
        return holds

    def __gt__(self, other: Any) -> bool:
        return self >= other + 1

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __eq__(self, other: object) -> bool:
        alike = isinstance(other, Size) and self._symbols is other._symbols
        return alike and self._terms == _terms_of(other)

    def __hash__(self) -> int:
        return hash(self._terms)

    def __repr__(self) -> str:
        terms = (
            "*".join([*[str(c)] * (c != 1 or not factors), *(f"s{i}" for i in factors)])
            for factors, c in self._terms
        )
        return " + ".join(terms).replace("+ -", "- ")


def _terms_of(size: Any) -> Terms:
    return size._terms if isinstance(size, Size) else (((), operator.index(size)),)


def _total(terms: Terms, values: Sequence[Any]) -> Any:
    products = (math.prod([values[i] for i in factors], start=c) for factors, c in terms)
    return functools.reduce(operator.add, products)


def common_divisor(a: Any, b: Any) -> Any:
    """A divisor of both: the greatest for integers, and `a` wherever that divides `b`."""
    size = a if isinstance(a, Size) else b
    if not isinstance(size, Size):
        return math.gcd(a, b)
    if size._long_division(b, a)[1] == 0:
        return a
    terms = (*_terms_of(a), *_terms_of(b))
    shared = functools.reduce(operator.and_, (collections.Counter(each) for each, _ in terms))
    return size._made_of([(tuple(shared.elements()), math.gcd(*(c for _, c in terms)))])


def divides(divisor: Any, dividend: Any) -> bool:
    """Whether it does so for all values of the symbols."""
    size = divisor if isinstance(divisor, Size) else dividend
    if not isinstance(size, Size):
        return bool(dividend % divisor == 0)
    return bool(size._long_division(dividend, divisor)[1] == 0)


def map_sizes(function: Callable[[Size], Any], tree: Any) -> Any:
    """Nested tuples and lists with `function` applied to each symbolic size in them."""
    if isinstance(tree, (tuple, list)):
        return (list if isinstance(tree, list) else tuple)(map_sizes(function, x) for x in tree)
    return function(tree) if isinstance(tree, Size) else tree


def sizes_at(tree: Any, values: Sequence[Any]) -> Any:
    return map_sizes(lambda size: size.at(values), tree)
