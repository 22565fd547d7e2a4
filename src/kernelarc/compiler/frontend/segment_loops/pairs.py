"""What a segment computes for each pair of its rows, as a formula: scores, their softmax, and its gradient."""

import enum
import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.tape import COPIES, RESHAPES, NotALoop
from kernelarc.compiler.frontend.segment_loops.bands import ALL_KEYS, Band, Mask
from kernelarc.compiler.frontend.segment_loops.rows import is_idle_dropout, keeps_its_rows
from kernelarc.compiler.frontend.segment_loops.tape import TURNS, Step, Table, Value, number_in
from kernelarc.compiler.patterns.segments import LOWEST_FILL


class Kind(enum.Enum):
    SCORES = enum.auto()  # less their `shift`, if they have one
    WEIGHTS = enum.auto()  # the softmax, or `exp(scores - shift)`. With `products`, times those
    WEIGHED_CENTRE = enum.auto()  # weights times a `centre`, which is about to be taken from their products
    # The steps of a softmax that is written out.
    PEAK = enum.auto()
    BELOW_PEAK = enum.auto()
    EXPONENTIALS = enum.auto()
    TOTAL = enum.auto()
    LOG_TOTAL = enum.auto()


@dataclass(frozen=True, eq=False)
class Scores:
    """`scale * q @ k'` within a band. Both are [tokens, heads, size], and either may have fewer than `heads`."""

    q: Tensor
    k: Tensor
    q_table: Table
    k_table: Table
    heads: int
    scale: float = 1.0
    band: Band = ALL_KEYS

    @functools.cached_property
    def swapped(self) -> "Scores":
        return replace(self, q=self.k, k=self.q, q_table=self.k_table, k_table=self.q_table)


@dataclass(frozen=True, eq=False)
class Pairs:
    """Its heads are its value's other axes, in their order."""

    kind: Kind
    scores: Scores
    is_turned: bool = False  # the axis of keys comes before that of queries
    shift: Tensor | None = None  # for each query and head
    products: "Pairs | None" = None  # more scores, as of the output's gradient and the values
    centre: Tensor | None = None  # for each query and head
    factor: float = 1.0  # of weights

    @property
    def is_plain_scores(self) -> bool:
        return self.kind is Kind.SCORES and self.shift is None

    @property
    def is_a_product(self) -> bool:
        """Whether it treats its two sides alike."""
        return self.is_plain_scores and self.scores.band == ALL_KEYS

    def axes_in(self, value: Value) -> tuple[int, int]:
        """Those of the queries and of the keys."""
        first, second = value.axes
        return (second, first) if self.is_turned else (first, second)

    def with_keys_along(self, value: Value, dim: Any) -> "Pairs":
        """Which side of a product the keys are, only a mask or a reduction shows."""
        dims = [dim] if isinstance(dim, int) else list(dim or ())
        if len(value.axes) != 2 or len(dims) != 1 or dims[0] % value.like.ndim not in value.axes:
            raise NotALoop("it reduces scores along another axis than the keys")
        if dims[0] % value.like.ndim == self.axes_in(value)[1]:
            return self
        if not self.is_a_product:
            raise NotALoop("it reduces scores along both axes")
        return self.swapped()

    def swapped(self) -> "Pairs":
        return replace(self, scores=self.scores.swapped, is_turned=not self.is_turned)


def laid_out(step: Step, pairs: Pairs) -> Pairs | None:
    """Returns the result of a step that changes no number, other than by rounding. None for any other."""
    source = step.operands[0]
    result = step.results[0]
    if step.name in COPIES or is_idle_dropout(step):
        return pairs if result.like.is_floating_point() and result.like.itemsize > 1 else None
    if step.name in RESHAPES:
        return pairs if keeps_its_rows(source, result) else None
    if step.name not in TURNS:
        return None
    numbered = torch.empty(list(range(2, source.like.ndim + 2)), device="meta")
    order = [size - 2 for size in step.operator(numbered, *list(step.arguments.values())[1:]).shape]
    heads = [axis for axis in order if axis not in source.axes and source.like.shape[axis] > 1]
    ragged = [axis for axis in order if axis in source.axes]
    return replace(pairs, is_turned=pairs.is_turned != (ragged != sorted(ragged))) if heads == sorted(heads) else None


def scaled(pairs: Pairs, factor: float) -> Pairs | None:
    if not math.isfinite(factor):
        return None
    if pairs.kind is Kind.WEIGHTS:
        return replace(pairs, factor=pairs.factor * factor)
    if pairs.kind is not Kind.SCORES or (pairs.scores.band != ALL_KEYS and factor < 1e-6):  # a fill must still hide
        return None
    shift = None if pairs.shift is None else pairs.shift * factor
    return replace(pairs, scores=replace(pairs.scores, scale=pairs.scores.scale * factor), shift=shift)


