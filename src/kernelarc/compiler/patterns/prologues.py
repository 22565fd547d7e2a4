"""Finds an operand's prologue: the calls before a matmul that widen its numbers or move them, and change none."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.ir import aten, is_tensor, operation, tensor_argument, value
from kernelarc.compiler.program import Program

_VIEWS = {"permute", "reshape", "flatten", "unflatten", "expand", "unsqueeze", "squeeze", "slice", "narrow", "select"}
_COPIES = {"contiguous", "clone", "index", "index_select", "gather", "repeat", "repeat_interleave"}
_MOST_STEPS = 16  # so that matching takes linear time


@dataclass(frozen=True)
class Prologue:
    """An operand has the numbers of `source`, in a type that may be wider and in the places where `steps` put them."""

    source: Node
    steps: tuple[Node, ...] = ()  # in order, casts too. There are none unless `source` is narrower than the operand

    @property
    def dtype(self) -> torch.dtype:
        return value(self.source).dtype

    def narrow(self, program: Program) -> Node:
        """Returns the operand in the type of its source: the same steps, without the casts."""
        found = self.source
        for step in self.steps:
            if not widens(step):
                options: dict[str, Any] = step.kwargs
                found = program.call(step.target, found, *step.args[1:], **options)
        return found


def widens(node: Node) -> bool:
    """Whether it casts floating-point numbers to a type that holds them all."""
    is_cast = node.target is aten.to.dtype or (node.target is aten._to_copy.default and node.kwargs.keys() == {"dtype"})
    if not is_cast:
        return False
    before = value(tensor_argument(node, 0))
    after = value(node)
    is_longer = before.is_floating_point() and after.is_floating_point() and before.itemsize < after.itemsize
    return is_longer and torch.finfo(before.dtype).max <= torch.finfo(after.dtype).max


def _moves(node: Node) -> bool:
    return operation(node) in _VIEWS | _COPIES and is_tensor(node.args[0])


def prologue_of(operand: Node) -> Prologue:
    """Goes back as far as the last cast that widens."""
    found = Prologue(operand)
    steps: tuple[Node, ...] = ()
    node = operand
    while len(steps) < _MOST_STEPS and (widens(node) or _moves(node)):
        steps = (node, *steps)
        node = tensor_argument(node, 0)
        if widens(steps[0]):
            found = Prologue(node, steps)
    return found
