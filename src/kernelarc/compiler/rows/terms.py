"""What one element of a tensor is, as a term of the elements that a pass reads.

Any position can be asked of any value, so views and broadcasts cost nothing, and equal terms are one term.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelarc.compiler.rows.lowering import REDUCTIONS, Step, Unfit, operands_first
from kernelarc.kernels.rows.digits import Digit, Position, by_row_and_column, flattened, position_of, unflattened

UNROLLED = 8  # a reduction of no more elements is written out
_DEEPEST = 220  # steps from a result to a load, well within Python's stack
_MOST_TERMS = 1500
_PAIRWISE = {"sum": "add", "amax": "maximum", "amin": "minimum"}


class Buffer(NamedTuple):
    """A tensor in memory. Its strides are a guess."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    step: Step
    operands: tuple[int, ...]  # their numbers: the inputs come first, and then the calls


class Outline(NamedTuple):
    """Calls without their nodes. Equal layers of a model have equal outlines."""

    inputs: tuple[Buffer, ...]
    calls: tuple[Call, ...]
    results: tuple[tuple[int, Buffer], ...]


@dataclass(frozen=True, eq=False)
class Term:
    """A pointwise step, or else a `load`, a `constant`, a `digit`, a reduction along the row, or a `column sum`."""

    name: str
    dtype: torch.dtype
    operands: tuple["Term", ...]
    detail: Any
    unit: int  # so many consecutive elements of the pass have the same value
    stage: int  # how many reductions along the row must come first, one after another
    is_late: bool  # it needs a column sum, and so all the rows


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _covered(position: Position) -> Position:
    """The digits that it depends on, whatever their weights."""
    return position_of(Digit(unit, size, unit) for unit, size, _ in position.digits)


