"""Finds the stretches of a tape that repeat, each turn with the next slices and with what the last turn left."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelarc.compiler.frontend.time_loops.tape import Call, NotRolled, Tape, Value

_LONGEST_TURN = 300  # calls
_FEWEST_TURNS = 32
_PROBES = 200  # calls between two places at which a loop is looked for


class Loop(NamedTuple):
    start: int
    period: int
    turns: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.turns

    def holds(self, value: Value) -> bool:
        return self.start <= value.maker < self.end


def _period_at(kinds: Sequence[int], place: int) -> int | None:
    for period in range(1, _LONGEST_TURN):
        span = period * (_FEWEST_TURNS - 1)
        may_repeat = kinds[place + period : place + period + 1] == kinds[place : place + 1]
        if may_repeat and kinds[place : place + span] == kinds[place + period : place + period + span]:
            return period
    return None


def _movement(call: Call, following: Call) -> tuple[object, ...]:
    """How a call differs from the same call a turn later."""
    operands = zip(call.operands, following.operands, strict=True)
    places = zip(call.places, following.places, strict=True)
    moved = [(later.maker - one.maker, later.place - one.place) for one, later in operands]
    return *moved, *(later - one for one, later in places)


def _regular_stretch(calls: Sequence[Call], place: int, period: int) -> tuple[int, int]:
    """Returns how far around `place` the calls repeat, and move as they do there."""
    usual = [_movement(calls[at], calls[at + period]) for at in range(place, place + period)]

    def repeats(at: int) -> bool:
        if not (0 <= at < len(calls) - period and calls[at].kind == calls[at + period].kind):
            return False
        return _movement(calls[at], calls[at + period]) == usual[(at - place) % period]

    start = end = place
    while repeats(start - 1):
        start -= 1
    while repeats(end):
        end += 1
    return start, end + period


def _crossings(calls: Sequence[Call], start: int, period: int) -> tuple[int, int]:
    """Returns how many values of the turn before a turn that starts there writes to, and how many it reads."""
    turn = calls[start : start + period]
    earlier = range(start - period, start)
    written = {one.memory for call in turn for one in call.written if one.memory.maker in earlier}
    return len(written), len({one for call in turn for one in call.operands if one.maker in earlier})


def _loop_around(calls: Sequence[Call], place: int, period: int) -> Loop:
    start, end = _regular_stretch(calls, place, period)
    start = min(range(start, start + period), key=lambda first: _crossings(calls, first + period, period))
    return Loop(start, period, (end - start) // period)


def _require_no_shared_writes(tape: Tape, loop: Loop) -> None:
    """A turn may write to what it has made, and to the next slice of a tensor that the loop does not read."""
    for first in (loop.start, loop.end - loop.period):
        turn = tape.calls[first : first + loop.period]
        for call in turn:
            for memory in (one.memory for one in call.written if one.memory.maker < first):
                readers = [one for other in turn for one in other.operands if one.memory is memory]
                if call.name != "__setitem__" or len(readers) > 1 or call.written[0].maker >= loop.start:
                    raise NotRolled("its turns write to a tensor that they share")
    # What comes out of a loop is a copy, so nothing may write to it or to what it was a view of.
    written = {one.memory for call in tape.calls[loop.end :] for one in call.written}
    viewed = {one.memory for call in tape.calls[loop.start : loop.end] for one in call.results}
    if written & viewed:
        raise NotRolled("it writes to a tensor of its loop afterwards")


def find_loops(tape: Tape) -> list[Loop]:
    kinds = [call.kind for call in tape.calls]
    loops: list[Loop] = []
    place = 0
    while place < len(kinds):
        if period := _period_at(kinds, place):
            loop = _loop_around(tape.calls, place + 2 * period, period)
            if loop.turns >= _FEWEST_TURNS and loop.start >= (loops[-1].end if loops else 0):
                _require_no_shared_writes(tape, loop)
                loops.append(loop)
                place = loop.end
        place += _PROBES
    return loops
