"""Finds attention whose scores go through any chain of pointwise steps, written out or as one call.

Every family reads forward attention in a graph through this file, so a new spelling goes here. softmax_chain.py picks
out the part of it that a library's kernel can run.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import (
    argument,
    aten,
    has_fixed_sizes,
    is_number,
    is_tensor,
    operation,
    tensor_argument,
    value,
)
from kernelarc.compiler.patterns import constants
from kernelarc.compiler.patterns.products import DTYPES, SETTLED
from kernelarc.compiler.patterns.score_tiles import is_cast

_MOST_STEPS = 32  # between the product and the softmax
_FLOATS = (*DTYPES, torch.float64)  # a cast to a narrower type quantises, which no move may leave out
_IN_ORDER = ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone")
_LIMITS = {"maximum": "min", "max": "min", "minimum": "max", "min": "max"}  # and the bound that each sets


class ScoreStep(NamedTuple):
    """One thing that is done to the scores.

    - "scale" multiplies them by `number`, which is positive. A cast is a scale of 1.
    - "times" and "over" multiply or divide them by `operand`.
    - "tanh" takes that of each, and "min" and "max" clamp them to `number`.
    - "add" adds `number` times `operand`.
    - "fill" puts `number` in their place where `operand` is true, and "keep" where it is false.
    """

    kind: str
    number: float
    operand: Node | None  # it broadcasts to `shape`
    shape: tuple[int, ...]  # in which the scores then are. Their order never changes
    dtype: torch.dtype  # of its result


@dataclass
class ScoredAttention:
    result: Node
    product: Node | None  # None in a call of `scaled_dot_product_attention`. Otherwise `keys` are transposed
    query: Node
    keys: Node
    values: Node
    shape: tuple[int, ...]  # of the product, [..., queries, keys]
    steps: list[ScoreStep]
    is_causal: bool = False  # as that call says
    sinks: Node | None = None  # the scores of one more key without a value, [..., queries, 1]
    rounds_weights: bool = False  # to 16 bits
    returned: Node | None = None  # the weights, if they are a result of the graph too

    @property
    def is_call(self) -> bool:
        return self.product is None

    @property
    def calls(self) -> list[Node]:
        """All from its operands and its masks to its result, in order."""
        given = {self.query, self.keys, self.values, self.sinks, *(step.operand for step in self.steps)}
        found: set[Node] = set()
        reached = {self.result}
        while reached:
            found |= reached
            reached = {operand for node in reached for operand in node.all_input_nodes if operand not in given} - found
        return sorted(found)


def factor_of(steps: Sequence[ScoreStep]) -> float:
    return math.prod((step.number for step in steps if step.kind == "scale"), start=1.0)


def final_number(steps: Sequence[ScoreStep]) -> float:
    """Returns what the later factors and casts make of the first step's number."""
    number = torch.tensor(steps[0].number, dtype=torch.float64, device="cpu")
    for step in steps:
        number = number * step.number if step.kind == "scale" else number
        number = number if steps[0].kind == "add" else number.to(step.dtype)
    return number.item()


def _number(item: Any) -> float | None:
    """Also of a tensor that is full of it, or has no axes and is affected by no input."""
    if is_number(item):
        return float(item)
    if operation(item) == "full" and is_number(fill := argument(item, "fill_value")):
        return float(torch.full((), fill, dtype=value(item).dtype, device="cpu"))
    calls = constants.ancestors(item) if is_tensor(item) and value(item).ndim == 0 else None
    return float(constants.evaluate(item, {})) if calls and all(map(has_fixed_sizes, calls)) else None


def _is_widened(node: Any) -> bool:
    if operation(node) != "to" or node.target is not aten.to.dtype:
        return False
    return value(node).dtype == torch.float32 and value(node.args[0]).dtype in DTYPES


def _step(kind: str, number: float, operand: Any, shape: tuple[int, ...], dtype: torch.dtype) -> ScoreStep:
    while operation(operand) == "expand" or _is_widened(operand):
        operand = operand.args[0]
    return ScoreStep(kind, number, operand, shape, dtype)


def _only_moves(node: Node) -> bool:
    """Whether it keeps its source's numbers in their order, perhaps in another type of 16 bits or more."""
    if is_cast(node):
        return value(node).dtype in _FLOATS and value(tensor_argument(node, 0)).dtype in _FLOATS
    return operation(node) in _IN_ORDER


