"""Finds written-out attention, `softmax(scale * q @ k' + mask) @ v`, perhaps with a soft cap on the scores."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.moves import constants
from kernelarc.moves.program import (
    Program,
    argument,
    aten,
    is_number,
    is_tensor,
    nothing_mutates_between,
    operation,
    sole_user,
    tensor_argument,
    value,
)

_HIDING_FILL = -1e4  # a fill at or below this leaves a weight of exactly zero


class Mask(NamedTuple):
    node: Node
    fill: float | None = None  # None: `node` is added to the scores. Otherwise `node` is boolean
    marks_hidden: bool = True
    scale: float = 1.0  # applied to the scores after the mask


@dataclass
class Attention:
    result: Node
    scores: Node
    scale: float
    masks: list[Mask]
    rounds: bool = False  # masked scores are rounded to 16 bits
    under_tanh: float | None = None  # with a soft cap, `scale` applies to `tanh(under_tanh * q @ k')`

    @property
    def operands(self) -> tuple[Node, Node, Node]:
        """Queries, transposed keys, and values."""
        return tensor_argument(self.scores, 0), tensor_argument(self.scores, 1), tensor_argument(self.result, 1)


def _is_cast(node: Node) -> bool:
    return node.target is aten.to.dtype and value(node).is_floating_point()


def _leads_to_product(node: Any) -> bool:
    while is_tensor(node) and operation(node) in ("mul", "div", "add", "to", "masked_fill", "tanh"):
        node = next((operand for operand in node.args if is_tensor(operand)), None)
    return operation(node) == "matmul"


def _step_back(node: Node, found: Attention) -> Any:
    """Notes what `node` does to the scores, and gives the scores before it, or None."""
    name, (first, second, *_) = operation(node), (*node.args, None, None)
    if _is_cast(node):
        return first
    if name in ("mul", "div") and isinstance(second, int | float) and second > 0 and not node.kwargs:
        factor = second if name == "mul" else 1 / second
        if found.under_tanh is None:
            found.scale *= factor
        else:
            found.under_tanh *= factor
        return first
    if found.under_tanh is not None:
        return None
    if name == "tanh":
        found.under_tanh = 1.0
        return first
    if node.target is aten.add.Tensor and is_tensor(second) and argument(node, "alpha") == 1:
        scores, mask = (first, second) if _leads_to_product(first) else (second, first)
        found.masks.append(Mask(mask, scale=found.scale))  # type: ignore[arg-type]
        return scores
    if name == "masked_fill":
        condition, scores, fill, marks_hidden = second, first, node.args[2], True
    elif name == "where" and len(node.args) == 3:
        marks_hidden = is_number(second)
        condition, scores, fill = (first, node.args[2], second) if marks_hidden else (first, second, node.args[2])
    else:
        return None
    if not (isinstance(fill, int | float) and fill * found.scale <= _HIDING_FILL):
        return None
    found.masks.append(Mask(condition, fill * found.scale, marks_hidden))  # type: ignore[arg-type]
    return scores


def match(result: Node, *, may_be_capped: bool = False) -> Attention | None:
    if result.target is not aten.matmul.default:
        return None
    node: Any = tensor_argument(result, 0)
    while _is_cast(node) and sole_user(node):
        node = node.args[0]
    rank = value(node).ndim
    if operation(node) not in ("softmax", "_softmax") or not sole_user(node) or node.args[1] not in (-1, rank - 1):
        return None
    found, shape, node = Attention(result, result, 1.0, []), value(node).shape, node.args[0]
    while is_tensor(node) and sole_user(node) and value(node).shape == shape:
        if node.target is aten.matmul.default:
            found.scores = node
            operands = [value(operand) for operand in (*node.args, result.args[1])]  # type: ignore[arg-type]
            plain = all(operand.ndim >= 2 for operand in operands) and value(result).shape[:-1] == shape[:-1]
            plain = plain and (may_be_capped or found.under_tanh is None)
            return found if plain and shape.numel() and nothing_mutates_between(node, result) else None
        found.rounds |= value(node).itemsize == 2 and not found.masks
        node = _step_back(node, found)
    return None


def is_causal(program: Program, found: Attention) -> bool:
    """Only a mask that no input affects can be: one that is passed in may hold anything."""
    if len(found.masks) != 1 or (mask := found.masks[0]).node not in constants.constant_nodes(program):
        return False
    if (key := ("causal", mask.node.name, mask[1:])) not in program.findings:
        values = constants.evaluate(mask.node)
        future = torch.ones(value(found.scores).shape[-2:], dtype=torch.bool).triu(1)
        if mask.fill is None:
            agrees = torch.where(future, values * mask.scale <= _HIDING_FILL, values == 0)
        else:
            agrees = (values == mask.marks_hidden) == future
        program.findings[key] = bool(agrees.all())
    return bool(program.findings[key])


def mask_node(program: Program, masks: list[Mask], dtype: torch.dtype) -> Node:
    """Boolean where that is exact. A finite fill is added instead: it leaves a wholly hidden row uniform."""
    total = None
    for mask in masks:
        if mask.fill is None:
            term = mask.node if mask.scale == 1 else program.call(aten.mul.Tensor, mask.node, mask.scale)
            if value(term).dtype != dtype:
                term = program.cast(term, torch.float32)
                term = program.call(aten.clamp.default, term, torch.finfo(dtype).min)  # or the cast would give -inf
        elif len(masks) == 1 and mask.fill == -torch.inf:
            return program.call(aten.logical_not.default, mask.node) if mask.marks_hidden else mask.node
        else:
            fill = mask.fill if mask.fill == -torch.inf else max(mask.fill, torch.finfo(dtype).min / 2)
            term = program.call(aten.where.Scalar, mask.node, *((fill, 0.0) if mask.marks_hidden else (0.0, fill)))
        term = program.cast(term, dtype)
        total = term if total is None else program.call(aten.add.Tensor, total, term)
    assert total is not None
    return total
