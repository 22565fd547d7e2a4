"""The calls that an epilogue can have, and where each leaves the product's axes."""

import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.effects import is_mutation
from kernelarc.compiler.ir import argument, aten, is_tensor, operation, tensor_argument, value
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.program import Program

RESHAPES = ("reshape", "flatten", "contiguous")
_SPLITS = ("chunk", "split", "split_with_sizes")
# PyTorch does not tag all of these as pointwise.
_POINTWISE = {"rsub", "square", "gelu", "silu", "mish", "relu6", "leaky_relu", "hardtanh", "hardsigmoid", "hardswish"}
_POINTWISE |= {"clone", "detach"}


class Axes(NamedTuple):
    """A value is `permute(order)` of the product, whose rows may have been reshaped before."""

    order: tuple[int, ...]
    columns: int  # the axis of the value along which the product's columns lie

    @property
    def is_permuted(self) -> bool:
        return self.order != tuple(range(len(self.order)))

    @property
    def inverse(self) -> list[int]:
        return [self.order.index(axis) for axis in range(len(self.order))]


class Extra(NamedTuple):
    """A tensor that a step reads from memory. It broadcasts to the step's shape, or is one of a norm's vectors."""

    node: Node
    axes: Axes  # of the step
    shape: tuple[int, ...]  # of `node`, with as many axes as the step

    @property
    def is_per_column(self) -> bool:
        return all(size == 1 for axis, size in enumerate(self.shape) if axis != self.axes.columns)

    def vector(self, program: Program) -> Node:
        """Returns one that `is_per_column` as [N]."""
        return shaped(program, self.node, [self.shape[self.axes.columns]])

    def unpermuted(self, program: Program) -> Node:
        """Returns it with its axes in the product's order."""
        is_last = self.axes.columns == len(self.shape) - 1
        if is_last and not self.axes.is_permuted:
            return self.node
        return program.permuted(shaped(program, self.node, self.shape), self.axes.inverse)


def shaped(program: Program, node: Node, shape: tuple[int, ...] | list[int]) -> Node:
    found = value(node).shape
    is_same = len(found) == len(shape) and found == tuple(shape)
    return node if is_same else program.call(aten.reshape.default, node, list(shape))


def broadcast(node: Node, axes: Axes) -> Extra:
    shape = value(node).shape
    return Extra(node, axes, (1,) * (len(axes.order) - len(shape)) + tuple(shape))


def per_column(node: Node, axes: Axes) -> Extra:
    return Extra(node, axes, tuple(len(value(node)) if at == axes.columns else 1 for at in range(len(axes.order))))


def is_norm(node: Node) -> bool:
    """Whether it is a batch norm by its running statistics."""
    return node.target is aten.batch_norm.default and not argument(node, "training")


def cut_columns(node: Node) -> tuple[Node, slice] | None:
    """Returns what a step takes a run of columns from, and that run."""
    if node.target is aten.slice.Tensor:
        return tensor_argument(node, 0), slice(argument(node, "start"), argument(node, "end"))
    if node.target is operator.getitem:
        cut = tensor_argument(node, 0)
        start = sum(piece.shape[-1] for piece in value(cut)[: int(str(node.args[1]))])
        return tensor_argument(cut, 0), slice(start, start + value(node).shape[-1])
    return None


def _is_pointwise(node: Node) -> bool:
    name = operation(node)
    if not name or is_mutation(node):
        return False
    is_tagged = torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]
    return is_tagged or name in _POINTWISE or node.target is aten.to.dtype


def axes_after(node: Node, inside: dict[Node, Axes]) -> Axes | None:
    """Returns None if `node` cannot be the next step after the calls `inside`."""
    fed_by = [operand for operand in node.all_input_nodes if operand in inside]
    axes = inside[fed_by[0]]
    if node.target is operator.getitem:
        return axes
    before = value(fed_by[0])
    name = operation(node)
    is_plain = not axes.is_permuted and axes.columns == len(axes.order) - 1
    if name in ("slice", *_SPLITS):
        is_fixed = len(node.all_input_nodes) == 1 and argument(node, "step") in (None, 1)
        return axes if is_plain and is_fixed and argument(node, "dim") in (-1, axes.columns) else None
    if not (name and is_tensor(node) and value(node).dtype in DTYPES):
        return None
    after = value(node)
    if name in RESHAPES:
        keeps_rows = is_plain and before.shape[-1:] == after.shape[-1:]
        return Axes(tuple(range(after.ndim)), after.ndim - 1) if keeps_rows else None
    if node.target is aten.permute.default:
        dims = [axis % after.ndim for axis in argument(node, "dims")]
        return Axes(tuple(axes.order[axis] for axis in dims), dims.index(axes.columns))
    if is_norm(node):
        return axes if axes.columns == 1 and fed_by == [node.args[0]] else None
    is_alike = all(inside[operand] == axes and value(operand).shape == after.shape for operand in fed_by)
    return axes if _is_pointwise(node) and after.ndim == len(axes.order) and is_alike else None
