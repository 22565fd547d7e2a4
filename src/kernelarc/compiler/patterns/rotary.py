"""Finds the rotation of a head, or of its first numbers: `x * cos + cat([-second half, first half]) * sin`."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from kernelarc.compiler.ir import argument, is_symbolic, is_tensor, operation, tensor_argument, value
from kernelarc.compiler.patterns.heads import before_views


class Rotation(NamedTuple):
    source: Node
    cos: Node  # this and `sin` are broadcast against the source. Their last axis has the numbers that turn
    sin: Node


class _Piece(NamedTuple):
    """Of a tensor's last axis."""

    whole: Node
    start: int
    end: int


def _is_last(axis: int, node: Node) -> bool:
    return axis in (-1, value(node).ndim - 1)


def _piece(node: Any) -> _Piece | None:
    if not is_tensor(node) or is_symbolic(value(node).shape[-1:]):
        return None
    cut = node.args[0] if node.target is operator.getitem else node
    name = operation(cut)
    if name not in ("slice", "narrow", "chunk", "split", "split_with_sizes"):
        return None
    whole = tensor_argument(cut, 0)
    if not _is_last(argument(cut, "dim"), whole) or is_symbolic(value(whole).shape[-1]):
        return None
    if cut is not node:
        start = sum(earlier.shape[-1] for earlier in value(cut)[: node.args[1]])
    elif isinstance(given := argument(cut, "start") or 0, int) and argument(cut, "step") in (None, 1):
        start = slice(given, None).indices(value(whole).shape[-1])[0]
    else:
        return None
    return _Piece(whole, start, start + value(node).shape[-1])


def _joined_pair(node: Any) -> list[Node] | None:
    if operation(node) != "cat" or not _is_last(argument(node, "dim"), node):
        return None
    parts: list[Node] = argument(node, "tensors")
    return parts if len(parts) == 2 else None


def _either_way(node: Any, name: str) -> Iterator[tuple[Node, Node]]:
    if operation(node) == name and len(node.args) == 2 and not node.kwargs and all(map(is_tensor, node.args)):
        yield node.args
        yield node.args[::-1]


def _has_halves_swapped(node: Node, source: Node) -> bool:
    pair = _joined_pair(node)
    if not pair or operation(pair[0]) != "neg":
        return False
    size = value(source).shape[-1]
    return (_piece(pair[0].args[0]), _piece(pair[1])) == ((source, size // 2, size), (source, 0, size // 2))


def _whole_rotation(node: Node) -> Rotation | None:
    for straight, crossed in _either_way(node, "add"):
        for source, cos in _either_way(straight, "mul"):
            for swapped, sin in _either_way(crossed, "mul"):
                if value(source).shape == value(node).shape and _has_halves_swapped(swapped, source):
                    return Rotation(source, cos, sin)
    return None


def _products(node: Any, name: str) -> Iterator[tuple[Node, Node, Node, Node]]:
    """Reads `a * b + c * d` or `a * b - c * d`, with each product's factors either way round."""
    for left, right in _either_way(node, name):
        if name == "add" or left is node.args[0]:
            yield from ((*one, *other) for one in _either_way(left, "mul") for other in _either_way(right, "mul"))


def rotation_of_halves_at(node: Node) -> Rotation | None:
    """Reads `cat([first * cos - second * sin, second * cos + first * sin])`, with an angle for each pair.

    The tables have the result's dtype.
    """
    low, high = _joined_pair(node) or (None, None)
    for first, cos, second, sin in _products(low, "sub"):
        if not (piece := _piece(first)) or value(piece.whole).shape != value(node).shape:
            continue
        half = value(node).shape[-1] // 2
        are_halves = (piece[1:], _piece(second)) == ((0, half), (piece.whole, half, value(node).shape[-1]))
        are_alike = value(cos).shape == value(sin).shape and value(cos).shape[-1:] == (half,)
        has_one_dtype = all(value(one).dtype == value(node).dtype for one in (cos, sin))
        for other_second, other_cos, other_first, other_sin in _products(high, "add"):
            is_crossed = (_piece(other_first), _piece(other_second)) == (piece, _piece(second))
            if are_halves and are_alike and has_one_dtype and is_crossed and (other_cos, other_sin) == (cos, sin):
                return Rotation(piece.whole, cos, sin)
    return None


def rotation_at(node: Node, *, may_widen: bool = False) -> Rotation | None:
    """Returns the rotation whose result is `node`. Its tables have one shape.

    All its tensors have one dtype, but for the source if it `may_widen`.
    """
    pair = _joined_pair(node)
    found = _whole_rotation(before_views(pair[0]) if pair else node)
    if found is None or any(value(one).dtype != value(node).dtype for one in found[may_widen:]):
        return None
    turned = value(found.source).shape[-1]
    if value(found.cos).shape != value(found.sin).shape or value(found.cos).shape[-1:] != (turned,):
        return None
    if not pair:
        return found
    rest = _piece(pair[1])
    if rest is None or rest[1:] != (turned, value(rest.whole).shape[-1]):
        return None
    return found._replace(source=rest.whole) if _piece(found.source) == (rest.whole, 0, turned) else None


def _among_zeros(node: Any) -> tuple[Node, int] | None:
    """Reads the gradient of a slice of the last axis. Returns what lies among the zeros, and where it starts."""
    if operation(node) == "slice_backward":
        part = argument(node, "grad_output")
    elif operation(node) == "slice_scatter" and operation(node.args[0]) == "full" and node.args[0].args[1] == 0:
        part = argument(node, "src")
    else:
        return None
    start = argument(node, "start") or 0
    if not (_is_last(argument(node, "dim"), node) and argument(node, "step") == 1 and isinstance(start, int)):
        return None
    return part, slice(start, None).indices(value(node).shape[-1])[0]


def _swapped_back(node: Node) -> Node | None:
    """Returns `x` if this is `cat([second half, -first half])` of it, as autograd writes that."""
    if not (is_tensor(node) and value(node).ndim):
        return None
    size = value(node).shape[-1]
    for low, high in _either_way(node, "add"):
        second, second_at = _among_zeros(low) or (None, None)
        first, first_at = _among_zeros(high) or (None, None)
        if (
            first
            and (second_at, first_at) == (0, size // 2)
            and operation(first) == "neg"
            and (piece := _piece(second))
        ):
            are_halves = (piece[1:], _piece(first.args[0])) == ((size // 2, size), (piece.whole, 0, size // 2))
            if are_halves and size % 2 == 0 and value(piece.whole).shape == value(node).shape:
                return piece.whole
    return None


def _before_cast(node: Any) -> Any:
    return node.args[0] if operation(node) in ("to", "_to_copy") else node


def rotation_back_at(node: Node) -> Rotation | None:
    """Reads the gradient of a rotation by these tables, whose source is then the gradient of its result.

    The source has the dtype of `node`. With FP32 tables, it is widened and each product is rounded.
    """
    for straight, crossed in _either_way(node, "add"):
        for wide, cos in _either_way(_before_cast(straight), "mul"):
            for same, sin in _either_way(_before_cast(_swapped_back(crossed)), "mul"):
                source = _before_cast(wide) if value(wide).itemsize > value(node).itemsize else wide
                is_whole = value(source).shape == value(node).shape and value(sin).shape[-1:] == value(node).shape[-1:]
                is_typed = {value(sin).dtype, value(cos).dtype} == {value(wide).dtype}
                if same is wide and is_whole and is_typed and value(source).dtype == value(node).dtype:
                    return Rotation(source, cos, sin)
    return None
