"""Recognises the backward pass that libraries have a kernel for: a recomputed softmax, causal or without a mask."""

import math
from typing import Any, NamedTuple

from torch.fx import Node

from kernelarc.compiler.patterns.score_bands import Band, on_diagonal
from kernelarc.compiler.patterns.score_tiles import MATMULS, Operand, Tile, steps_of
from kernelarc.compiler.patterns.softmax_gradient import Backward

# The factors of each term, and its coefficient. A factor is a softmax, a product, or the term that a row sums.
Polynomial = dict[frozenset[Any], float]


class PlainBackward(NamedTuple):
    operands: tuple[Operand, ...]  # the queries, keys and values, and the output's gradient
    scale: float
    is_causal: bool
    results: dict[Node, tuple[int, float]]  # each is a multiple of the output, or of one of the three gradients


class _NotPlain(Exception):
    pass


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    if min(len(left), len(right)) > 1 or any(one & other for one in left for other in right):
        raise _NotPlain
    return {one | other: left[one] * right[other] for one in left for other in right}


def _only(items: Any) -> Any:
    if len(items) != 1:
        raise _NotPlain
    return next(iter(items))


def _expanded(item: Any, is_causal: bool) -> Polynomial:
    """Returns what it is where the mask hides nothing, without its roundings."""
    number = on_diagonal([item], 0)[item] if isinstance(item, Tile) else item
    if number is not None:
        return {frozenset(): number} if number else {}
    if item.step in ("softmax", "product"):
        return {frozenset([item]): 1.0}
    if item.step == "sum":
        term, coefficient = _only(_summed(item, is_causal).items())
        return {frozenset([term]): coefficient}
    if item.step == "where" and (choice := on_diagonal([item], 0)[item.arguments[0]]) is not None:
        return _expanded(item.arguments[1 if choice else 2], is_causal)
    if item.step not in ("cast", "mul", "add", "sub"):
        raise _NotPlain
    first, *rest = (_expanded(argument, is_causal) for argument in item.arguments)
    if item.step == "cast":
        return first
    if item.step == "mul":
        return _times(first, rest[0])
    sign = 1 if item.step == "add" else -1
    return {term: first.get(term, 0) + sign * rest[0].get(term, 0) for term in first | rest[0]}


def _summed(result: Tile, is_causal: bool) -> Polynomial:
    tile = result.tiles[0]
    if is_causal and on_diagonal([tile], 1)[tile] != 0:
        raise _NotPlain
    return _expanded(tile, is_causal)


def _match(found: Backward) -> PlainBackward:
    steps = steps_of(tile for result in found.results.values() for tile in (result, *result.tiles))
    weights = _only([step for step in steps if step.step == "softmax"])
    scores = weights.tiles[0]
    bands = {Band(*step.arguments) for step in steps if step.step == "band"}
    whole = Band.whole(found.shape)
    is_causal = bool(bands)
    if bands - {Band(1, whole.high)} or (is_causal and on_diagonal([scores], 1)[scores] != -math.inf):
        raise _NotPlain
    term, scale = _only(_expanded(scores, is_causal).items())
    product = _only(term)
    gradient = _only([step for step in steps if step.step == "product" and step is not product])
    if product not in steps or product.step != "product" or not 0 < scale < math.inf:
        raise _NotPlain
    queries, keys = product.arguments
    output, values = gradient.arguments
    weighted = frozenset([weights, gradient])
    plain: Polynomial = {frozenset([weights]): 1.0}
    of_scores: Polynomial = {weighted: scale, frozenset([weights, weighted]): -scale}
    forms = [
        ("matmul", plain, values),
        ("matmul", of_scores, keys),
        ("transposed_matmul", of_scores, queries),
        ("transposed_matmul", plain, output),
    ]
    results = {node: _which(tile, forms, is_causal) for node, tile in found.results.items() if tile.step != "sum"}
    return PlainBackward((queries, keys, values, output), scale, is_causal, results)


def _which(result: Tile, forms: list[tuple[str, Polynomial, Operand]], is_causal: bool) -> tuple[int, float]:
    if result.step not in MATMULS:
        raise _NotPlain
    found = _summed(result, is_causal)
    for index, (step, expected, operand) in enumerate(forms):
        if (result.step, result.arguments[1], found.keys()) == (step, operand, expected.keys()):
            factors = [found[term] / expected[term] for term in found]
            if math.isclose(factors[0], factors[-1]):
                return index, factors[0]
    raise _NotPlain


def as_plain(found: Backward) -> PlainBackward | None:
    try:
        plain = _match(found)
    except _NotPlain:
        return None
    sources = found.sources()
    return None if any(sources.get(operand.node) for operand in plain.operands) else plain