def _readings(node: Node) -> Iterator[tuple[Any, list[tuple[str, float, Node | None]]]]:
    """Yields each operand that may be the scores, with what `node` then does to them."""
    name = operation(node)
    arguments: tuple[Any, ...] = (*node.args, None, None, None)
    first, second, third = arguments[:3]
    if _only_moves(node) or (name in ("add", "sub") and is_number(second) and second == 0):
        yield first, [("scale", 1.0, None)]
    elif name == "tanh":
        yield first, [("tanh", 1.0, None)]
    elif name in ("mul", "div") and not node.kwargs:
        for scores, other in ((first, second), (second, first))[: 2 if name == "mul" else 1]:
            factor = _number(other)
            if factor is None and is_tensor(other):
                yield scores, [("times" if name == "mul" else "over", 1.0, other)]
            elif factor and 0 < factor < math.inf:
                yield scores, [("scale", factor if name == "mul" else 1 / factor, None)]
    elif name in ("add", "sub") and is_tensor(second) and is_number(alpha := argument(node, "alpha")):
        yield first, [("add", float(alpha if name == "add" else -alpha), second)]
        if name == "add" and alpha == 1:
            yield second, [("add", 1.0, first)]
    elif name == "masked_fill" and (fill := _number(third)) is not None:
        yield first, [("fill", fill, second)]
    elif name == "where":
        for scores, other, kind in ((second, third, "keep"), (third, second, "fill")):
            if (fill := _number(other)) is not None:
                yield scores, [(kind, fill, first)]
    elif name in ("clamp", "clip", "clamp_min", "clamp_max"):
        given = {side: bound for side in ("min", "max") if (bound := argument(node, side)) is not None}
        if all(map(is_number, given.values())):
            yield first, [(side, float(bound), None) for side, bound in given.items()]
    elif name in _LIMITS and is_tensor(second) and (bound := _number(second)) is not None:
        yield first, [(_LIMITS[name], bound, None)]


def _product_and_steps(node: Any, steps_left: int = _MOST_STEPS) -> tuple[Node, list[ScoreStep]] | None:
    """Reads the scores that end in `node`, back to their product."""
    if not (steps_left and operation(node) and is_tensor(node)):
        return None
    shape = tuple(value(node).shape)
    dtype = value(node).dtype
    if dtype not in _FLOATS:
        return None
    if node.target is aten.matmul.default:
        return node, [ScoreStep("scale", 1.0, None, shape, dtype)]
    if node.target is aten.baddbmm.default and has_fixed_sizes(node) and argument(node, "alpha") > 0:
        scale = ScoreStep("scale", float(argument(node, "alpha")), None, shape, dtype)
        added = _step("add", float(argument(node, "beta")), argument(node, "self"), shape, dtype)
        return node, [scale, added] if added.number else [scale]
    for scores, steps in _readings(node):
        is_own = is_tensor(scores) and len(scores.users) == 1 and node.args.count(scores) == 1
        is_whole = is_own and (_only_moves(node) or (*[1] * len(shape), *value(scores).shape)[-len(shape) :] == shape)
        if is_whole and (found := _product_and_steps(scores, steps_left - 1)):
            return found[0], found[1] + [_step(*step, shape, dtype) for step in steps]
    return None


def _is_along_rows(node: Any, *names: str) -> bool:
    """Whether it is such a reduction of the last axis, which it keeps."""
    if operation(node) not in names or not argument(node, "keepdim"):
        return False
    axes = argument(node, "dim")
    return (list(axes) if isinstance(axes, list | tuple) else [axes]) in ([-1], [value(node.args[0]).ndim - 1])


def _before_centring(node: Any) -> Any:
    """Returns the `x` of `x - x.max(-1, keepdim=True)`, which has the same softmax. It may be widened since."""
    centred = node.args[0] if _is_widened(node) and len(node.args[0].users) == 1 else node
    if operation(centred) != "sub" or centred.kwargs or not is_tensor(centred.args[1]):
        return node
    scores, peak = centred.args
    if len(peak.users) == 1 and peak.target is operator.getitem and peak.args[1] == 0:
        peak = peak.args[0]
    is_own = len(peak.users) == 1 and set(scores.users) == {centred, peak}
    return scores if is_own and _is_along_rows(peak, "max", "amax") else node


def _before_softmax(node: Any) -> Node | None:
    if operation(node) in ("softmax", "_softmax"):
        is_softmax = node.args[1] in (-1, value(node).ndim - 1)
        scores = node.args[0]
    elif operation(node) == "div" and not node.kwargs and operation(node.args[0]) == "exp":
        powers, total = node.args
        is_softmax = _is_along_rows(total, "sum") and set(powers.users) == {node, total} and len(total.users) == 1
        scores = powers.args[0]
    else:
        return None
    return _before_centring(scores) if is_softmax and len(scores.users) == 1 else None


def _back_through_moves(node: Node) -> list[Node]:
    """Returns the weights as they are, and then before each cast or reshape."""
    chain = [node]
    while _only_moves(chain[-1]):
        chain.append(tensor_argument(chain[-1], 0))
    return chain


def _is_only_returned(node: Node) -> bool:
    return node.op == "output" or (_only_moves(node) and all(map(_is_only_returned, node.users)))


