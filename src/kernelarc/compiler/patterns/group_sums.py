"""The sum of a key's or a value's gradient over the query heads that share it."""

import math
from typing import Any, NamedTuple

from torch.fx import Node

from kernelarc.compiler.ir import argument, is_number, operation, sole_user, value
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.patterns.score_tiles import is_cast
from kernelarc.compiler.patterns.tile_steps import is_free


class GroupSum(NamedTuple):
    node: Node
    size: int  # the consecutive matrices in each sum
    factor: float  # by which they are scaled first


def _scale(node: Node) -> float | None:
    number: Any = node.args[-1]
    if operation(node) not in ("mul", "div") or node.kwargs or not (is_number(number) and 0 < abs(number) < math.inf):
        return None
    return float(number if operation(node) == "mul" else 1 / number)


def group_sum_of(matmul: Node) -> GroupSum | None:
    """Returns the sum that is all that becomes of its matrices, apart from casts and scales."""
    node = matmul
    factor = 1.0
    while (user := sole_user(node)) and is_free(user) and value(user).dtype in DTYPES:
        name = operation(user)
        if name == "sum":
            rank = value(node).ndim
            is_last_of_batch = rank > 2 and [axis % rank for axis in argument(user, "dim") or []] == [rank - 3]
            return GroupSum(user, value(node).shape[-3], factor) if is_last_of_batch else None
        is_reshape = name in ("reshape", "unflatten", "contiguous") and value(user).shape[-2:] == value(node).shape[-2:]
        if scale := _scale(user):
            factor *= scale
        elif not (is_reshape or is_cast(user)):
            return None
        node = user
    return None
