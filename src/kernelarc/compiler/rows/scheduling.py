"""Finds the rows and columns in which some calls are one pass, and what that pass costs."""

import contextlib
import enum
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelarc.compiler.rows.lowering import MATH, REDUCTIONS, Step, Unfit, steps_under
from kernelarc.compiler.rows.terms import (
    UNROLLED,
    Buffer,
    Outline,
    Term,
    Terms,
    contiguous_strides,
    extent,
    spread,
    terms_under,
)
from kernelarc.kernels.rows.digits import (
    Digit,
    Position,
    Uneven,
    by_row_and_column,
    flattened,
    position_of,
    unflattened,
)
from kernelarc.kernels.rows.tilings import MOST_SUMMED_COLUMNS

# Costs are in bytes: what the memory moves in the same time.
_LAUNCH_BYTES = 6 << 20
_INSTRUCTION_BYTES = 1 / 7
_INSTRUCTIONS = dict.fromkeys(MATH, 16) | {"div": 8, "reciprocal": 8, "constant": 0}
_SECTOR_BYTES = 32
_SCATTERED_BYTES = 8  # for each element that has a sector of L2 to itself
_MOST_SCATTERED = 1 << 19  # elements. A larger transpose needs tiles, which Inductor has
_MOST_SCATTERED_WITH_SUMS = 1 << 21  # for which Inductor would read all again, in further launches
_OFTEN = 8  # so many reads of each element pay for a copy in a better order
_FEW_ROWS = 16  # whose clusters leave most of the device idle
_MANY_ROWS = 256  # whose blocks fill it
_LONGEST_OF_FEW_ROWS = 1 << 18
_MOST_ACCESSES = 32
_MOST_COLUMN_SUMS = 6


class Extent(enum.Enum):
    """What a result has one value for."""

    ELEMENT = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()


class Store(NamedTuple):
    term: Term
    extent: Extent
    axes: tuple[Position, ...]
    is_scattered: bool  # it, or a load that it needs


@dataclass(frozen=True, eq=False)
class Schedule:
    outline: Outline
    rows: int
    columns: int
    stores: Sequence[Store]  # one for each result

    @functools.cached_property
    def terms(self) -> list[Term]:
        return terms_under(*(store.term for store in self.stores))

    def named(self, *names: str) -> list[Term]:
        return [term for term in self.terms if term.name in names]

    @property
    def reduces(self) -> bool:
        return bool(self.named(*REDUCTIONS, "column sum"))

    @property
    def reduces_both_ways(self) -> bool:
        """As a norm's gradients do."""
        return bool(self.named(*REDUCTIONS) and self.named("column sum"))

    @property
    def is_scattered(self) -> bool:
        return any(store.is_scattered for store in self.stores)

    @property
    def needs_tiles(self) -> bool:
        """Such a pass may still grow into one that is worth its scattered accesses."""
        return self.is_scattered and self.rows * self.columns > _MOST_SCATTERED and not self.reduces_both_ways

    @functools.cached_property
    def moved_bytes(self) -> int:
        accesses = [(term.dtype, term.detail[1]) for term in self.named("load")]
        accesses += [(store.term.dtype, store.axes) for store in self.stores]
        return sum(dtype.itemsize * math.prod(axis.values for axis in axes) for dtype, axes in accesses)

    @functools.cached_property
    def cost(self) -> float:
        """Neighbouring elements share the work on a value that is the same for them."""
        early = [term for term in self.terms if not term.is_late]
        instructions = sum(_INSTRUCTIONS.get(term.name, 1) / min(term.unit, 8) for term in early if term.name != "cast")
        computing = instructions * self.rows * self.columns * _INSTRUCTION_BYTES
        scattering = self.is_scattered * self.rows * self.columns * _SCATTERED_BYTES
        return _LAUNCH_BYTES + max(self.moved_bytes + scattering, computing)


def _in_memory_order(buffer: Buffer, position: Position) -> Position:
    """Returns the logical position of the element that lies there in a dense tensor."""
    order = sorted(range(len(buffer.shape)), key=lambda axis: -buffer.strides[axis])
    strides = contiguous_strides(buffer.shape)
    return flattened(unflattened(position, [buffer.shape[axis] for axis in order]), [strides[axis] for axis in order])


def _keeps_a_later_axis(reduction: Step) -> bool:
    """As a batch norm keeps its channels. Its rows then have another order than the elements in memory."""
    return math.prod(reduction.operands[0].shape[reduction.detail[0] :]) > extent(reduction)


