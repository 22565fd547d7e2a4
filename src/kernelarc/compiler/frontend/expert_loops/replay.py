"""Makes a tape's calls again, with each loop as one pass. A loop is known by its writes to one tensor."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.lanes import Lanes
from kernelarc.compiler.frontend.expert_loops.recorder import Tape, is_joining
from kernelarc.compiler.frontend.expert_loops.rows import Rows, add_rows, put_rows
from kernelarc.compiler.frontend.expert_loops.tape import EXPANSIONS, Call, Memory, NotALoop, Value, called, mapped
from kernelarc.runtime.torch_compat.core import pytree

_MOST_PASSES = 16  # of one loop, which also runs over the choices or has several writes in its body


def _is_sink(call: Call) -> bool:
    """Whether it writes an iteration's rows into a tensor of a fixed size."""
    target = call.target
    if not (target and call.is_ragged):
        return False
    if target.axis is None or (call.name == "copy" and target.is_from("slice") and target.source.axis is None):
        return True
    while target.call.is_view or target.call.target:
        target = target.source
    if target.axis is None:
        raise NotALoop(f"it calls {call.name}_ on a span of a larger tensor")
    return False


def _loops(calls: Sequence[Call]) -> dict[Call, list[Call]]:
    """Returns the sinks of each loop, by its last. A call that needs the whole tensor ends a loop."""
    running: dict[Memory, list[Call]] = {}
    found = []
    for call in calls:
        if _is_sink(call):
            assert call.target
            if call.target.memory not in running:
                found.append(running.setdefault(call.target.memory, []))
            running[call.target.memory].append(call)
        elif not (call.is_ragged or call.is_view):
            for operand in call.operands:
                running.pop(operand.memory, None)
    return {sinks[-1]: sinks for sinks in found}


