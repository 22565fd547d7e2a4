"""A call in the notation of `einsum`: which axes of its operands become which axes of its result."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.effects import is_mutation
from kernelarc.compiler.frontend.batching_rules import operands
from kernelarc.compiler.ir import argument, aten, has_fixed_sizes, is_tensor, operation, tensor_argument, value

Labels = tuple[Hashable, ...]  # one for each axis. An axis of size 1 broadcasts, whatever its label

_RESHAPES = ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone")
_CUTS = ("select", "slice", "narrow")
_PADS = ("pad", "constant_pad_nd")
_CASTS = ("to", "_to_copy", "type_as")


class Labelled(NamedTuple):
    operands: list[tuple[Node, Labels]]
    result: Labels

    @property
    def summed(self) -> dict[Hashable, int]:
        """The sizes of the axes that go, unless they are 1."""
        pairs = (pair for operand, labels in self.operands for pair in zip(labels, value(operand).shape, strict=True))
        return {label: size for label, size in pairs if size > 1 and label not in self.result}


def is_cast(node: Node) -> bool:
    """Whether it changes at most the type and the strides."""
    if operation(node) not in _CASTS:
        return False
    devices = {one.meta.get("device") for one in (node, tensor_argument(node, 0))}
    return len(devices - {None}) <= 1 and (None not in devices or node.target is aten.to.dtype or _is_local(node))


def _is_local(cast: Node) -> bool:
    """A cast that `normalize` has made has no device noted. Its own operand then says where it is."""
    source = tensor_argument(cast, 0)
    while source.meta.get("device") is None and source.all_input_nodes:
        source = source.all_input_nodes[0]
    return bool(source.meta.get("device") == cast.meta.get("device"))


def keeps_order(node: Node) -> bool:
    """Whether it has the elements of its first operand, in the same order and of the same type."""
    name = operation(node)
    if name in _PADS:
        return not any(argument(node, "pad"))
    if name in _CUTS:
        return value(node).numel() == value(tensor_argument(node, 0)).numel()
    return name in _RESHAPES or (is_cast(node) and value(node).dtype == value(tensor_argument(node, 0)).dtype)


def is_view(node: Node) -> bool:
    """Whether it only moves or repeats the elements of its first operand."""
    return keeps_order(node) or operation(node) in ("permute", "expand", "expand_as", "broadcast_to")


def is_contraction(node: Node) -> bool:
    return operation(node) in ("matmul", "einsum") or node.target is aten.sum.dim_IntList


def _from_the_right(node: Node) -> Labels:
    return tuple(range(-value(node).ndim, 0))


def _without_units(node: Node) -> tuple[Labels, list[int]]:
    shape = value(node).shape
    labels = tuple(sum(one > 1 for one in shape[:axis]) if size > 1 else None for axis, size in enumerate(shape))
    return labels, [size for size in shape if size > 1]


def _matmul(node: Node) -> Labelled:
    a, b = operands(node)
    rows = ("row",)[: value(a).ndim - 1]
    columns = ("column",)[: value(b).ndim - 1]
    batch = _from_the_right(a if value(a).ndim > value(b).ndim else b)[:-2]
    left = (*_from_the_right(a)[:-2], *rows, "term")
    right = (*_from_the_right(b)[:-2], "term", *columns)
    return Labelled([(a, left), (b, right)], (*batch, *rows, *columns))


def _einsum(node: Node) -> Labelled | None:
    def spelled(text: str, tensor: Node) -> Labels:
        before, _, after = text.partition("...")
        return (*before, *range(len(before + after) - value(tensor).ndim, 0), *after)

    given, arrow, result = argument(node, "equation").replace(" ", "").partition("->")
    found = [(one, spelled(text, one)) for text, one in zip(given.split(","), argument(node, "tensors"), strict=True)]
    has_diagonals = any(len(set(labels)) < len(labels) for _, labels in found)
    return Labelled(found, spelled(result, node)) if arrow and not has_diagonals else None


def _sum(node: Node) -> Labelled:
    source = tensor_argument(node, 0)
    every = tuple(range(value(source).ndim))
    summed = {axis % max(len(every), 1) for axis in argument(node, "dim") or every}
    kept = (None if axis in summed else axis for axis in every if argument(node, "keepdim") or axis not in summed)
    return Labelled([(source, every)], tuple(kept))


def labelled(node: Node) -> Labelled | None:
    """For a view, a pointwise call or a contraction. None for others, and for a reshape that splits or joins axes."""
    name = operation(node)
    if not (name and is_tensor(node) and value(node).numel() and has_fixed_sizes(node)) or is_mutation(node):
        return None
    if is_contraction(node):
        return _matmul(node) if name == "matmul" else _einsum(node) if name == "einsum" else _sum(node)
    if name == "permute":
        source = tensor_argument(node, 0)
        rank = value(source).ndim
        return Labelled([(source, tuple(range(rank)))], tuple(axis % rank for axis in argument(node, "dims")))
    if keeps_order(node):
        before, sizes = _without_units(tensor_argument(node, 0))
        after, new_sizes = _without_units(node)
        return Labelled([(tensor_argument(node, 0), before)], after) if sizes == new_sizes else None
    if is_view(node) or is_cast(node):
        given = [tensor_argument(node, 0)]
    elif torch.Tag.pointwise in getattr(node.target, "tags", ()) or name in ("where", "masked_fill", "rsub", "silu"):
        given = operands(node)
    else:
        return None
    if not all(map(is_tensor, given)):
        return None
    return Labelled([(one, _from_the_right(one)) for one in given], _from_the_right(node))