def _places(buffer: Buffer, rows: int, columns: int, reductions: Sequence[Step]) -> Iterator[tuple[Extent, Position]]:
    """Yields the ways in which a pass could write all of a result."""
    count = math.prod(buffer.shape)
    by_row = position_of([Digit(columns, rows)])
    by_column = position_of([Digit(1, columns)])
    if count == rows * columns:
        along_rows = [step for step in reductions if (step.operands[0].shape, extent(step)) == (buffer.shape, columns)]
        if along_rows and _keeps_a_later_axis(along_rows[0]):
            yield Extent.ELEMENT, spread(along_rows[0], by_row, by_column)
        yield Extent.ELEMENT, _in_memory_order(buffer, position_of([Digit(1, count)]))
        return
    if count == rows:
        yield Extent.ROW, _in_memory_order(buffer, by_row)
    groups = count // columns
    if count % columns == 0 and rows % groups == 0:
        by_group = Digit(rows // groups * columns, groups, columns)
        yield Extent.COLUMN, _in_memory_order(buffer, position_of([*by_column.digits, by_group]))


def _is_scattered(buffer: Buffer, axes: Sequence[Position], elements: int) -> bool:
    """Whether it is strided, and takes much of the time even if each element is fetched only once."""
    return flattened(axes, buffer.strides).values * _OFTEN >= elements and _is_strided(buffer, axes)


def _is_strided(buffer: Buffer, axes: Sequence[Position]) -> bool:
    """Whether neighbouring threads would use little of each sector."""
    offset = flattened(axes, buffer.strides)
    if not offset.digits or offset.digits[0].unit > 1:
        return False
    nearest = sorted(offset.digits, key=lambda digit: digit.weight)[0]
    first = offset.digits[0]
    is_interleaved = nearest.weight == 1 and nearest.unit <= 4
    is_short = first.size * first.weight * buffer.dtype.itemsize < _SECTOR_BYTES and len(offset.digits) > 1
    return not is_interleaved and (first.weight > 2 or is_short)


def better_orders(schedule: Schedule) -> dict[int, list[int]]:
    """Returns a memory order for each input that a large pass would read often, and against the grain."""
    elements = schedule.rows * schedule.columns
    orders = {}
    for number, axes in (term.detail for term in schedule.named("load")):
        buffer = schedule.outline.inputs[number]
        is_read_often = math.prod(buffer.shape) * _OFTEN < elements
        if elements > _OFTEN * _MOST_SCATTERED and is_read_often and _is_strided(buffer, axes):
            units = [min((digit.unit for digit in axis.digits), default=elements) for axis in axes]
            orders[number] = sorted(range(len(axes)), key=units.__getitem__, reverse=True)
    return orders


def _stores(outline: Outline, rows: int, columns: int, reductions: Sequence[Step]) -> Iterator[Store]:
    """Yields one for each result, or raises."""
    terms = Terms(outline, rows, columns)

    def store_at(number: int, buffer: Buffer, kind: Extent, position: Position) -> Store | None:
        with contextlib.suppress(Unfit, Uneven):
            term = terms.of_value(number, position)
            axes = unflattened(position, buffer.shape)
            for axis in axes:
                by_row_and_column(axis, columns)
            loads = [one.detail for one in terms_under(term) if one.name == "load"]
            accesses = [*((outline.inputs[source], place) for source, place in loads), (buffer, axes)]
            if term.is_late == (kind is Extent.COLUMN):
                return Store(term, kind, axes, any(_is_scattered(*access, rows * columns) for access in accesses))
        return None

    for number, buffer in outline.results:
        found = [
            store for place in _places(buffer, rows, columns, reductions) if (store := store_at(number, buffer, *place))
        ]
        if not found:
            raise Unfit
        yield min(found, key=lambda store: store.is_scattered)


def _is_practical(schedule: Schedule) -> bool:
    if schedule.is_scattered and schedule.rows * schedule.columns > _MOST_SCATTERED_WITH_SUMS:
        return False
    sums = schedule.named("column sum")
    if len({term.detail for term in sums}) > 1 or len(sums) > _MOST_COLUMN_SUMS:
        return False
    results = zip(schedule.stores, schedule.outline.results, strict=True)
    counts = {math.prod(buffer.shape) for store, (_, buffer) in results if store.extent is Extent.COLUMN}
    if sums and counts != {schedule.rows // sums[0].detail * schedule.columns}:
        return False
    if schedule.named(*REDUCTIONS):
        if sums and schedule.columns > MOST_SUMMED_COLUMNS:
            return False
        if schedule.rows < _FEW_ROWS and schedule.columns > _LONGEST_OF_FEW_ROWS:
            return False
    return 0 < len(schedule.named("load")) <= _MOST_ACCESSES - len(schedule.stores)


def _shapes(outline: Outline, reductions: Sequence[Step]) -> Iterator[tuple[int, int]]:
    """Yields rows and columns to try: a reduction runs along the row, or else down the columns."""
    if not reductions:
        yield 1, math.prod(outline.results[0][1].shape)
    elements = max((math.prod(step.operands[0].shape) for step in reductions), default=0)
    likely = []
    others = []
    for step in reductions:
        shape = step.operands[0].shape
        behind = math.prod(shape[step.detail[-1] + 1 :])
        kept = math.prod(step.shape)
        if behind % 2 and kept >= _MANY_ROWS:  # down odd columns, a thread would take one element at a time
            likely.append(extent(step))
        likely.append(extent(step) if behind == 1 else behind)
        others += [extent(step), kept, kept // shape[0] if step.detail[0] else kept]
    for columns in dict.fromkeys(likely + others):
        if columns > 1 and elements % columns == 0:
            yield elements // columns, columns


@functools.lru_cache(1 << 14)
def _long_reductions(step: Step) -> list[Step]:
    return [one for one in steps_under(step) if one.name in REDUCTIONS and extent(one) > UNROLLED]


@functools.lru_cache(1 << 12)
def schedule_of(outline: Outline) -> Schedule | None:
    reductions = [step for call in outline.calls for step in _long_reductions(call.step)]
    scattered = None
    for rows, columns in _shapes(outline, reductions):
        with contextlib.suppress(Unfit, Uneven):
            schedule = Schedule(outline, rows, columns, list(_stores(outline, rows, columns, reductions)))
            if _is_practical(schedule):
                if not schedule.is_scattered:
                    return schedule
                scattered = scattered or schedule
    return scattered
