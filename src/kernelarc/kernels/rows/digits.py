"""Where in a tensor each element of a pass lies.

A pass numbers its elements row by row. A position in a tensor is a weighted sum of digits of that number, which can
say what any view or broadcast does.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Uneven(ValueError):
    """A position has no such form, as when a transposed 2 x 3 matrix is reshaped to 3 x 2."""


class Digit(NamedTuple):
    """`number // unit % size * weight`."""

    unit: int
    size: int
    weight: int = 1

    def cut(self, size: int) -> tuple["Digit", "Digit"]:
        """Returns its lower part, of that size, and its upper part."""
        if self.size % size:
            raise Uneven
        return self._replace(size=size), Digit(self.unit * size, self.size // size, self.weight * size)


class Position(NamedTuple):
    digits: tuple[Digit, ...] = ()  # the smallest unit first
    start: int = 0

    @property
    def values(self) -> int:
        """How many values it takes."""
        return math.prod(digit.size for digit in self.digits)

    @property
    def last(self) -> int:
        return self.start + sum((digit.size - 1) * digit.weight for digit in self.digits)


def position_of(digits: Iterable[Digit], start: int = 0) -> Position:
    """Neighbouring digits that count as one are joined, so that equal positions compare equal."""
    joined: list[Digit] = []
    for digit in sorted(digit for digit in digits if digit.size > 1 and digit.weight):
        lower = joined[-1] if joined else None
        if lower and (digit.unit, digit.weight) == (lower.unit * lower.size, lower.weight * lower.size):
            joined[-1] = lower._replace(size=lower.size * digit.size)
        else:
            joined.append(digit)
    return Position(tuple(joined), start)


def flattened(axes: Sequence[Position], strides: Sequence[int], start: int = 0) -> Position:
    """Returns the offset of an element from its position along each axis."""
    pairs = list(zip(axes, strides, strict=True))
    digits = [Digit(unit, size, weight * stride) for axis, stride in pairs for unit, size, weight in axis.digits]
    return position_of(digits, start + sum(axis.start * stride for axis, stride in pairs))


def divided(position: Position, size: int) -> tuple[Position, Position]:
    """Returns the quotient and the remainder."""
    upper = []
    lower = []
    for digit in position.digits:
        if digit.weight % size == 0:
            upper.append(digit)
        elif digit.weight * (digit.size - 1) < size:
            lower.append(digit)
        elif size % digit.weight == 0:
            below, above = digit.cut(size // digit.weight)
            lower.append(below)
            upper.append(above)
        else:
            raise Uneven
    remainder = Position(tuple(lower), position.start % size)
    if remainder.last >= size:
        raise Uneven
    digits = tuple(Digit(unit, count, weight // size) for unit, count, weight in upper)
    return Position(digits, position.start // size), remainder


def unflattened(position: Position, shape: Sequence[int]) -> tuple[Position, ...]:
    """Returns the position along each axis of a contiguous tensor, from the offset."""
    axes = []
    for size in reversed(shape):
        position, axis = divided(position, size)
        axes.append(axis)
    return tuple(reversed(axes))


def by_row_and_column(position: Position, columns: int) -> tuple[Position, Position]:
    """Returns two terms of it: one in digits of the row's number, and one in digits of the column's."""
    of_row = []
    of_column = []
    for digit in position.digits:
        if digit.unit % columns == 0:
            of_row.append(digit._replace(unit=digit.unit // columns))
        elif columns % (digit.unit * digit.size) == 0:
            of_column.append(digit)
        elif columns % digit.unit == 0:
            below, above = digit.cut(columns // digit.unit)
            of_column.append(below)
            of_row.append(above._replace(unit=1))
        else:
            raise Uneven
    return Position(tuple(of_row), position.start), Position(tuple(of_column))


def as_cuda(position: Position, name: str, count: int) -> str:
    """Returns it as an expression of the variable `name`, which is less than `count`."""
    terms = [str(position.start)] if position.start else []
    for unit, size, weight in position.digits:
        quotient = f"{name} / {unit}" if unit > 1 else name
        digit = f"{quotient} % {size}" if unit * size < count else quotient
        terms.append(f"{digit} * {weight}" if weight > 1 else digit)
    return " + ".join(terms) or "0"
