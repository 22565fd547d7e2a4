"""Finds the statements that repeat on other values, as a model's layers do, in time linear in their number."""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.schedule import segments
from kernelarc.compiler.schedule.statements import Statement

_FEWEST_SAVED = 16  # calls. Fewer read as well when they are written out
_MOST_PERIODS = 16
_WINDOWS = (1, 4)  # a layer may have no statement that it makes only once, but it has such a sequence

Column = tuple[Node, ...]  # the values that stand in one place of each layer


class Result(NamedTuple):
    column: Column
    start: Node | None  # if each layer passes it on to the next: what the first one takes for it
    is_collected: bool  # whether later statements read it of any layer but the last


@dataclass(eq=False)
class Loop:
    """Consecutive layers. Like a statement, it has nodes, reads and results."""

    layer: list[Statement]  # the first
    count: int
    given: list[Column]  # what the layers read from before the loop
    made: list[Result]
    nodes: list[Node]
    reads: list[Node]
    results: list[Node]


Step = Statement | Loop


class _Stretch(NamedTuple):
    """Statements of which each is like the one a period later."""

    start: int
    end: int
    period: int

    @property
    def saved(self) -> int:
        return ((self.end - self.start) // self.period - 1) * self.period


def with_loops(statements: list[Statement], device: torch.device) -> list[Step]:
    """Returns the statements, with a loop in the place of each sequence of equal layers."""
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(statement.outline(device), len(numbers)) for statement in statements]
    stretches = [stretch for period in _likely_periods(tokens) for stretch in _stretches(tokens, period)]
    live = _live_values(statements)
    is_free = [True] * len(statements)
    loops: dict[int, Loop] = {}
    for stretch in sorted(stretches, key=lambda stretch: (-stretch.saved, stretch.period)):
        for start, end, period in _free_parts(stretch, is_free):
            count, spare = divmod(end - start, period)
            # A layer begins where the fewest values pass from one statement to the next.
            first = min(range(start + spare, start - 1, -1), key=lambda place: live[place + period])
            # The first and the last layer are often connected otherwise.
            for skipped, layers in ((0, count), (1, count - 1), (0, count - 1), (1, count - 2)):
                begin = first + skipped * period
                if layers > 1 and (loop := _as_loop(statements[begin : begin + layers * period], period)):
                    loops[begin] = loop
                    is_free[begin : begin + layers * period] = [False] * (layers * period)
                    break
    return [loops.get(place, one) for place, one in enumerate(statements) if is_free[place] or place in loops]


def _likely_periods(tokens: Sequence[int]) -> list[int]:
    """Returns the distances from statements to the next equal ones, those that span the most first."""
    spans = collections.Counter[int]()
    for width in _WINDOWS:
        latest: dict[Hashable, int] = {}
        for place in range(len(tokens) - width + 1):
            window = tuple(tokens[place : place + width])
            distance = place - latest.get(window, place)
            if 0 < distance <= len(tokens) // 2:
                spans[distance] += distance
            latest[window] = place
    return [period for period, _ in spans.most_common(_MOST_PERIODS)]


def _true_ranges(flags: Sequence[bool]) -> Iterator[tuple[int, int]]:
    start = 0
    for flag, group in itertools.groupby(flags):
        end = start + len(list(group))
        if flag:
            yield start, end
        start = end


def _stretches(tokens: Sequence[int], period: int) -> list[_Stretch]:
    is_repeated = [token == later for token, later in zip(tokens, tokens[period:], strict=False)]
    return [_Stretch(start, end + period, period) for start, end in _true_ranges(is_repeated) if end - start >= period]


def _free_parts(stretch: _Stretch, is_free: Sequence[bool]) -> list[_Stretch]:
    ranges = _true_ranges(is_free[stretch.start : stretch.end])
    parts = [_Stretch(stretch.start + start, stretch.start + end, stretch.period) for start, end in ranges]
    return [part for part in parts if part.saved > 0]


def _live_values(statements: Sequence[Statement]) -> list[int]:
    """Returns for each place how many values that are made before it are read from there on."""
    last_read = {node: place for place, statement in enumerate(statements) for node in statement.reads}
    changes = [0] * (len(statements) + 1)
    for place, statement in enumerate(statements):
        for node in statement.results:
            if node in last_read and not any(user.op == "output" for user in node.users):
                changes[place + 1] += 1
                changes[last_read[node] + 1] -= 1
    return list(itertools.accumulate(changes))


def _as_loop(statements: list[Statement], period: int) -> Loop | None:
    """Returns None unless each layer reads only its own values, the previous layer's, and those from before all."""
    layers = [statements[start : start + period] for start in range(0, len(statements), period)]
    nodes = [node for statement in statements for node in statement.nodes]
    if len(nodes) - len(nodes) // len(layers) < _FEWEST_SAVED:
        return None
    own = list(zip(*([node for statement in layer for node in statement.nodes] for layer in layers), strict=True))
    read = zip(*([node for statement in layer for node in statement.reads] for layer in layers), strict=True)
    columns = {node: column for column in own for node in column}
    taken = [column for column in dict.fromkeys(read) if column != columns.get(column[0])]
    if len({column[0] for column in taken}) < len(taken):  # the first layer could not stand for the others
        return None
    given = []
    starts: dict[Column, Node] = {}
    for column in taken:
        passed_on = columns.get(column[1])
        if columns.keys().isdisjoint(column):
            given.append(column)
        elif passed_on and passed_on[:-1] == column[1:] and passed_on not in starts and column[0] not in columns:
            starts[passed_on] = column[0]
        else:
            return None
    results = segments.results(nodes)
    used = set(results)
    made = [
        Result(column, starts.get(column), not used.isdisjoint(column[:-1]))
        for column in own
        if column in starts or not used.isdisjoint(column)
    ]
    made.sort(key=lambda result: result.start is None)
    return Loop(layers[0], len(layers), given, made, nodes, segments.reads(nodes), results)
