"""Finds written-out attention, `softmax(scale * q @ k' + mask) @ v`, perhaps with a soft cap on the scores."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, is_number, is_tensor, operation, sole_user, tensor_argument, value
from kernelarc.compiler.patterns import constants
from kernelarc.compiler.patterns.products import SETTLED
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import Point, at

_HIDING_FILL = -9984.0  # -10,000 in BF16. On ordinary scores, it leaves a weight of zero
_MOST_STEPS = 32  # between the product and the softmax


class Step(NamedTuple):
    """One thing that is done to the scores between the product and the softmax."""

    kind: str  # "scale", "tanh", "add", "fill" where `mask` is true, or "keep" where it is and fill elsewhere
    number: float  # the factor, or the fill
    mask: Node | None
    dtype: torch.dtype  # of its result. A cast is a scale of 1


class Mask(NamedTuple):
    """A step that has a mask, as the softmax sees it."""

    node: Node
    fill: float | None  # after all later factors and casts. None: `node` is added to the scores
    marks_hidden: bool
    scale: float  # applied to the scores after the mask
    dtypes: set[torch.dtype]  # to which the masked scores are rounded


@dataclass
class Attention:
    result: Node
    scores: Node
    steps: list[Step]

    @property
    def operands(self) -> tuple[Node, Node, Node]:
        """Queries, transposed keys, and values."""
        return tensor_argument(self.scores, 0), tensor_argument(self.scores, 1), tensor_argument(self.result, 1)

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {value(self.scores).dtype, value(self.result).dtype, *(step.dtype for step in self.steps)}

    @property
    def scale(self) -> float:
        return _factor(self.steps[self._after_tanh :])

    @property
    def under_tanh(self) -> float | None:
        """With a soft cap, `scale` applies to `tanh(under_tanh * q @ k')`."""
        return _factor(self.steps[: self._after_tanh]) if self._after_tanh else None

    @property
    def masks(self) -> list[Mask]:
        """In the order in which they are applied."""
        found = []
        for index, step in enumerate(self.steps):
            if step.mask is not None:
                rest = self.steps[index:]
                fill = None if step.kind == "add" else _final_fill(rest)
                found.append(Mask(step.mask, fill, step.kind == "fill", _factor(rest), {one.dtype for one in rest}))
        return found

    @property
    def _after_tanh(self) -> int:
        return next((index + 1 for index, step in enumerate(self.steps) if step.kind == "tanh"), 0)


def _factor(steps: list[Step]) -> float:
    return math.prod((step.number for step in steps if step.kind == "scale"), start=1.0)


def _final_fill(steps: list[Step]) -> float:
    """What becomes of the fill of the first step."""
    fill = torch.tensor(steps[0].number, dtype=torch.float64, device="cpu")
    for step in steps:
        fill = (fill * step.number if step.kind == "scale" else fill).to(step.dtype)
    return fill.item()


def _is_cast(node: Node) -> bool:
    """Between types of 16 bits or more. A narrower one quantises, which no move may leave out."""
    if node.target is not aten.to.dtype:
        return False
    both = value(node), value(tensor_argument(node, 0))
    return all(tensor.is_floating_point() and tensor.itemsize >= 2 for tensor in both)


def _leads_to_product(node: Any) -> bool:
    for _ in range(_MOST_STEPS):
        if operation(node) not in ("mul", "div", "add", "to", "masked_fill", "where", "tanh"):
            break
        operands = node.args[1:] if operation(node) == "where" else node.args
        node = next((operand for operand in operands if is_tensor(operand)), None)
    return operation(node) == "matmul"


def _step_back(node: Node) -> tuple[Step, Any] | None:
    """What `node` does to the scores, and the scores before it."""
    arguments: tuple[Any, ...] = (*node.args, None, None, None)
    first, second, third = arguments[:3]
    name = operation(node)
    dtype = value(node).dtype
    if _is_cast(node):
        return Step("scale", 1.0, None, dtype), first
    if name in ("mul", "div") and is_number(second) and 0 < second < math.inf and not node.kwargs:
        return Step("scale", float(second) if name == "mul" else 1 / second, None, dtype), first
    if name == "tanh":
        return Step("tanh", 1.0, None, dtype), first
    if node.target is aten.add.Tensor and is_tensor(second) and argument(node, "alpha") == 1:
        scores, mask = (first, second) if _leads_to_product(first) else (second, first)
        return Step("add", 0.0, mask, dtype), scores
    if name == "masked_fill" and is_number(third):
        return Step("fill", float(third), second, dtype), first
    if name == "where" and is_number(second):
        return Step("fill", float(second), first, dtype), third
    if name == "where" and is_number(third):
        return Step("keep", float(third), first, dtype), second
    return None


def _is_plain(found: Attention, may_be_capped: bool) -> bool:
    operands = [value(operand) for operand in found.operands]
    if not all(operand.ndim >= 2 and operand.numel() and operand.is_floating_point() for operand in operands):
        return False
    kinds = [step.kind for step in found.steps if step.kind != "scale"]
    if "tanh" in (kinds[1:] if may_be_capped else kinds):  # a mask under a cap hides nothing
        return False
    for mask in found.masks:
        is_hiding = mask.fill is None or mask.fill <= _HIDING_FILL
        if not (is_hiding and is_tensor(mask.node) and value(mask.node).ndim):  # a 0-d one may lie on the host
            return False
    return value(found.result).shape[:-1] == value(found.scores).shape[:-1]


def match(result: Node, *, may_be_capped: bool = False) -> Attention | None:
    if result.target is not aten.matmul.default or result.meta.get(SETTLED):
        return None
    node: Any = tensor_argument(result, 0)
    while _is_cast(node) and sole_user(node):
        node = node.args[0]
    rank = value(node).ndim
    if operation(node) not in ("softmax", "_softmax") or not sole_user(node) or node.args[1] not in (-1, rank - 1):
        return None
    shape = value(node).shape
    dtype = value(node).dtype
    node = node.args[0]
    steps = [] if value(node).dtype == dtype else [Step("scale", 1.0, None, dtype)]
    while is_tensor(node) and sole_user(node) and value(node).shape == shape and len(steps) <= _MOST_STEPS:
        if node.target is aten.matmul.default:
            found = Attention(result, node, steps)
            return found if _is_plain(found, may_be_capped) else None
        if not (before := _step_back(node)):
            return None
        step, node = before
        steps.insert(0, step)
    return None


def causal_fill(program: Program, found: Attention) -> float | None:
    """If the one mask is causal, the most that it puts on a later key. One that an input affects may hold anything."""
    masks = found.masks
    if len(masks) != 1 or not constants.is_constant(masks[0].node):
        return None
    key = ("causal", masks[0].node.name, masks[0][1:4])
    if key not in program.findings:
        points = program.sizes.points if program.sizes else [{}]
        fills = {_fill_of_the_future(masks[0], value(found.scores).shape[-2:], point) for point in points}
        program.findings[key] = fills.pop() if len(fills) == 1 else None
    fill: float | None = program.findings[key]
    return fill


def _fill_of_the_future(mask: Mask, shape: torch.Size, point: Point) -> float | None:
    values = constants.evaluate(mask.node, point)
    future = torch.ones([at(size, point) for size in shape], dtype=torch.bool, device="cpu").triu(1)
    if mask.fill is not None:
        return mask.fill if ((values == mask.marks_hidden) == future).all() else None
    if torch.where(future, 0, values).any():
        return None
    fill = torch.where(future, values.double() * mask.scale, -math.inf).max().item()
    return fill if fill <= _HIDING_FILL else None
