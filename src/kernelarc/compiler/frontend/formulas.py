"""How a number depends on the sizes of a bucket, from its values at a few of them."""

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

    def as_source(self, sizes: Sequence[str]) -> str:
        factors = [size for size, power in zip(sizes, self.powers, strict=True) for _ in range(power)]
        if self.factor != 1:
            factors.insert(0, str(self.factor))
        product = " * ".join(factors)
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


def fit_tree(trees: Sequence[Any], points: Sequence[Point]) -> Any:
    """The first of `trees`, with a formula in the place of each whole number that differs among them."""
    first = trees[0]
    if all(type(tree) is int for tree in trees):
        return fit(trees, points)
    if isinstance(first, list | tuple) and all(type(n) is type(first) and len(n) == len(first) for n in trees):
        parts = [fit_tree(column, points) for column in zip(*trees, strict=True)]
        return parts if isinstance(first, list) else tuple(parts)
    if isinstance(first, dict) and all(isinstance(tree, dict) and tree.keys() == first.keys() for tree in trees):
        return {key: fit_tree([tree[key] for tree in trees], points) for key in first}
    if any(repr(tree) != repr(first) for tree in trees):
        raise NoFormula(f"{first!r:.40} changes with the size")
    return first


def each_formula(tree: Any, change: Any) -> Any:
    if isinstance(tree, Formula):
        return change(tree)
    if isinstance(tree, dict):
        return {key: each_formula(item, change) for key, item in tree.items()}
    return type(tree)(each_formula(item, change) for item in tree) if type(tree) in (list, tuple) else tree
