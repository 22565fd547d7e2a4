"""Which element of a tensor belongs to a score, as Triton expressions that follow it back through views."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from kernelarc.compiler.ir import argument, operation, tensor_argument, value

_RESHAPES = ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone")
VIEWS = (*_RESHAPES, "permute", "expand", "slice")


class Digit(NamedTuple):
    text: str
    base: int  # it lies below this


Position = tuple[Digit, ...]  # along one axis, the most significant digit first. None at all is zero
Index = tuple[Position, ...]


def written(position: Position) -> str:
    text = "0"
    for count, digit in enumerate(position):
        text = f"({text} * {digit.base} + {digit.text})" if count else digit.text
    return text


def reshaped(index: Index, shape: Sequence[int]) -> Index:
    """Returns the index of the same element in another shape. Digits that already fit an axis stay as they are."""
    digits = [digit for position in index for digit in position if digit.base > 1]
    positions = []
    for size in reversed(shape):
        own: list[Digit] = []
        while (held := math.prod(digit.base for digit in own)) % size:
            own.insert(0, digits.pop())
        if held > size:
            joined = written(tuple(own))
            digits.append(Digit(f"({joined} // {size})", held // size))
            own = [Digit(f"({joined} % {size})", size)]
        positions.append(tuple(own))
    return tuple(reversed(positions))


def broadcast(index: Index, shape: Sequence[int]) -> Index:
    """Returns the index into an operand of that shape."""
    own = index[len(index) - len(shape) :]
    return tuple(position if size > 1 else () for position, size in zip(own, shape, strict=True))


def before_view(view: Node, index: Index) -> Index:
    """Returns the index into the view's source."""
    name = operation(view)
    shape = value(tensor_argument(view, 0)).shape
    if name == "expand":
        return broadcast(index, shape)
    if name == "permute":
        order = [axis % len(shape) for axis in argument(view, "dims")]
        return tuple(index[order.index(axis)] for axis in range(len(shape)))
    if name != "slice":
        return reshaped(index, shape)
    axis = argument(view, "dim") % len(shape)
    start, _, step = slice(*(argument(view, part) for part in ("start", "end", "step"))).indices(shape[axis])
    moved = Digit(f"({written(index[axis])} * {step} + {start})", shape[axis])
    return (*index[:axis], (moved,), *index[axis + 1 :])
