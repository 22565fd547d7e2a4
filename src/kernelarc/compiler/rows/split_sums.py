"""A sum over several axes as two: one along rows, which can share a pass, and a small one of those totals."""

import math

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, has_fixed_sizes, tensor_argument, value
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.segments import AS_IT_IS

_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SHORTEST_ROW = 128
_LONGEST_ROW = 1 << 16  # which one cluster still adds up quickly
_FEW_TOTALS = 64  # whose clusters would leave much of the device idle


def _axes(node: Node) -> list[int]:
    rank = value(tensor_argument(node, 0)).ndim
    return sorted(axis % rank for axis in argument(node, "dim") or range(rank))


def _flows_back(node: Node, elements: int) -> bool:
    """Whether a large tensor depends on it, as in a batch norm. One pass then does better."""
    seen = {node}
    waiting = [node]
    while waiting and len(seen) < 64:
        for user in waiting.pop().users.keys() - seen:
            made = user.meta.get("val")
            if isinstance(made, torch.Tensor):
                if not has_fixed_sizes(user) or made.numel() == elements:
                    return True
                seen.add(user)
                waiting.append(user)
    return False


def _row_length(node: Node) -> int:
    """Returns the length of the rows to add up first, or zero for a sum that is best left whole."""
    if node.target not in _SUMS or not has_fixed_sizes(node) or node.meta.get(AS_IT_IS):
        return 0
    source = value(tensor_argument(node, 0))
    is_plain = source.dtype in _DTYPES and value(node).dtype in (source.dtype, torch.float32)
    if not (is_plain and source.ndim and source.numel() > _LONGEST_ROW and source.is_contiguous()):
        return 0
    axes = _axes(node)
    trailing = [axis for place, axis in enumerate(axes) if source.ndim - axis == len(axes) - place]
    length = math.prod(source.shape[axis] for axis in trailing)
    whole = source.numel() // value(node).numel()
    if length < _SHORTEST_ROW or _flows_back(node, source.numel()):
        return 0
    if length <= _LONGEST_ROW or source.numel() // length >= _FEW_TOTALS:
        return length if length < whole else 0
    if _SHORTEST_ROW <= source.shape[-1] <= _LONGEST_ROW:
        return source.shape[-1]
    return next((size for size in range(4096, _SHORTEST_ROW, -8) if length % size == 0), 0)


def has_sums_to_split(program: Program) -> bool:
    return any(map(_row_length, program.nodes))


def split_sums(program: Program) -> None:
    for node in program.nodes:
        if length := _row_length(node):
            with program.before(node):
                total = _in_two_steps(program, node, length)
            program.replace(node, total)


def _in_two_steps(program: Program, node: Node, length: int) -> Node:
    source = tensor_argument(node, 0)
    shape = list(value(source).shape)
    axes = _axes(node)
    first = max(axis for axis in range(len(shape)) if math.prod(shape[axis:]) % length == 0)
    rows = program.call(aten.reshape.default, source, [*shape[:first], -1, length])
    totals = program.call(aten.sum.dim_IntList, rows, [-1], dtype=torch.float32)
    total = program.call(aten.sum.dim_IntList, totals, [axis for axis in axes if axis <= first])
    if node.target in (aten.mean.default, aten.mean.dim):
        total = program.call(aten.div.Tensor, total, value(source).numel() // value(node).numel())
    return program.cast(program.call(aten.reshape.default, total, list(value(node).shape)), value(node).dtype)
