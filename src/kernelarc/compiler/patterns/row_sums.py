"""Reads a sum as `(y[rows] * weights).sum(1)`, whatever gathers, masks and reshapes lie between."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, is_tensor, operation, sole_user, tensor_argument, value
from kernelarc.compiler.patterns.grouped_products import gathered_rows
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.program import Program

_RESHAPES = ("reshape", "flatten", "unflatten")
_MOST_STEPS = 16
_MOST_TERMS = 256  # one program adds them in turn


class RowSum(NamedTuple):
    source: Node  # a matrix
    rows: Node  # [results, terms], with -1 for a term that is masked
    weights: Node | None  # likewise


def _is_column(operand: Any, of: Node) -> bool:
    """Whether it has one number for each row."""
    if not is_tensor(operand) or not 0 < value(operand).ndim <= value(of).ndim:
        return False
    return isinstance(width := value(operand).shape[-1], int) and width == 1


def _before(node: Node) -> Node | None:
    """Returns the operand whose rows a call moves, masks or multiplies by a number each."""
    name = operation(node)
    if name in (*_RESHAPES, "clone", "contiguous") or node.target is aten.to.dtype or gathered_rows(node):
        return tensor_argument(node, 0)
    if name == "expand":
        found = [tensor_argument(node, 0)]
    elif node.target is aten.masked_fill.Scalar and argument(node, "value") == 0:
        found = [tensor_argument(node, 0)] if _is_column(node.args[1], node) else []
    elif node.target is aten.where.ScalarOther and node.args[2] == 0:
        found = [tensor_argument(node, 1)] if _is_column(node.args[0], node) else []
    elif node.target is aten.mul.Tensor and all(map(is_tensor, node.args)):
        found = [tensor_argument(node, at) for at in (0, 1) if _is_column(node.args[1 - at], node)]
    else:
        found = []
    return next((operand for operand in found if value(operand).shape == value(node).shape), None)


def _steps_to(node: Node) -> list[Node]:
    """Returns a matrix, and the calls that lead from it to this node. It is empty if there is no such matrix."""
    width = value(node).shape[-1]
    steps = [node]
    while len(steps) < _MOST_STEPS and sole_user(steps[0]) and (before := _before(steps[0])):
        given = value(before)
        if given.ndim < 2 or given.shape[-1] != width or given.dtype not in DTYPES:
            break
        steps.insert(0, before)
    while steps and value(steps[0]).ndim != 2:
        del steps[0]
    return steps


def row_sum(program: Program, node: Node) -> RowSum | None:
    """Adds the calls that make its rows and weights: the same steps, on one column."""
    if node.target is not aten.sum.dim_IntList or not argument(node, "dim") or value(node).dtype not in DTYPES:
        return None
    *leading, width = value(tensor_argument(node, 0)).shape
    summed = sorted(axis % (len(leading) + 1) for axis in argument(node, "dim"))
    if len(leading) in summed or not isinstance(width, int) or width == 1:
        return None
    terms = math.prod(leading[axis] for axis in summed)
    steps = _steps_to(tensor_argument(node, 0))
    if len(steps) < 2 or not isinstance(terms, int) or not 0 < terms <= _MOST_TERMS:
        return None
    matrix = value(steps[0])
    like = matrix.new_empty(matrix.shape[0], dtype=torch.int64)
    rows = program.call(aten.arange.default, matrix.shape[0], like=like, device=program.target.device)
    rows = program.call(aten.unsqueeze.default, rows, 1)
    weights = None
    for before, step in itertools.pairwise(steps):
        rows, weights = _on_one_column(program, step, before, rows, weights)
    order = [*(axis for axis in range(len(leading) + 1) if axis not in summed), *summed]

    def as_table(column: Node) -> Node:
        dense = program.call(aten.contiguous.default, program.permuted(column, order))
        return program.call(aten.reshape.default, dense, [-1, terms])

    return RowSum(steps[0], as_table(rows), weights and as_table(weights))


def _on_one_column(
    program: Program, step: Node, before: Node, rows: Node, weights: Node | None
) -> tuple[Node, Node | None]:
    name = operation(step)
    shape = [*value(step).shape[:-1], 1]
    if name in _RESHAPES:
        rows = program.call(aten.reshape.default, rows, shape)
        weights = weights and program.call(aten.reshape.default, weights, shape)
    elif found := gathered_rows(step):
        rows = program.call(aten.index.Tensor, rows, [found[1]])
        weights = weights and program.call(aten.index.Tensor, weights, [found[1]])
    elif name == "masked_fill":
        rows = program.call(aten.masked_fill.Scalar, rows, step.args[1], -1)
    elif name == "where":
        rows = program.call(aten.where.ScalarOther, step.args[0], rows, -1)
    elif name == "mul":
        factor = program.cast(tensor_argument(step, 1 if step.args[0] is before else 0), torch.float32)
        factor = program.call(aten.expand.default, factor, shape)
        weights = program.call(aten.mul.Tensor, weights, factor) if weights else factor
    return rows, weights
