"""Makes up the offsets that a reference reads, and later recognises them in the numbers that it passes to PyTorch."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.tape import NotALoop, called, mapped
from kernelarc.compiler.frontend.segment_loops.tape import NOT_EMPTY, Count, Reading, Table, Value

SHORTEST = 1 << 22  # no other axis of a segment's tensor is so long
MOST_TABLES = 2
_LENGTHS = ((SHORTEST, 2 * SHORTEST), (4 * SHORTEST, 5 * SHORTEST))  # so far apart that a difference is long too
_SPACING = 64  # between any two made-up lengths
_MOST_SEGMENTS = 1024
INTEGERS = (torch.int32, torch.int64)
# What a reference may do to a table before it reads a number.
_COPIES = {"to", "_to_copy", "clone", "contiguous", "detach", "alias", NOT_EMPTY}
_ARITHMETIC = {"select", "slice", "unbind", "diff", "add", "sub", "max"}
_ARITHMETIC |= {"eq", "ne", "lt", "le", "gt", "ge", "all", "any"}


class Offsets:
    def __init__(self, reading: Reading, totals: Sequence[int], seed: int) -> None:
        """`totals` answer the reads of a last offset, in turn. Odd seeds give the first table the longer segments."""
        self.tables: list[Table] = []
        self.segments = 0
        self.totals_asked = 0
        self._reading = reading
        self._totals = totals
        self._seed = seed
        self._lengths: list[list[int]] = []
        self._spans: dict[tuple[int, int], tuple[Table, int]] = {}
        self._counts: dict[int, tuple[tuple[int, ...], int]] = {}
        self._read: dict[int, Tensor] = {}
        self._by_key: dict[int, Table] = {}

    def length(self, table: Table, segment: int) -> int:
        return self._lengths[table.number][segment]

    def span(self, start: Any, end: Any) -> tuple[Table, int] | None:
        """The table and the segment that have these bounds."""
        return self._spans.get((start or 0, end))

    def count(self, number: Any) -> tuple[Count, int] | None:
        """What a number is made of, and the segment that it belongs to."""
        if type(number) is not int or abs(number) < SHORTEST - _SPACING:
            return None
        nearest = (number + _SPACING // 2) // _SPACING * _SPACING
        found = self._counts.get(nearest)
        return found and (Count(found[0], number - nearest), found[1])

    def whose_cuts(self, cuts: list[int]) -> Table | None:
        """The table whose segments meet at these offsets."""
        meetings = (
            [end for (_, end), (owner, _) in self._spans.items() if owner is table][:-1] for table in self.tables
        )
        return next((table for table, own in zip(self.tables, meetings, strict=True) if own == cuts), None)

    def whose_length(self, number: Any) -> tuple[Table, int] | None:
        found = self.count(number)
        if not found or found[0].constant or sum(found[0].factors) != 1:
            return None
        return self.tables[found[0].factors.index(1)], found[1]

    def is_read_from_a_table(self, value: Value) -> bool:
        if value.key in self._by_key:
            return True
        operands = value.step.operands
        return _is_arithmetic(value) and all(map(self.is_read_from_a_table, operands))

    def read(self, value: Value) -> Tensor:
        """Returns its made-up numbers."""
        if value.key not in self._read:
            self._read[value.key] = self._computed(value) if _is_arithmetic(value) else self._new_table(value)
        return self._read[value.key]

    def _computed(self, value: Value) -> Tensor:
        step = value.step
        arguments = mapped(lambda item: self.read(item) if isinstance(item, Value) else item, step.arguments)
        source = step.operands[0]
        if step.name in _COPIES:
            return self.read(source)
        while source.step.name in _COPIES and _is_arithmetic(source):
            source = source.step.operands[0]
        table = self._by_key.get(source.key)
        if step.name == "select" and arguments["index"] == -1 and table and table.reading is not Reading.LENGTHS:
            return torch.tensor(self._total(table))
        result: Tensor = called(step.operator, arguments)[step.results.index(value)]
        return result

    def _total(self, table: Table) -> int:
        """References compare the last offset with a tensor's size. If the guess is wrong, `set_rows` says so."""
        if table.rows is None:
            table.rows = self._totals[self.totals_asked]
            self.totals_asked += 1
        return table.rows

    def _new_table(self, source: Value) -> Tensor:
        reading = self._reading
        if source.axes or source.like.ndim != 1 or source.like.dtype not in INTEGERS or source.step.is_constant:
            raise NotALoop("it reads numbers that are no offsets")
        segments = len(source.like) - reading.has_the_first_offset
        table = Table(len(self.tables), source, reading)
        self.tables.append(table)
        if len(self.tables) > MOST_TABLES or self.segments not in (0, segments) or not 0 < segments <= _MOST_SEGMENTS:
            raise NotALoop("its offsets are not those of one batch")
        self.segments = segments
        self._by_key[source.key] = table
        draws = random.Random(self._seed * MOST_TABLES + table.number)
        choices = range(*_LENGTHS[(table.number + self._seed) % MOST_TABLES], _SPACING)
        lengths = draws.sample(choices, segments)
        first = draws.choice(choices) << 12 if reading is Reading.OFFSETS else 0
        if reading is Reading.OFFSETS_TO_THE_END:
            first = self._total(table) - sum(lengths)
        offsets = list(itertools.accumulate(lengths, initial=first))
        self._lengths.append(lengths)
        for segment, bounds in enumerate(itertools.pairwise(offsets)):
            self._spans[bounds] = (table, segment)
            self._counts[lengths[segment]] = ((0,) * table.number + (1,), segment)
            if table.number:
                lead = lengths[segment] - self._lengths[0][segment]
                self._counts[lead] = ((-1, 1), segment)
                self._counts[-lead] = ((1, -1), segment)
        return torch.tensor(lengths if reading is Reading.LENGTHS else offsets[-len(source.like) :])


def set_rows(table: Table, rows: int) -> None:
    if table.rows not in (None, rows) or not rows:
        raise NotALoop("its offsets divide axes of different sizes")
    table.rows = rows


def _is_arithmetic(value: Value) -> bool:
    """Whether it is made of integers of at most one axis, in a way that made-up numbers can follow."""
    step = value.step
    are_small = all(one.like.ndim <= 1 and not one.like.is_floating_point() for one in (value, *step.operands))
    has_constants = any(operand.step.is_constant for operand in step.operands)
    return (step.name in _COPIES or step.name in _ARITHMETIC) and are_small and not (value.axes or has_constants)
