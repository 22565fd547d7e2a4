"""Makes a tape's calls again, with each loop as one pass. A loop is known by its writes to one tensor."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.lanes import Lanes
from kernelarc.compiler.frontend.expert_loops.recorder import Tape
from kernelarc.compiler.frontend.expert_loops.rows import Rows, histogram
from kernelarc.compiler.frontend.expert_loops.tape import (
    ZEROS,
    Call,
    Memory,
    NotALoop,
    Value,
    called,
    is_ragged,
    items_in,
    mapped,
)
from kernelarc.compiler.frontend.expert_loops.writes import Writes, added_by, is_sink
from kernelarc.runtime.torch_compat.core import pytree

_MOST_PASSES = 16  # of one loop, which also runs over the choices or has several writes in its body
_ESCAPES = "a count that depends on the data outlasts its loop"


def _loops(calls: Sequence[Call]) -> dict[Call, list[Call]]:
    """Returns the sinks of each loop, by its last. A call that needs the whole tensor ends a loop."""
    running: dict[Memory, list[Call]] = {}
    found = []
    for call in calls:
        if call.target and is_sink(call):
            if call.target.memory not in running:
                found.append(running.setdefault(call.target.memory, []))
            running[call.target.memory].append(call)
        elif not (call.is_ragged or call.is_view):
            for operand in call.operands:
                running.pop(operand.memory, None)
    if sum(len(sinks) == 1 for sinks in found) > _MOST_PASSES:  # each would go over all rows
        raise NotALoop("each of its iterations writes to another tensor")
    return {sinks[-1]: sinks for sinks in found}


def _partitions(sinks: list[Call]) -> Iterator[list[list[Call]]]:
    yield [sinks]
    for passes in range(2, min(_MOST_PASSES, len(sinks) // 2) + 1):
        if len(sinks) % passes == 0:
            length = len(sinks) // passes
            yield [sinks[start : start + length] for start in range(0, len(sinks), length)]
            if all(map(added_by, sinks)):  # then their order does not matter
                yield [sinks[start::passes] for start in range(passes)]


class _Replay:
    """A call of a fixed size is made when its result is needed, or just before its operand is overwritten."""

    def __init__(self, tape: Tape, tensors: Sequence[Tensor]) -> None:
        self._tape = tape
        self._results = {value.call: [tensor] for value, tensor in zip(tape.inputs, tensors, strict=True)}
        self._places = {call: place for place, call in enumerate(tape.calls)}
        self._versions: dict[Memory, int] = {}
        self._lanes = Lanes(tape.answers, self._current, tensors[0].device)
        self._writes = Writes(self._lanes, self)

    def run(self) -> Any:
        loops = _loops(self._tape.calls)
        for call in self._tape.calls:
            if call in loops:
                self._run_loop(loops[call])
            elif call.is_joining:
                self._join(call)
            elif not call.is_ragged and (call.target or _reads_what_changes(call)):
                self._make(call)
            if call.target and (call in loops or not call.is_ragged):
                self._versions[call.target.memory] = call.target.version + 1
        self._tape.answers.require_only_counts(self._lanes.spans)
        if any(map(is_ragged, pytree.tree_leaves(self._tape.returned))):
            raise NotALoop(_ESCAPES)
        return pytree.tree_map_only(Value, self._current, self._tape.returned)

    def tensor(self, value: Value) -> Tensor:
        value = _before_sinks(value)
        self._make(value.call)
        result: Tensor = self._results[value.call][value.index]
        return result

    def add(self, value: Value, addend: Tensor) -> None:
        """Zeros that nothing has needed yet are never made."""
        if value.is_from(*ZEROS) and value.call not in self._results and value.like.is_contiguous():
            self._results[value.call] = [addend.to(value.like.dtype).contiguous()]
        else:
            self.tensor(value).add_(addend.to(value.like.dtype))

    def _make(self, call: Call) -> None:
        """Makes the calls that it still needs too, in the reference's order."""
        missing = set()
        waiting = [call]
        while waiting:
            needed = waiting.pop()
            if needed not in self._results and needed not in missing:
                missing.add(needed)
                waiting += [_before_sinks(operand).call for operand in needed.operands]
        for needed in sorted(missing, key=lambda one: self._places.get(one, -1)):
            self._call(needed)

    def _call(self, call: Call) -> None:
        if call.operator is None:
            self._results[call] = [call.arguments["constant"]]
            return
        if any(map(is_ragged, items_in(call.arguments))):
            raise NotALoop(_ESCAPES)
        arguments = mapped(lambda item: self.tensor(item) if isinstance(item, Value) else item, call.arguments)
        if call.name == "bincount":
            self._results[call] = [histogram(arguments["self"], arguments["minlength"] or self._tape.answers.experts)]
        else:
            self._results[call] = called(call.operator, arguments)

    def _current(self, value: Value) -> Tensor:
        if value.version != self._versions.get(value.memory, 0):
            raise NotALoop("an iteration reads what another one writes")
        return self.tensor(value)

    def _join(self, call: Call) -> None:
        rows = self._lanes.value(call.operands)
        assert isinstance(rows, Rows)
        self._results[call] = [rows.tensor.clone(memory_format=torch.contiguous_format)]

    def _run_loop(self, sinks: list[Call]) -> None:
        errors = []
        for passes in _partitions(sinks):
            try:
                writes = list(map(self._writes.joined, passes))
            except NotALoop as error:
                errors.append(error)
                continue
            for write in writes:
                write()
            return
        raise errors[0]


def _before_sinks(value: Value) -> Value:
    """A sink's result is its target."""
    while value.call.target and value.call.is_ragged:
        value = value.call.target
    if value.is_of_rows:
        raise NotALoop(_ESCAPES)
    return value


def _reads_what_changes(call: Call) -> bool:
    return not call.is_view and any(operand.version != operand.memory.version for operand in call.operands)


def replay(tape: Tape, tensors: Sequence[Tensor]) -> Any:
    """Returns the reference's results for these input tensors, with no size that depends on their data."""
    return _Replay(tape, tensors).run()
