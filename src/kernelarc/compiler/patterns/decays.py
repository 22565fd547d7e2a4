"""Finds the decay from each place of a sequence to each later one, and the products that it weighs.

A segment sum is a masked cumulative sum of an expanded vector, or the difference of two running totals.
"""

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, is_number, operation, tensor_argument, value
from kernelarc.compiler.patterns.constants import evaluate, is_constant
from kernelarc.compiler.patterns.contractions import (
    Axes,
    Factor,
    Index,
    are_floats,
    as_contraction,
    broadcast_products,
    broadcasts,
    factors_of,
    flat,
    multiplied,
    operand_axes,
    origin,
)
from kernelarc.compiler.patterns.labels import labelled
from kernelarc.compiler.patterns.products import DTYPES

_LONGEST = 2048  # of a mask that is worked out to see what it is


class Triangle(Factor):
    """The factor that is 1 where the index of its second axis is at most that of its first, and else 0."""


class Mask(NamedTuple):
    """Keeps the entries whose column is at most their row plus `diagonal`."""

    row: Index
    column: Index
    diagonal: int


class Segments(NamedTuple):
    """Their sums, where `column` is at most `row`."""

    source: Factor  # along `row`: the steps, or their running totals
    row: Index
    column: Index
    is_cumulative: bool
    dtype: torch.dtype  # in which they are added up
    is_causal: bool = False  # the other entries are minus infinity


class DecayedProduct(NamedTuple):
    """The sum over `segments.column` of `exp(segments) * (queries . keys) * scales * values`, times `others`."""

    segments: Segments
    values: Factor
    columns: Index
    queries: Factor | None  # without keys, the scores
    keys: Factor | None
    terms: list[Index]  # of the queries and keys
    scales: list[Factor]
    others: list[Factor]  # which have no index that is summed


def _mask_of(given: Factor, keeps: bool) -> Mask | None:
    """If it is a constant that is 1 on a triangle and 0 elsewhere, or the opposite."""
    mask = origin(given.node, given.axes)
    if len(mask.indices) != 2 or not is_constant(mask.node):
        return None
    first, second = mask.indices
    if first.size != second.size or first.size > _LONGEST:
        return None
    try:
        entries = evaluate(mask.node, {}).reshape(first.size, first.size)
    except KeyError:  # it depends on a size that varies
        return None
    for diagonal in (0, -1):
        lower = torch.ones_like(entries, dtype=torch.bool).tril(diagonal) == keeps
        if (entries == lower).all():
            return Mask(first, second, diagonal)
        if (entries.mT == lower).all():
            return Mask(second, first, diagonal)
    return None


def _number(item: object) -> float | None:
    if isinstance(item, Node) and item.target in (aten.full.default, aten.zeros.default, aten.scalar_tensor.default):
        item = {"full": argument(item, "fill_value"), "zeros": 0, "scalar_tensor": item.args[0]}[operation(item)]
    elif isinstance(item, Node) and item.target is torch.tensor:
        item = item.args[0]
    return item if is_number(item) else None  # type: ignore[return-value]


def _masked(node: Node, axes: Axes) -> tuple[Factor, Mask, float] | None:
    """If it keeps a triangle of a tensor, returns the tensor, the triangle, and what the other entries become."""
    name = operation(node)
    if name in ("tril", "triu"):
        last = [flat([axis]) for axis in axes[-2:]]
        diagonal = argument(node, "diagonal") * (1 if name == "tril" else -1)
        if list(map(len, last)) != [1, 1] or last[0][0].size != last[1][0].size:
            return None
        [row], [column] = last if name == "tril" else last[::-1]
        return Factor(tensor_argument(node, 0), axes), Mask(row, column, diagonal), 0
    if name not in ("masked_fill", "where") or not (call := labelled(node)):
        return None
    given = {one.node: one for one in operand_axes(call, axes)[0]}
    if name == "masked_fill":
        readings = [(node.args[1], False, node.args[0], node.args[2])]
    else:
        readings = [(node.args[0], True, node.args[1], node.args[2]), (node.args[0], False, node.args[2], node.args[1])]
    for condition, keeps, kept, other in readings:
        if kept in given and (fill := _number(other)) is not None:
            mask = _mask_of(given[condition], keeps)  # type: ignore[index]
            return (given[kept], mask, fill) if mask else None  # type: ignore[index]
    return None


def _of_steps(node: Node, axes: Axes) -> Segments | None:
    masked = _masked(*origin(tensor_argument(node, 0), axes)[:2])
    if not masked:
        return None
    kept, mask, fill = masked
    steps = origin(kept.node, kept.axes)
    runs_down = flat([axes[argument(node, "dim")]]) == [mask.row] and mask.row in steps.indices
    is_segment = fill == 0 and mask.diagonal == -1 and runs_down and mask.column not in steps.indices
    return (
        Segments(steps, mask.row, mask.column, False, value(node).dtype)
        if is_segment and not mask.column.parts
        else None
    )


