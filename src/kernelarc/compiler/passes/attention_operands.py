"""Attention's operands as the kernels take them: [batch, heads, length, size], and as small as they ever were."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import aten, operation, tensor_argument, value
from kernelarc.compiler.patterns.heads import before_widening, unrepeated_pair
from kernelarc.compiler.patterns.score_steps import ScoredAttention, ScoreStep
from kernelarc.compiler.program import Program

_COPIES = ("contiguous", "clone")
_BY_TENSORS = {"times": aten.mul.Tensor, "over": aten.div.Tensor}


class Heads(NamedTuple):
    query: Node
    key: Node
    values: Node

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of the scores."""
        return (*value(self.query).shape[:3], value(self.key).shape[2])


def shaped(program: Program, node: Node, shape: Sequence[int]) -> Node:
    """Goes back through reshapes and copies, if the tensor had that shape before them."""
    earlier = found = node
    while operation(earlier) in ("reshape", "flatten", *_COPIES):
        earlier = tensor_argument(earlier, 0)
        if list(value(earlier).shape) == list(shape) and value(earlier).stride(-1) == 1:
            found = earlier
    return found if list(value(found).shape) == list(shape) else program.call(aten.reshape.default, node, list(shape))


def _batch_and_heads(found: ScoredAttention) -> tuple[int, int]:
    """People often join the two for `bmm`, and part them again for a mask, or for the next projection."""
    *outer, queries, keys = found.shape
    count = math.prod(outer)
    if len(outer) > 1:
        return outer[0], count // outer[0]
    shapes = [step.shape for step in found.steps if step.shape[-2:] == (queries, keys)]
    if operation(found.query) in ("reshape", "flatten"):
        earlier = value(tensor_argument(found.query, 0)).shape
        shapes += [tuple(earlier)] if earlier[-2:] == value(found.query).shape[-2:] else []
    batch = next((shape[0] for shape in shapes if len(shape) == 4 and shape[0] * shape[1] == count), count)
    return batch, count // batch


def _spread(program: Program, node: Node, outer: Sequence[int], batch: int, may_group: bool) -> Node:
    """`node` broadcasts to `outer` and its own last two axes. Heads that share it because of that stay one."""
    *own, length, size = value(node).shape
    own = [1] * (len(outer) - len(own)) + own
    full = list(outer)
    for axis in range(len(outer) - 1, 0, -1) if may_group and outer[:1] == (batch,) else ():
        if own[axis] > 1:
            break
        full[axis] = 1
    if own != full:
        node = program.call(aten.expand.default, node, [*full, length, size])
    return shaped(program, node, [batch, math.prod(full) // batch, length, size])


def with_factors_in_the_query(program: Program, found: ScoredAttention) -> tuple[Node, list[ScoreStep]] | None:
    """A tensor that scales whole rows of the product, such as a learnt temperature, scales the queries instead."""
    query = found.query
    steps: list[ScoreStep] = []
    for step in found.steps:
        if step.kind not in _BY_TENSORS or step.operand is None:
            steps.append(step)
            continue
        is_by_row = step.shape == found.shape and math.prod(value(step.operand).shape[-1:]) == 1
        is_first = all(earlier.kind == "scale" for earlier in steps)
        if not (is_by_row and is_first and value(query).dtype != torch.float16):  # where a query could overflow
            return None
        query = program.cast(program.call(_BY_TENSORS[step.kind], query, step.operand), value(query).dtype)
    return query, steps


def as_heads(program: Program, found: ScoredAttention, query: Node) -> Heads | None:
    batch, _ = _batch_and_heads(found)
    outer = found.shape[:-2]
    pair = [found.keys if found.is_call else program.transposed(found.keys), found.values]
    outers = [outer, tuple(value(found.result).shape[:-2])]
    if found.is_call and len(outer) == 2 and all(value(one).ndim == 4 for one in pair):  # `enable_gqa`
        outers = [(batch, value(one).shape[1]) for one in pair]
    elif found.is_call and any(value(one).shape[-3:-2] not in ((), (1,), outer[-1:]) for one in pair):
        return None
    for may_group in (True, False):
        key, values = (_spread(program, *given, batch, may_group) for given in zip(pair, outers, strict=True))
        if value(key).shape[1] == value(values).shape[1]:
            key, values = unrepeated_pair(program, key, values)
            operands = (_spread(program, query, outer, batch, may_group=False), key, values)
            return Heads(*(before_widening(program, one) for one in operands))
    return None
