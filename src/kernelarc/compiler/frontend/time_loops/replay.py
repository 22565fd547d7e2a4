"""Makes a tape's calls with one turn for each loop. Calls that nobody writes mark what goes in and comes out."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.frontend.time_loops.periods import Loop
from kernelarc.compiler.frontend.time_loops.tape import (
    INDEXING,
    Call,
    NotRolled,
    Tape,
    Value,
    index_axes,
    index_of,
    mapped,
)
from kernelarc.compiler.ir import aten
from kernelarc.runtime.torch_compat.core import pytree

SLICE = aten.select_copy.int  # (the slices of all turns, 0, 0) gives this turn's
STATE = aten.alias_copy.default  # (the initial state) gives the state that this turn finds
NEXT = aten.copy.default  # (a state, what this turn leaves of it)
LAST = aten.detach_copy.default  # (a value) gives that of the last turn
ALL = aten.expand_copy.default  # (a value, [turns, ...]) gives those of all turns
KEEP = (
    aten._assert_async.msg
)  # (a mark, the number of turns or nothing). It is never pruned, and the last ends the loop
MARKS = (SLICE, STATE, NEXT, LAST, ALL, KEEP)

_JOINS = ("stack", "cat", "concat", "concatenate")


def _all_slices(whole: Tensor, axis: int, start: int, step: int, width: int, turns: int) -> Tensor:
    """Returns them from the lowest, as [turns, ..., width, ...]."""
    size = whole.shape[axis]
    lowest = min(start, start + step * (turns - 1))
    lowest += size * (start < 0)
    if abs(step) != width or not 0 <= lowest <= size - turns * width:
        raise NotRolled("its slices leave gaps")
    return torch.unflatten(whole.narrow(axis, lowest, turns * width), axis, (turns, width)).movedim(axis, 0)


class _Replay:
    def __init__(self, tape: Tape, loops: Sequence[Loop], inputs: Sequence[Tensor]) -> None:
        self._tape = tape
        self._loops = loops
        self._tensors = dict(zip(tape.inputs, inputs, strict=True))
        self._batches: dict[tuple[int, int], Tensor] = {}  # by the maker and place of the first turn's value

    def _in_loop(self, value: Value) -> tuple[Loop, int, tuple[int, int]] | None:
        """Returns its loop, its turn, and which value of a turn it is."""
        loop = next((loop for loop in self._loops if loop.holds(value)), None)
        if loop is None:
            return None
        turn, offset = divmod(value.maker - loop.start, loop.period)
        return loop, turn, (loop.start + offset, value.place)

    def tensor(self, value: Value) -> Tensor:
        if value not in self._tensors:
            if found := self._in_loop(value):
                self._tensors[value] = self._batches[found[2]][found[1]]
            else:  # one of the many results of `unbind`
                whole, axis = self._unbound(value)
                self._tensors[value] = whole.select(axis, value.place)
        return self._tensors[value]

    def _unbound(self, value: Value) -> tuple[Tensor, int]:
        call = self._tape.calls[value.maker]
        if value.maker < 0 or call.name != "unbind":
            raise NotRolled("its turns take tensors from a list")
        args, kwargs = call.arguments
        whole = self.tensor(call.operands[0])
        return whole, (*args[1:], kwargs.get("dim", 0))[0] % whole.ndim

    def _run(self, values: Sequence[Value]) -> Tensor | None:
        """Returns them stacked, if they are all turns of one value, in order or in reverse."""
        found = [one for value in values if (one := self._in_loop(value))]
        turns = [turn for _, turn, _ in found]
        if not found or found[0][2] not in self._batches or sorted(turns) != list(range(found[0][0].turns)):
            return None
        batch = self._batches[found[0][2]]
        return batch if turns == sorted(turns) else batch.flip(0) if turns[::-1] == sorted(turns) else None

    def _join(self, call: Call) -> Tensor:
        args, kwargs = call.arguments
        if "out" in kwargs:
            raise NotRolled("it joins into a tensor")
        axis = (*args[1:], kwargs.get("dim", kwargs.get("axis", 0)))[0] % call.results[0].fake.ndim
        parts = []
        for _, group in itertools.groupby(call.operands, lambda value: (found := self._in_loop(value)) and found[2]):
            values = list(group)
            if (batch := self._run(values)) is not None:
                batch = batch.movedim(0, axis)
                parts.append(batch if call.name == "stack" else batch.flatten(axis, axis + 1))
            else:
                parts += [one.unsqueeze(axis) if call.name == "stack" else one for one in map(self.tensor, values)]
        return torch.cat(parts, axis).contiguous()

    def make(self, call: Call) -> None:
        if call.name == "unbind":
            return
        if call.name in _JOINS and any(map(self._in_loop, call.operands)):
            returned = self._join(call)
        else:
            args, kwargs = mapped(call.arguments, Value, self.tensor)
            returned = call.function(*args, **kwargs)
        self._tensors |= zip(call.results, _tensors_in(returned), strict=True)

    def _moving(self, loop: Loop, call: Call, following: Call) -> tuple[Tensor, tuple[Any, ...], bool]:
        """Returns the slices of all turns, the rest of the index, and whether the turns go down."""
        index, later = (index_of(one.name, one.arguments[0]) for one in (call, following))
        moved = [at for at, part in enumerate(index) if type(part) in (int, slice) and part != later[at]]
        is_basic = all(type(part) in (int, slice) or part is None or part is Ellipsis for part in index)
        if len(moved) != 1 or not is_basic or call.operands[0] is not following.operands[0]:
            raise NotRolled("its turns move along several axes")
        [at] = moved
        whole = self.tensor(call.operands[0])
        is_slice = type(index[at]) is slice
        start, next_start = (one[at].start if is_slice else one[at] for one in (index, later))
        step = next_start - start
        width = index[at].stop - start if is_slice else 1
        if is_slice and min(start, start + step * (loop.turns - 1)) < 0:
            raise NotRolled("its slices count from the end")
        slices = _all_slices(whole, index_axes(index, whole.ndim)[at], start, step, width, loop.turns)
        return slices, (*index[:at], slice(None) if is_slice else 0, *index[at + 1 :]), step < 0

    def make_loop(self, loop: Loop, read_later: set[Value]) -> None:
        calls = self._tape.calls
        own: dict[Value, Tensor] = {}
        states: dict[Value, Tensor] = {}  # by what the first turn leaves
        writes = []

        def operand(value: Value, later: Value) -> Tensor:
            if value is later or value in own:
                return own[value] if value in own else self.tensor(value)
            if later.maker - value.maker == loop.period and later.place == value.place:
                if later.maker < loop.start:
                    raise NotRolled("it looks back by several turns")
                if later not in states:
                    states[later] = STATE(self.tensor(value))
                return states[later]
            if later.maker != value.maker:
                raise NotRolled("its turns take tensors from a list")
            whole, axis = self._unbound(value)
            step = later.place - value.place
            slices = _all_slices(whole, axis, value.place, step, 1, loop.turns).squeeze(axis + 1)
            return SLICE(slices.flip(0) if step < 0 else slices, 0, 0)  # type: ignore[no-any-return]

        for call, following in zip(
            calls[loop.start : loop.start + loop.period], calls[loop.start + loop.period :], strict=False
        ):
            given = iter(list(map(operand, call.operands, following.operands)))
            args, kwargs = mapped(call.arguments, Value, lambda _, given=given: next(given))  # type: ignore[misc]
            if call.places == following.places:
                if any(one.memory.maker < loop.start for one in call.written):
                    raise NotRolled("its turns write to one place")
                returned = call.function(*args, **kwargs)
            else:
                slices, index, goes_down = self._moving(loop, call, following)
                if call.name == INDEXING[1]:
                    target = slices[(slice(None), *index)]
                    source = ALL(args[2], list(target.shape))
                    writes.append((target, source, goes_down))
                    continue
                returned = SLICE(slices.flip(0) if goes_down else slices, 0, 0)[index]
            own |= zip(call.results, _tensors_in(returned), strict=True)

        self._mark_results(loop, own, read_later)
        for at, (left, state) in enumerate(states.items(), 1):
            KEEP(NEXT(state, own[left]), str(loop.turns) if at == len(states) else "")
        if not states:
            raise NotRolled("its turns hand nothing on")
        for target, source, goes_down in writes:
            target.copy_(source.flip(0) if goes_down else source)

    def _mark_results(self, loop: Loop, own: dict[Value, Tensor], read_later: set[Value]) -> None:
        for value in sorted(filter(loop.holds, read_later), key=lambda value: (value.maker, value.place)):
            turn, offset = divmod(value.maker - loop.start, loop.period)
            first = self._tape.calls[loop.start + offset].results[value.place]
            if (first.maker, first.place) in self._batches:
                continue
            if turn == loop.turns - 1:
                self._tensors[value] = LAST(own[first])
            else:
                self._batches[first.maker, first.place] = ALL(own[first], [loop.turns, *own[first].shape])


def _tensors_in(returned: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(returned) if isinstance(leaf, Tensor | Value)]


def replay(tape: Tape, loops: Sequence[Loop], inputs: Sequence[Tensor]) -> Any:
    state = _Replay(tape, loops, inputs)
    place = 0
    for loop in loops:
        for call in tape.calls[place : loop.start]:
            state.make(call)
        place = loop.end
        state.make_loop(
            loop, {one for call in tape.calls[place:] for one in call.operands}.union(_tensors_in(tape.returned))
        )
    for call in tape.calls[place:]:
        state.make(call)
    return pytree.tree_map_only(Value, state.tensor, tape.returned)