def _of_totals(node: Node, axes: Axes) -> Segments | None:
    call = labelled(node)
    if not call or len(call.operands) != 2 or argument(node, "alpha") != 1:
        return None
    later, earlier = (origin(one.node, one.axes) for one in operand_axes(call, axes)[0])
    if later.node is not earlier.node or len(later.indices) != len(earlier.indices):
        return None
    differing = [pair for pair in zip(later.indices, earlier.indices, strict=True) if pair[0] is not pair[1]]
    return Segments(later, *differing[0], True, value(node).dtype) if len(differing) == 1 else None


def segments_of(node: Node, axes: Axes) -> Segments | None:
    """If it holds the sums of segments, on and below its diagonal."""
    node, axes, _ = origin(node, axes)
    if value(node).dtype not in DTYPES:
        return None
    if masked := _masked(node, axes):
        kept, mask, fill = masked
        found = segments_of(kept.node, kept.axes)
        fits = found and mask == (found.row, found.column, 0)
        return found._replace(is_causal=fill == -math.inf) if found and fits else None
    if node.target not in (aten.cumsum.default, aten.sub.Tensor):
        return None
    found = _of_steps(node, axes) if node.target is aten.cumsum.default else _of_totals(node, axes)
    return found if found and are_floats([found.source]) and found.row.size == found.column.size else None


def _decay_of(factor: Factor) -> Segments | None:
    is_exponential = factor.node.target is aten.exp.default and type(factor) is Factor and not factor.pads
    found = segments_of(tensor_argument(factor.node, 0), factor.axes) if is_exponential else None
    return found if found and found.dtype == torch.float32 else None


def _triangle(node: Node, mask: Mask | None) -> list[Factor] | None:
    return [Triangle(node, ((mask.row,), (mask.column,)))] if mask and mask.diagonal == 0 else None


def _opens(node: Node, axes: Axes) -> list[Factor] | None:
    """Reads products, where a mask is a factor too."""
    if triangle := _triangle(node, _mask_of(Factor(node, axes), True)):
        return triangle
    if value(node).dtype != torch.float32:
        return None
    if masked := _masked(node, axes):
        kept, mask, fill = masked
        triangle = _triangle(node, mask) if fill == 0 else None
        return triangle and triangle + factors_of(kept.node, kept.axes, _opens)
    found = multiplied(node, axes, _opens)
    if not (found and are_floats(one for one in found if type(one) is Factor)):
        return None
    return found if broadcasts(found, axes) or any(type(one) is Triangle or _decay_of(one) for one in found) else None


def private_index(factor: Factor, factors: list[Factor], summed: list[Index]) -> Index | None:
    """Returns the largest index of the result that no other of those has, or the last of several."""
    shared = {index for other in factors if other is not factor for index in other.indices}.union(summed)
    own = [index for index in factor.indices if index not in shared]
    return max(reversed(own), key=lambda index: index.size, default=None)


def as_decayed_product(node: Node, axes: Axes) -> DecayedProduct | None:
    if value(node).dtype != torch.float32 or not (whole := as_contraction(node, axes, _opens)):
        return None
    decays = [(factor, found) for factor in whole.factors if (found := _decay_of(factor))]
    if len(decays) != 1:
        return None
    [(decay, segments)] = decays
    row = segments.row
    column = segments.column
    triangles = [factor.indices for factor in whole.factors if type(factor) is Triangle]
    if not (segments.is_causal or triangles) or any(triangle != [row, column] for triangle in triangles):
        return None
    factors: list[Factor] = []
    summed = whole.summed
    for factor in whole.factors:
        if factor is decay or type(factor) is Triangle:
            continue
        is_pairwise = {row, column} <= set(factor.indices) and value(factor.node).dtype == torch.float32
        opens = broadcast_products(torch.float32)
        inner = as_contraction(factor.node, factor.axes, opens) if is_pairwise and not factor.pads else None
        factors += inner.factors if inner else [factor]
        summed += inner.summed if inner else ()
    return _with_roles(segments, factors, flat(summed)) if are_floats(factors) else None


def _with_roles(segments: Segments, factors: list[Factor], summed: list[Index]) -> DecayedProduct | None:
    row = segments.row
    column = segments.column
    terms = [index for index in summed if index is not column]
    if column not in summed or row in summed or row.parts or set(terms) & set(segments.source.indices):
        return None
    roles: dict[frozenset[Index], list[Factor]] = {}
    for factor in factors:
        roles.setdefault(frozenset(factor.indices) & {row, *summed}, []).append(factor)
    others = roles.pop(frozenset(), []) + roles.pop(frozenset([row]), [])
    along = roles.pop(frozenset([column]), [])
    queries = roles.pop(frozenset([row, *terms]), [])
    keys = roles.pop(frozenset(summed), [])
    if not terms:  # the scores are given, if there are any
        queries = roles.pop(frozenset([row, column]), [])
    if roles or len(queries) > 1 or len(keys) != bool(terms) or len(keys) > len(queries):
        return None
    inside = [segments.source, *along, *queries, *keys]
    wide = [(factor, index) for factor in along if (index := private_index(factor, inside, summed))]
    if not wide:
        return None
    values, columns = max(wide, key=lambda pair: pair[1].size)
    scales = [factor for factor in along if factor is not values]
    pair = (next(iter(queries), None), next(iter(keys), None))
    return DecayedProduct(segments, values, columns, *pair, terms, scales, others)