def _also_returned(chain: list[Node], reader: Node) -> list[Node] | None:
    """Returns those that the graph also returns. None if any other call reads one."""
    returned = []
    for node, own in zip(chain, [reader, *chain], strict=False):
        others = [user for user in node.users if user is not own]
        if not all(map(_is_only_returned, others)):
            return None
        returned += [node] if others else []
    return returned


def _without_sink(scores: Node, kept: Node) -> tuple[Node, Node] | None:
    """Returns the scores and the sink that were joined, if the slice `kept` drops that sink's weight again."""
    while _only_moves(scores) and len(tensor_argument(scores, 0).users) == 1:
        scores = tensor_argument(scores, 0)
    last = (-1, value(kept).ndim - 1)
    if operation(scores) != "cat" or value(scores).shape[:-1] != value(kept).shape[:-1]:
        return None
    parts = argument(scores, "tensors")
    start = argument(kept, "start") or 0
    if argument(scores, "dim") not in last or argument(kept, "dim") not in last or argument(kept, "step") != 1:
        return None
    if len(parts) != 2 or start not in (0, 1):
        return None
    own, sink = parts[start], parts[1 - start]
    fits = value(own).shape == value(kept).shape and value(sink).shape[-1] == 1 and len(own.users) == 1
    return (own, sink) if fits and value(sink).dtype in DTYPES else None


def written_out_at(result: Node) -> ScoredAttention | None:
    """Returns the attention whose last product is `result`. Its sizes may be symbols, and none is zero."""
    if result.target is not aten.matmul.default or result.meta.get(SETTLED):
        return None
    given = tensor_argument(result, 0)
    values = tensor_argument(result, 1)
    chain = _back_through_moves(given)
    returned = _also_returned(chain, result)
    kept = chain[-1]
    if operation(kept) == "slice":
        with_sink = _back_through_moves(tensor_argument(kept, 0))
        returned = returned if _also_returned(with_sink, kept) == [] else None
        chain += with_sink
    weights = chain[-1]
    if returned is None or len(returned) > 1 or values is given:
        return None
    scores = _before_softmax(weights)
    sinks = None
    if scores and weights is not kept:
        scores, sinks = _without_sink(scores, kept) or (None, None)
    if not (scores and (found := _product_and_steps(scores))):
        return None
    product, steps = found
    first = 0 if product.target is aten.matmul.default else 1
    query = tensor_argument(product, first)
    keys = tensor_argument(product, first + 1)
    shape = tuple(value(product).shape)
    are_matrices = all(value(one).ndim >= 2 and value(one).numel() for one in (query, keys, values))
    if product.meta.get(SETTLED) or not are_matrices:
        return None
    has_rows_alike = value(scores).shape[-1] == shape[-1] and value(given).shape[-2:] == shape[-2:]
    if not has_rows_alike or value(result).shape[:-1] != value(given).shape[:-1]:
        return None
    if value(weights).dtype != value(scores).dtype:
        steps.append(ScoreStep("scale", 1.0, None, shape, value(weights).dtype))
    is_rounded = any(value(one).itemsize == 2 for one in chain)
    options: dict[str, Any] = {"sinks": sinks, "returned": next(iter(returned), None)}
    return ScoredAttention(result, product, query, keys, values, shape, steps, rounds_weights=is_rounded, **options)


def mask_step(mask: Node, shape: tuple[int, ...]) -> ScoreStep:
    """Returns what `scaled_dot_product_attention` does with its mask."""
    if value(mask).dtype == torch.bool:
        return _step("keep", -math.inf, mask, shape, torch.float32)
    return _step("add", 1.0, mask, shape, torch.float32)


def _call(node: Node) -> ScoredAttention | None:
    query, keys, values, mask = (argument(node, name) for name in ("query", "key", "value", "attn_mask"))
    scale = argument(node, "scale")
    if argument(node, "dropout_p") or (scale is not None and not 0 < scale < math.inf):
        return None
    if node.meta.get(SETTLED) or not all(value(one).numel() for one in (query, keys, values)):
        return None
    shape = (*value(node).shape[:-1], value(keys).shape[-2])
    steps = [ScoreStep("scale", scale or value(query).shape[-1] ** -0.5, None, shape, torch.float32)]
    if mask is not None:
        steps.append(mask_step(mask, shape))
    options: dict[str, Any] = {
        "is_causal": bool(argument(node, "is_causal")),
        "rounds_weights": value(node).itemsize == 2,
    }
    return ScoredAttention(node, None, query, keys, values, shape, steps, **options)


def attention_at(node: Node) -> ScoredAttention | None:
    """Returns the attention whose result is `node`, if its sizes are fixed and nothing in it is FP64."""
    if not (is_tensor(node) and has_fixed_sizes(node) and value(node).dtype in DTYPES):
        return None
    found = _call(node) if node.target is aten.scaled_dot_product_attention.default else written_out_at(node)
    if found is None or not all(map(has_fixed_sizes, found.calls)):
        return None
    return found if all(step.dtype in DTYPES for step in found.steps) else None
