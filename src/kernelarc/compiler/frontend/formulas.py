"""How a number depends on the sizes of a span, from its values at a few of them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Point = Sequence[int]
_HIGHEST_POWER = 2


class NoFormula(Exception):
    pass


class Formula(NamedTuple):
    """A multiple of a product of sizes, plus a constant."""

    factor: int
    powers: tuple[int, ...]
    constant: int

    def at(self, sizes: Sequence[Any]) -> Any:
        factors = [size**power for size, power in zip(sizes, self.powers, strict=True) if power]
        return self.factor * math.prod(factors) + self.constant

    def spelled(self, sizes: Sequence[str]) -> str:
        factors = [size for size, power in zip(sizes, self.powers, strict=True) for _ in range(power)]
        product = " * ".join([str(self.factor)] * (self.factor != 1) + factors)
        return f"{product} {'+' if self.constant > 0 else '-'} {abs(self.constant)}" if self.constant else product

    def is_size(self, which: int) -> bool:
        return self == (1, tuple(int(index == which) for index in range(len(self.powers))), 0)


def fit(values: Sequence[int], points: Sequence[Point]) -> int | Formula:
    """Two points fix a formula, and the others must bear it out."""
    if len(set(values)) == 1:
        return values[0]
    for powers in sorted(itertools.product(range(_HIGHEST_POWER + 1), repeat=len(points[0])), key=sum):
        terms = [Formula(1, powers, 0).at(point) for point in points]
        if (other := next((index for index, term in enumerate(terms) if term != terms[0]), None)) is not None:
            factor = (values[other] - values[0]) // (terms[other] - terms[0])
            formula = Formula(factor, powers, values[0] - factor * terms[0])
            if [formula.at(point) for point in points] == list(values):
                return formula
    raise NoFormula(f"the numbers {list(values)} follow no simple rule")


def fit_nest(nests: Sequence[Any], points: Sequence[Point]) -> Any:
    """The first of `nests`, with a formula in the place of each whole number that differs among them."""
    first = nests[0]
    if all(type(nest) is int for nest in nests):
        return fit(nests, points)
    if isinstance(first, list | tuple) and all(type(n) is type(first) and len(n) == len(first) for n in nests):
        parts = [fit_nest(column, points) for column in zip(*nests, strict=True)]
        return parts if isinstance(first, list) else tuple(parts)
    if isinstance(first, dict) and all(isinstance(nest, dict) and nest.keys() == first.keys() for nest in nests):
        return {key: fit_nest([nest[key] for nest in nests], points) for key in first}
    if any(repr(nest) != repr(first) for nest in nests):
        raise NoFormula(f"{first!r:.40} changes with the size")
    return first


def each_formula(nest: Any, change: Any) -> Any:
    if isinstance(nest, Formula):
        return change(nest)
    if isinstance(nest, dict):
        return {key: each_formula(item, change) for key, item in nest.items()}
    return type(nest)(each_formula(item, change) for item in nest) if type(nest) in (list, tuple) else nest
