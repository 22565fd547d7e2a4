"""Finds an unrolled loop whose turns hand a state on.

    for t in range(length):
        h = a[:, t] * h + b[:, t]
        out[:, t] = (h * c[:, t]).sum(-1)

All turns are followed back in step. Where the first turn has another call than the rest, it has an initial state,
and the rest have what the turn before them left. A last turn may lack calls, if nothing reads their results.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Node

from kernelarc.compiler.frontend.batching_rules import operands, rule_for
from kernelarc.compiler.ir import has_fixed_sizes, is_tensor, operation, value
from kernelarc.compiler.patterns.labels import is_cast, is_view
from kernelarc.compiler.patterns.turns import (
    Loop,
    Spacing,
    Turns,
    first_equals,
    joined_results,
    operands_of,
    outline,
    piece_of,
    spacing_of,
)
from kernelarc.compiler.program import Program

Key = Turns  # a value's first two turns, which tell it from the others however many it has

FEWEST_TURNS = 4
_MOST_STATES = 4
_FURTHEST = 10  # calls from a slice to a state
_MOST_CALLS = 200  # in one turn
_MOST_ELEMENTS = 1 << 30  # of a value in all turns


class _Irregular(Exception):
    pass


def key_of(turns: Turns) -> Key:
    return turns[:2]


@dataclass
class Recurrence:
    joins: list[Node]  # as a `Loop` has them. None if only the last state is read
    results: Turns
    entering: dict[Key, Turns] = field(default_factory=dict)  # each state as its turn finds it
    leaving: dict[Key, Turns] = field(default_factory=dict)  # and as that leaves it
    calls: dict[Key, Turns] = field(default_factory=dict)  # those that depend on a state, operands first
    free: dict[Key, Turns] = field(default_factory=dict)  # the other calls that differ from turn to turn
    slices: dict[Turns, Spacing] = field(default_factory=dict)

    def is_carried(self, turns: Turns) -> bool:
        return key_of(turns) in self.calls or key_of(turns) in self.entering

    def cycle(self) -> dict[Key, Turns]:
        """Returns the calls that lead to a next state."""
        needed = set(map(key_of, self.leaving.values()))
        for key, turns in reversed(self.calls.items()):
            if key in needed:
                needed.update(map(key_of, operands_of(turns[:2])))
        return {key: turns for key, turns in self.calls.items() if key in needed}


class Finder:
    """For one graph, as long as that does not change."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._outline = functools.cache(outline)

    @functools.cached_property
    def _equals(self) -> dict[Node, Node]:
        return first_equals(self._program)

    def varies(self, turns: Turns) -> bool:
        return any(self._equals[node] is not self._equals[turns[0]] for node in turns)

    def recurrences(self) -> Iterator[Recurrence]:
        for start in itertools.chain(joined_results(self._program), self._unjoined()):
            try:
                found = self._follow(start)
            except _Irregular:
                continue
            if found.calls and found.is_carried(found.results) and (found.joins or _does_more_than_add(found)):
                yield found

    def _unjoined(self) -> Iterator[Loop]:
        """Follows the slices of a tensor forward, which leads into a loop that keeps only its last state."""
        for whole in self._program.nodes:
            parts = [user for user in whole.users if operation(user) == "select"] or [
                part for user in whole.users if operation(user) == "unbind" for part in user.users
            ]
            turns = tuple(sorted(parts))
            if len(turns) < FEWEST_TURNS or not all(map(has_fixed_sizes, turns)):
                continue
            for _ in range(_FURTHEST):
                if not all(node.users for node in turns) or len(set(turns)) < len(turns):
                    break
                if turns[2] in _descendants(turns[1], _MOST_CALLS):
                    yield Loop([], turns)
                    break
                turns = tuple(min(node.users) for node in turns)

    def _follow(self, start: Loop) -> Recurrence:
        found = Recurrence(start.joins, start.results)
        calls: dict[Key, Turns] = {}
        waiting = [start.results]
        unfinished: list[Turns] = []
        while waiting or unfinished:
            if not waiting:  # states come last, when the calls that every turn has are known
                entering = unfinished.pop()
                leaving = found.leaving[key_of(entering)] = self._leaving(entering, calls)
                waiting.append(leaving)
            turns = waiting.pop()
            key = key_of(turns)
            if len(turns) < max(len(start.results) - 2, FEWEST_TURNS - 1):
                raise _Irregular
            if known := calls.get(key) or found.entering.get(key):
                if known[: len(turns)] != turns[: len(known)]:
                    raise _Irregular
                if len(known) >= len(turns):
                    continue
            if not all(is_tensor(node) and has_fixed_sizes(node) for node in turns) or len(calls) > _MOST_CALLS:
                raise _Irregular
            if not self.varies(turns):
                continue
            if spacing := self._spacing(turns):
                found.slices[turns] = spacing
            elif self._are_alike(turns) and key_of(turns[1:]) not in calls:
                calls[key] = turns
                waiting += operands_of(turns)
            elif len(found.entering) < _MOST_STATES:
                found.entering[key] = turns
                unfinished.append(turns)
            else:
                raise _Irregular
        self._divide(found, calls)
        return found

    def _spacing(self, turns: Turns) -> Spacing | None:
        spacing = spacing_of(turns)
        wholes = tuple(piece.whole for node in turns if spacing and (piece := piece_of(node)))
        return spacing if spacing and not self.varies(wholes) else None

    def _are_alike(self, nodes: Turns) -> bool:
        return all(node.op == "call_function" and self._outline(node) == self._outline(nodes[0]) for node in nodes)

    def _divide(self, found: Recurrence, calls: dict[Key, Turns]) -> None:
        """Tells the calls that depend on a state from those that can be made for all turns at once."""
        for key, turns in sorted(calls.items()):
            given = operands_of(turns)
            if key in found.entering:
                raise _Irregular
            if any(map(found.is_carried, given)):
                found.calls[key] = turns
                continue
            own = list(map(self.varies, given))
            if not (any(own) and rule_for(turns[0], own)) or value(turns[0]).numel() * len(turns) > _MOST_ELEMENTS:
                raise _Irregular
            found.free[key] = turns

    def _leaving(self, entering: Turns, calls: dict[Key, Turns]) -> Turns:
        """With the state that the last turn leaves, if the graph has that."""
        earlier = entering[1:]
        if len(known := calls.get(key_of(earlier), ())) >= len(entering) and known[: len(earlier)] == earlier:
            return known[: len(entering)]
        following = {turns[len(earlier) - 1]: turns[len(earlier)] for turns in calls.values() if turns[len(earlier) :]}
        following[entering[-2]] = entering[-1]

        @functools.cache
        def follows(node: Node, later: Node) -> bool:
            if node in following:
                return following[node] is later
            if self._equals[node] is self._equals[later] or self._spacing((node, later)):
                return True
            is_near = follows.cache_info().misses < _MOST_CALLS and self._are_alike((node, later))
            return is_near and all(map(follows, operands(node), operands(later)))

        for candidate in _descendants(entering[-1], _MOST_CALLS):
            follows.cache_clear()
            if self._are_alike((earlier[-1], candidate)) and follows(earlier[-1], candidate):
                return (*earlier, candidate)
        return earlier


def _descendants(node: Node, most: int) -> list[Node]:
    """The nearest first."""
    found = dict.fromkeys(node.users)
    waiting = list(found)
    for one in waiting:
        if len(found) > most:
            break
        waiting += [user for user in one.users if user not in found]
        found |= dict.fromkeys(one.users)
    return list(found)


def _does_more_than_add(found: Recurrence) -> bool:
    """A running sum is a reduction, and its terms may be too large to make all at once."""
    steps = [turns[0] for turns in found.cycle().values()]
    return any(not (is_view(node) or is_cast(node) or operation(node) in ("add", "sub")) for node in steps)