def _span(first: int, end: int) -> Digit:
    return Digit(first, end // first, first)


def spread(step: Step, kept: Position, reduced: Position) -> Position:
    """Returns a position in a reduction's operand, from one in its result and one among the elements reduced."""
    shape = step.operands[0].shape
    outer = iter(unflattened(kept, step.shape))
    inner = iter(unflattened(reduced, [shape[axis] for axis in step.detail]))
    axes = [next(inner if axis in step.detail else outer) for axis in range(len(shape))]
    return flattened(axes, contiguous_strides(shape))


def extent(reduction: Step) -> int:
    return math.prod(reduction.operands[0].shape[axis] for axis in reduction.detail)


class Terms:
    """Those of an outline, in a pass of so many rows and columns. A position is an offset in a contiguous tensor."""

    def __init__(self, outline: Outline, rows: int, columns: int) -> None:
        self._outline = outline
        self._columns = columns
        self._elements = rows * columns
        self._made: dict[Any, Term] = {}
        self._known: dict[tuple[int, Step, Position], Term] = {}

    def of_value(self, number: int, position: Position, depth: int = 0) -> Term:
        inputs = self._outline.inputs
        if number >= len(inputs):
            return self._of_step(number, self._outline.calls[number - len(inputs)].step, position, depth)
        axes = unflattened(position, inputs[number].shape)
        for axis in axes:
            by_row_and_column(axis, self._columns)
        unit = position.digits[0].unit if position.digits else self._elements
        return self._term("load", inputs[number].dtype, (), (number, axes), unit)

    def _term(
        self, name: str, dtype: torch.dtype, operands: tuple[Term, ...], detail: Any = None, unit: int = 0
    ) -> Term:
        key = (name, dtype, operands, repr(detail) if name == "constant" else detail)
        if key not in self._made:
            unit = unit or min((operand.unit for operand in operands), default=self._elements)
            stage = max((operand.stage for operand in operands), default=0) + (name in REDUCTIONS)
            is_late = name == "column sum" or any(operand.is_late for operand in operands)
            self._made[key] = Term(name, dtype, operands, detail, unit, stage, is_late)
        return self._made[key]

    def _of_step(self, number: int, step: Step, position: Position, depth: int) -> Term:
        key = (number, step, position)
        if key not in self._known:
            if depth > _DEEPEST or len(self._made) > _MOST_TERMS:
                raise Unfit
            self._known[key] = self._work_out(number, step, position, depth + 1)
        return self._known[key]

    def _work_out(self, number: int, step: Step, position: Position, depth: int) -> Term:
        if step.name == "operand":
            call = self._outline.calls[number - len(self._outline.inputs)]
            return self.of_value(call.operands[step.detail], position, depth)
        if step.name == "constant":
            return self._term("constant", step.dtype, (), step.detail)
        if step.name == "view":
            strides, start = step.detail
            is_reshape = not start and math.prod(step.shape) == math.prod(step.operands[0].shape)
            if not (is_reshape and list(strides) == contiguous_strides(step.shape)):
                position = flattened(unflattened(position, step.shape), strides, start)
            return self._of_step(number, step.operands[0], position, depth)
        if step.name == "cat":
            return self._chosen_part(number, step, position, depth)
        if step.name in REDUCTIONS:
            return self._reduced(number, step, position, depth)
        operands = tuple([self._of_step(number, operand, position, depth) for operand in step.operands])
        if step.name == "cast":
            return self._cast(operands[0], step.dtype)
        return self._term(step.name, step.dtype, operands, step.detail)

    def _cast(self, term: Term, dtype: torch.dtype) -> Term:
        return term if term.dtype == dtype else self._term("cast", dtype, (term,))

    def _chosen_part(self, number: int, step: Step, position: Position, depth: int) -> Term:
        """All parts are equally long, so each can be read wherever another is, and nothing needs a mask."""
        shape = step.operands[0].shape
        sizes = (math.prod(shape[: step.detail]), len(step.operands), math.prod(shape[step.detail :]))
        outer, part, inner = unflattened(position, sizes)
        within = flattened([outer, inner], [sizes[2], 1])
        if not part.digits:
            return self._of_step(number, step.operands[part.start], within, depth)
        digit = self._term("digit", torch.int32, (), by_row_and_column(part, self._columns), part.digits[0].unit)
        chosen = self._of_step(number, step.operands[0], within, depth)
        for index, operand in enumerate(step.operands[1:], 1):
            is_it = self._term("eq", torch.bool, (digit, self._term("constant", torch.int32, (), index)))
            chosen = self._term("where", step.dtype, (is_it, self._of_step(number, operand, within, depth), chosen))
        return chosen

    def _reduced(self, number: int, step: Step, position: Position, depth: int) -> Term:
        def operand_at(reduced: Position) -> Term:
            found = self._of_step(number, step.operands[0], spread(step, position, reduced), depth)
            return self._cast(found, torch.float32)

        count = extent(step)
        columns = self._columns
        if count <= UNROLLED:
            total = operand_at(Position())
            for index in range(1, count):
                total = self._term(_PAIRWISE[step.name], torch.float32, (total, operand_at(Position(start=index))))
            return self._cast(total, step.dtype)
        group = count * columns
        if count == columns and _covered(position) == position_of([_span(columns, self._elements)]):
            term = self._term(step.name, torch.float32, (operand_at(position_of([Digit(1, count)])),), None, columns)
        elif step.name == "sum" and self._is_by_column(position, group):
            term = self._term(
                "column sum", torch.float32, (operand_at(position_of([Digit(columns, count)])),), count, 1
            )
        else:
            raise Unfit
        if term.operands[0].is_late:
            raise Unfit
        return self._cast(term, step.dtype)

    def _is_by_column(self, position: Position, group: int) -> bool:
        """Whether it has one value for each column of each `group` of elements."""
        if self._elements % group:
            return False
        return _covered(position) == position_of([_span(1, self._columns), _span(group, self._elements)])


def terms_under(*results: Term, through_reductions: bool = True) -> list[Term]:
    ends = () if through_reductions else (*REDUCTIONS, "column sum")
    return operands_first(results, lambda term: () if term.name in ends else term.operands)