def hidden(pairs: Pairs, band: Band, fill: float | None) -> Pairs | None:
    """Returns them with `fill` outside the band."""
    scores = pairs.scores
    if band == ALL_KEYS or (pairs.kind is Kind.WEIGHTS and fill == 0 and band == scores.band):
        return pairs
    # Under a finite fill, a query that sees no key weighs them all alike.
    sees_a_key = scores.q_table is scores.k_table or (band.from_start and band.before < 0)
    hides = fill is not None and (fill == -math.inf or (fill <= LOWEST_FILL and sees_a_key))
    if scores.q_table is scores.k_table:
        band = band._replace(from_start=False)
    return (
        replace(pairs, scores=replace(scores, band=scores.band.within(band)))
        if hides and pairs.is_plain_scores
        else None
    )


def masked(step: Step, pairs: Pairs, source: Value, mask: Mask) -> Pairs | None:
    """Returns the result of `masked_fill`, `where` or a sum, of which `source` and a mask are the operands."""
    arguments = step.arguments
    if pairs.is_turned:
        return None
    if step.name == "add":
        return hidden(pairs, mask.band, mask.outside) if mask.inside == 0 and arguments["alpha"] == 1 else None
    if step.name == "masked_fill" and not mask.inside:
        return hidden(pairs, mask.band, number_in(arguments["value"]))
    if step.name == "where":
        kept, other = ("self", "other") if mask.inside else ("other", "self")
        return hidden(pairs, mask.band, number_in(arguments[other])) if arguments[kept] is source else None
    return None


def combined(name: str, left: Pairs, right: Pairs) -> Pairs | None:
    """Returns the result of a pointwise step on two formulas with the same heads."""
    if name == "mul" and right.kind is Kind.WEIGHTS:
        left, right = right, left
    if name == "mul" and (left.kind, right.kind) == (Kind.WEIGHTS, Kind.SCORES):
        if right.is_turned != left.is_turned and right.is_a_product:
            right = right.swapped()
        is_in_line = right.is_turned == left.is_turned and right.scores.band == ALL_KEYS
        return replace(left, products=right) if is_in_line and left.products is None else None
    if name == "sub" and right.kind is Kind.WEIGHED_CENTRE and left.products and left.products.is_plain_scores:
        is_alike = left.scores is right.scores and left.shift is right.shift and left.factor == right.factor
        centred = replace(left.products, shift=right.centre)
        return replace(left, products=centred) if is_alike and left.is_turned == right.is_turned else None
    outcomes = {("sub", Kind.SCORES, Kind.PEAK): Kind.BELOW_PEAK, ("div", Kind.EXPONENTIALS, Kind.TOTAL): Kind.WEIGHTS}
    kind = outcomes.get((name, left.kind, right.kind))
    return replace(left, kind=kind) if kind and left.scores is right.scores and left.shift is None else None


def with_numbers(name: str, pairs: Pairs, numbers: Tensor) -> Pairs | None:
    """Returns the result of a pointwise step whose other operand has a number for each query and head."""
    if name == "sub" and pairs.is_plain_scores:
        return replace(pairs, shift=numbers)
    if name == "mul" and pairs.kind is Kind.WEIGHTS and not pairs.products:
        return replace(pairs, kind=Kind.WEIGHED_CENTRE, centre=numbers)
    return None


def transformed(step: Step, pairs: Pairs) -> Pairs | None:
    """Returns the result of a step that has no other operand, and is still a formula."""
    name = step.name
    if name == "exp" and pairs.kind is Kind.SCORES and pairs.shift is not None:
        return replace(pairs, kind=Kind.WEIGHTS)
    outcomes = {
        ("softmax", Kind.SCORES): Kind.WEIGHTS,
        ("_softmax", Kind.SCORES): Kind.WEIGHTS,
        ("amax", Kind.SCORES): Kind.PEAK,
        ("max", Kind.SCORES): Kind.PEAK,
        ("exp", Kind.BELOW_PEAK): Kind.EXPONENTIALS,
        ("sum", Kind.EXPONENTIALS): Kind.TOTAL,
        ("log", Kind.TOTAL): Kind.LOG_TOTAL,
    }
    kind = outcomes.get((name, pairs.kind))
    if kind is None or pairs.shift is not None:
        return None
    if name not in ("exp", "log"):
        pairs = pairs.with_keys_along(step.operands[0], step.arguments.get("dim"))
    return replace(pairs, kind=kind)