def _partitions(sinks: list[Call]) -> Iterator[list[list[Call]]]:
    yield [sinks]
    for passes in range(2, min(_MOST_PASSES, len(sinks) // 2) + 1):
        if len(sinks) % passes == 0:
            length = len(sinks) // passes
            yield [sinks[start : start + length] for start in range(0, len(sinks), length)]
            if all(_added_by(sink) for sink in sinks):  # then their order does not matter
                yield [sinks[start::passes] for start in range(passes)]


def _added_by(sink: Call) -> Any:
    """Returns what it adds to its target, or None if it overwrites."""
    arguments = sink.arguments
    if sink.name == "scatter_add" or (sink.name == "index_add" and arguments["alpha"] == 1):
        return sink.operands[-1]
    if sink.name != "index_put":
        return None
    total = arguments["values"]
    if arguments["accumulate"]:
        return total
    # `target[indices] += values`
    if total.is_from("add") and total.call.arguments["alpha"] == 1 and len(total.call.operands) == 2:
        for old, added in (total.call.operands, total.call.operands[::-1]):
            keys = [operand.key for operand in old.call.operands]
            if old.is_from("index") and keys == [operand.key for operand in sink.operands[:-1]]:
                return added
    return None


class _Replay:
    """A call of a fixed size is made when its result is needed, or just before its operand is overwritten."""

    def __init__(self, tape: Tape, tensors: Sequence[Tensor]) -> None:
        self._tape = tape
        self._results = {value.call: [tensor] for value, tensor in zip(tape.inputs, tensors, strict=True)}
        self._versions: dict[Memory, int] = {}
        self._lanes = Lanes(tape.answers, self._current, tensors[0].device)

    def run(self) -> Any:
        loops = _loops(self._tape.calls)
        if sum(len(sinks) == 1 for sinks in loops.values()) > _MOST_PASSES:  # each would go over all rows
            raise NotALoop("each of its iterations writes to another tensor")
        for call in self._tape.calls:
            if call in loops:
                self._run_loop(loops[call])
            elif is_joining(call):
                self._results[call] = [self._rows(call.operands).tensor.clone()]
            elif not call.is_ragged and (call.target or self._reads_what_changes(call)):
                self._results_of(call)
            if call.target and (call in loops or not call.is_ragged):
                self._versions[call.target.memory] = call.target.version + 1
        self._tape.answers.require_only_counts(self._lanes.spans)
        return pytree.tree_map_only(Value, self._current, self._tape.returned)

    def _reads_what_changes(self, call: Call) -> bool:
        return not call.is_view and any(operand.version != operand.memory.version for operand in call.operands)

    def _results_of(self, call: Call) -> list[Any]:
        if call not in self._results:
            if call.operator is None:
                return [call.arguments["constant"]]
            if call.target and _is_sink(call):
                return [self._tensor(call.target)]
            if call.is_ragged:
                raise NotALoop("a size that depends on the data outlasts its loop")
            arguments = mapped(lambda item: self._tensor(item) if isinstance(item, Value) else item, call.arguments)
            self._results[call] = _counted(arguments) if call.name == "bincount" else called(call.operator, arguments)
        return self._results[call]

    def _tensor(self, value: Value) -> Tensor:
        while value.call.target and value.call not in self._results and value.call.is_ragged:
            value = value.call.target  # without recursion, since a loop makes a long chain
        result: Tensor = self._results_of(value.call)[value.index]
        return result

    def _current(self, value: Value) -> Tensor:
        if value.version != self._versions.get(value.memory, 0):
            raise NotALoop("an iteration reads what another one writes")
        return self._tensor(value)

    def _rows(self, values: Sequence[Value]) -> Rows:
        found = self._lanes.value(values)
        if not isinstance(found, Rows):
            raise NotALoop("it writes something other than rows")
        return found

    def _run_loop(self, sinks: list[Call]) -> None:
        first_error = None
        for passes in _partitions(sinks):
            try:
                writes = [self._write_of(one) for one in passes]
            except NotALoop as error:
                first_error = first_error or error
                continue
            for write, *arguments in writes:
                write(*arguments)
            return
        assert first_error
        raise first_error

    def _write_of(self, sinks: list[Call]) -> tuple[Any, ...]:
        """Returns the function that makes these writes at once, and its arguments."""
        first = sinks[0]
        targets = [sink.operands[0] for sink in sinks]
        wholes = [target.source if first.name == "copy" else target for target in targets]
        added = [_added_by(sink) for sink in sinks]
        if len({(sink.operator, whole.place, one is None) for sink, whole, one in zip(sinks, wholes, added)}) > 1:  # noqa: B905
            raise NotALoop("its iterations write to different places")
        target = self._tensor(wholes[0])
        values = self._lanes.value(added if added[0] else [sink.operands[-1] for sink in sinks])
        if first.name == "copy":
            selection = self._lanes.span_of(targets)
            indices = [Rows(selection.places(), selection)]
        else:
            indices = self._indices(sinks)
        rows = indices[0]
        if isinstance(values, Rows) and values.axis == 0:
            indices = [*indices, values]
            values = values.tensor
        else:
            indices = [*indices, rows]
        is_uniform = all(one.selection.identity == rows.selection.identity for one in indices)
        if not (is_uniform and isinstance(values, Tensor)) or first.arguments.get("dim", 0) % target.ndim:
            raise NotALoop(f"its {first.name}_ does not write one selection of rows")
        indices.pop()
        shape = (len(rows.selection), *target.shape[len(indices) :])
        return add_rows if added[0] else put_rows, target, indices, values.expand(shape)

    def _indices(self, sinks: list[Call]) -> list[Rows]:
        name = sinks[0].name
        if name == "index_put":
            found = self._lanes.argument([sink.arguments["indices"] for sink in sinks])
        elif name == "index_copy" or (name == "index_add" and _added_by(sinks[0])):
            found = [self._rows([sink.arguments["index"] for sink in sinks])]
        elif name == "scatter_add":
            found = [self._rows_of_scatter([sink.arguments["index"] for sink in sinks], sinks[0].operands[0])]
        else:
            raise NotALoop(f"it writes its rows with {name}_")
        if not all(isinstance(index, Rows) and index.tensor.ndim == 1 for index in found):
            raise NotALoop(f"its {name}_ does not write whole rows")
        return list(found)

    def _rows_of_scatter(self, indices: list[Value], target: Value) -> Rows:
        """Its index must be a column that is expanded to whole rows."""
        first = indices[0]
        is_column = first.is_from(*EXPANSIONS) and first.axis == 0 and set(first.source.like.shape[1:]) == {1}
        if first.like.ndim > 1 and not (is_column and first.like.shape[1:] == target.like.shape[1:]):
            raise NotALoop("its scatter_add_ does not write whole rows")
        rows = self._rows(indices)
        return Rows(rows.tensor[(slice(None), *[0] * (first.like.ndim - 1))], rows.selection, digit=rows.digit)


def _counted(arguments: dict[str, Any]) -> list[Tensor]:
    """`bincount`, at a size that the host knows."""
    numbers = arguments["self"].long()
    bins = arguments["minlength"]
    counts = numbers.new_zeros(bins).index_add(0, numbers.clamp(max=bins - 1), (numbers < bins).to(torch.int64))
    return [counts]


def replay(tape: Tape, tensors: Sequence[Tensor]) -> Any:
    """Returns the reference's results for these input tensors, with no size that depends on their data."""
    return _Replay(tape, tensors).run()
