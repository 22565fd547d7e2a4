"""Where in a tensor each element of a product's operand comes from, through any reshapes, permutes and slices.

The operand is [members, rows, terms]. A place is a sum of the digits of those three indices, such as
`row * 4096 + term // 128`, and counts a tensor's elements in row-major order. So a reshape changes no place.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch.fx import Node

from kernelarc.compiler.ir import aten, value
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program

MEMBERS, ROWS, TERMS = range(3)


class Irregular(Exception):
    """No sum of digits describes it."""


class Digit(NamedTuple):
    """Adds `index // unit % count * step`, for the operand's index along `axis`."""

    axis: int
    unit: int
    count: int  # type: ignore[assignment]
    step: int


class Place(NamedTuple):
    extents: tuple[int, ...]  # of the operand
    offset: int = 0
    digits: tuple[Digit, ...] = ()  # sorted, and joined where two can be one

    @property
    def last(self) -> int:
        return self.offset + sum((digit.count - 1) * digit.step for digit in self.digits)

    def unit(self, axis: int) -> int:
        """Returns how many neighbours along this axis share the place. Zero stands for all."""
        return min((digit.unit for digit in self.digits if digit.axis == axis), default=0)

    def plus(self, digits: Iterable[Digit], offset: int = 0) -> "Place":
        joined: list[Digit] = []
        for digit in sorted((*self.digits, *digits)):
            low = joined[-1] if joined else None
            if low and (low.axis, low.unit * low.count, low.step * low.count) == (digit.axis, digit.unit, digit.step):
                digit = joined.pop()._replace(count=low.count * digit.count)
            count = min(digit.count, -(-self.extents[digit.axis] // digit.unit))
            if count > 1 and digit.step:
                joined.append(digit._replace(count=count))
        return Place(self.extents, self.offset + offset, tuple(joined))

    def times(self, factor: int) -> "Place":
        digits = [digit._replace(step=digit.step * factor) for digit in self.digits]
        return Place(self.extents).plus(digits, self.offset * factor)

    def split(self, size: int) -> tuple["Place", "Place"]:
        """Returns `divmod(self, size)`."""
        high = []
        low = []
        for digit in self.digits:
            if digit.step % size == 0:
                high.append(digit._replace(step=digit.step // size))
            elif digit.step * (digit.count - 1) < size:
                low.append(digit)
            else:
                count = size // digit.step
                is_last = digit.unit * digit.count >= self.extents[digit.axis]
                if size % digit.step or (digit.count % count and not is_last):
                    raise Irregular
                low.append(digit._replace(count=count))
                high.append(Digit(digit.axis, digit.unit * count, -(-digit.count // count), 1))
        remainder = Place(self.extents).plus(low, self.offset % size)
        if remainder.last >= size:
            raise Irregular
        return Place(self.extents).plus(high, self.offset // size), remainder

    def indices(self, shape: Sequence[int]) -> list["Place"]:
        """Returns its index along each axis of a tensor."""
        found = []
        rest = self
        for size in reversed(shape[1:]):
            rest, index = rest.split(size)
            found.append(index)
        return [rest, *reversed(found)][: len(shape)]

    def in_view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Place":
        """From a place in a view, returns the place in the dense tensor that it is a view of."""
        sizes: list[int] = []
        steps: list[int] = []
        for size, stride in zip(shape, strides, strict=True):
            if sizes and steps[-1] == size * stride:  # two axes that are as one need not be told apart
                sizes[-1] *= size
                steps[-1] = stride
            elif size > 1:
                sizes.append(size)
                steps.append(stride)
        return combined(self.extents, self.indices(sizes), steps).plus((), offset)

    def in_broadcast(self, shape: Sequence[int], source: Sequence[int]) -> "Place":
        """From a place in a tensor of that `shape`, returns the place in a `source` that is broadcast to it."""
        padded = [1] * (len(shape) - len(source)) + list(source)
        strides = [stride if size > 1 else 0 for size, stride in zip(padded, dense_strides(padded), strict=True)]
        return self.in_view(shape, strides)

    def by_parity(self) -> tuple["Place", "Place"]:
        """Returns the places of the even terms and of the odd ones."""
        lowest = next((digit for digit in self.digits if (digit.axis, digit.unit) == (TERMS, 1)), None)
        if lowest is None or lowest.count % 2:
            raise Irregular
        others = self._replace(digits=tuple(digit for digit in self.digits if digit != lowest))
        even = others.plus([Digit(TERMS, 2, lowest.count // 2, 2 * lowest.step)])
        return even, even.plus((), lowest.step)


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def combined(extents: tuple[int, ...], indices: Sequence[Place], strides: Sequence[int]) -> Place:
    total = Place(extents)
    for index, stride in zip(indices, strides, strict=True):
        moved = index.times(stride)
        total = total.plus(moved.digits, moved.offset)
    return total


def whole(extents: tuple[int, ...], strides: Sequence[int] | None = None) -> Place:
    """Returns the place of each element in the operand itself, or in a tensor that has these strides for its axes."""
    strides = strides or dense_strides(extents)
    return Place(extents).plus(Digit(axis, 1, extents[axis], strides[axis]) for axis in range(len(extents)))


def _cuts(place: Place, count: int) -> list[tuple[Digit, int, int]]:
    """Returns each digit from the outermost, with its axis in a tensor of `count` elements: the size, and the start."""
    found = []
    outer = count
    for digit in sorted(place.digits, key=lambda digit: -digit.step):
        start = place.offset % outer // digit.step
        if outer % digit.step or start + digit.count > outer // digit.step:
            raise Irregular
        found.append((digit, outer // digit.step, start))
        outer = digit.step
    return found


def require_view(place: Place, count: int) -> None:
    """Raises Irregular unless `view_at` can take it from a tensor of `count` elements."""
    _cuts(place, count)
    for axis, grouped in itertools.groupby(place.digits, lambda digit: digit.axis):
        digits = list(grouped)
        has_gaps = any(low.unit * low.count != high.unit for low, high in itertools.pairwise(digits))
        if has_gaps or digits[-1].unit * digits[-1].count < place.extents[axis]:
            raise Irregular
    if place.unit(MEMBERS) > 1:
        raise Irregular


def view_at(program: Program, node: Node, place: Place) -> Node:
    """Returns the entries at a place as [members, rows, terms], each once. It is a copy only if it must be."""
    cuts = _cuts(place, value(node).numel())
    innermost = cuts[-1][0].step if cuts else value(node).numel()
    sides = [(size, start, digit.count) for digit, size, start in cuts]
    if innermost > 1:
        sides.append((innermost, place.offset % innermost, 1))
    order = sorted(range(len(cuts)), key=lambda at: (cuts[at][0].axis, -cuts[at][0].unit))
    if order != sorted(order) or any(count < size for size, _, count in sides):
        node = shaped(program, node, [size for size, _, _ in sides])
        for axis, (size, start, count) in enumerate(sides):
            if count < size:
                node = program.call(aten.narrow.default, node, axis, start, count)
        node = program.permuted(node, [*order, *range(len(cuts), len(sides))])
    shape = [math.prod(digit.count for digit in place.digits if digit.axis == axis) for axis in (MEMBERS, ROWS, TERMS)]
    node = shaped(program, node, shape)
    for axis, size in enumerate(shape):
        needed = -(-place.extents[axis] // (place.unit(axis) or place.extents[axis]))
        if needed < size:
            node = program.call(aten.narrow.default, node, axis, 0, needed)
    return node
