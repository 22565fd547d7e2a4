"""The writes of all of a loop's iterations as one."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.lanes import Lanes
from kernelarc.compiler.frontend.expert_loops.rows import Rows, Stacked, flat_index
from kernelarc.compiler.frontend.expert_loops.tape import EXPANSIONS, ZEROS, Call, NotALoop, Value


class Memories(Protocol):
    def tensor(self, value: Value) -> Tensor: ...

    def add(self, value: Value, addend: Tensor) -> None: ...


def is_sink(call: Call) -> bool:
    """Whether it writes something of an iteration's rows into a tensor of a fixed size."""
    target = call.target
    if not (target and call.is_ragged):
        return False
    while target.call.is_view or target.call.target:
        target = target.source
        if not target.is_of_rows:
            return True
    return not target.is_of_rows


def added_by(sink: Call) -> Value | None:
    """Returns what it adds to its target, or None if it does something else."""
    arguments = sink.arguments
    last = sink.operands[-1]
    is_sum = sink.name in ("scatter_add", "index_add", "add") or arguments.get("accumulate")
    if is_sum or (arguments.get("reduce") == "sum" and arguments["include_self"]):
        return last if arguments.get("alpha", 1) == 1 else None
    if not (last.is_from("add") and last.call.arguments["alpha"] == 1 and len(last.call.operands) == 2):
        return None
    # `target[indices] = target[indices] + values`
    *written, _ = sink.operands
    for old, added in (last.call.operands, last.call.operands[::-1]):
        read = old.call.operands if sink.name == "index_put" and old.is_from("index") else [old]
        if sink.name in ("index_put", "copy") and [one.key for one in read] == [one.key for one in written]:
            return added
    return None


class Writes:
    def __init__(self, lanes: Lanes, memories: Memories) -> None:
        self._lanes = lanes
        self._memories = memories

    def joined(self, sinks: Sequence[Call]) -> Callable[[], None]:
        """Returns the function that makes them. All that can be refused is refused before."""
        first = sinks[0]
        added = [added_by(sink) for sink in sinks]
        adds = added[0] is not None
        if any(sink.operator is not first.operator or (one is not None) != adds for sink, one in zip(sinks, added)):  # noqa: B905
            raise NotALoop("its iterations make different calls")
        targets = [sink.operands[0] for sink in sinks]
        values = self._lanes.value([one or sink.operands[-1] for sink, one in zip(sinks, added, strict=True)])
        if first.name in ("copy", "add") and (adds or first.name == "copy"):
            return self._to_pieces(targets, values, adds)
        return self._to_rows(targets, self._indices(sinks, adds), values, adds)

    def _to_pieces(self, pieces: Sequence[Value], values: Any, adds: bool) -> Callable[[], None]:
        """Each iteration writes to a view of its own."""
        if not self._lanes.are_alike(pieces) or not pieces[0].is_from("slice", "select"):
            raise NotALoop("its iterations write to one place")
        wholes = [piece.source for piece in pieces]
        if pieces[0].call.arguments["dim"] != 0:
            raise NotALoop("it writes columns")
        if pieces[0].is_from("select") and isinstance(values, Stacked):
            return self._to_experts(pieces, values, adds)
        if self._lanes.are_first_rows(pieces) and isinstance(values, Rows) and wholes[0].is_from("select"):
            start = self._first_expert(wholes)
            selection = values.selection
            indices = [Rows(selection.owners + start, selection), Rows(selection.ranks, selection)]
            return self._to_rows([whole.source for whole in wholes], indices, values, adds)
        if pieces[0].axis is None:
            raise NotALoop("its iterations write to one place")
        selection = self._lanes.span_of(pieces)
        return self._to_rows(wholes, [Rows(selection.places(), selection)], values, adds)

    def _first_expert(self, pieces: Sequence[Value]) -> int:
        if any(not piece.is_from("select") or piece.call.arguments["dim"] != 0 for piece in pieces):
            raise NotALoop("its iterations write to different places")
        return self._lanes.first_of_run([piece.call.arguments["index"] for piece in pieces])

    def _to_experts(self, pieces: Sequence[Value], sums: Stacked, adds: bool) -> Callable[[], None]:
        """Of sums over rows, which are zero for an empty expert. Skipping one is then like writing them to zeros."""
        whole = _one_place([piece.source for piece in pieces])
        start = self._first_expert(pieces)
        if not (adds or (whole.is_from(*ZEROS) and whole.version == 0)):
            raise NotALoop("it overwrites something for each expert that has rows")
        addend = sums.of_rank(pieces[0].like.ndim).expand(len(pieces), *pieces[0].like.shape)
        if len(pieces) < len(whole.like):
            after = len(whole.like) - start - len(pieces)
            addend = torch.nn.functional.pad(addend, [0, 0] * (addend.ndim - 1) + [start, after])
        return functools.partial(self._memories.add, whole, addend)

    def _to_rows(self, targets: Sequence[Value], indices: list[Rows], values: Any, adds: bool) -> Callable[[], None]:
        target = _one_place(targets)
        selection = indices[0].selection
        ragged = list(indices)
        if isinstance(values, Rows) and values.axis == 0:
            ragged.append(values)
            values = values.tensor
        if not isinstance(values, Tensor) or any(one.selection.identity != selection.identity for one in ragged):
            raise NotALoop("it does not write one selection of rows")
        sizes = target.like.shape[: len(indices)]
        values = values.expand(len(selection), *target.like.shape[len(indices) :])
        return functools.partial(self._add_rows if adds else self._put_rows, target, flat_index(indices, sizes), values)

    def _add_rows(self, target: Value, index: Rows, values: Tensor) -> None:
        values = torch.where(index.selection.is_owned(values.ndim), values, 0)
        count = _count_of_rows(target, values)
        if index.digit and index.digit.size == count:
            total = values.reshape(-1, count, index.digit.inner, *values.shape[1:]).sum((0, 2))
        else:  # in FP32, whose atomics are also the quickest
            wide = values.float() if values.is_floating_point() and values.itemsize < 4 else values
            total = wide.new_zeros((count, *values.shape[1:])).index_add(0, _spread(index, count), wide)
        self._memories.add(target, total.reshape(target.like.shape))

    def _put_rows(self, target: Value, index: Rows, values: Tensor) -> None:
        """A later iteration overwrites an earlier one. Each row of the target gathers what it is left with."""
        selection = index.selection
        count = _count_of_rows(target, values)
        claims = selection.owners.long() * len(selection) + selection.places()  # negative without an owner
        winners = claims.new_full((count,), -1).scatter_reduce(0, _spread(index, count), claims, "amax")
        tensor = self._memories.tensor(target)
        leading = tensor.shape[: tensor.ndim - values.ndim + 1]
        is_written = (winners >= 0).reshape(*leading, *[1] * (values.ndim - 1))
        rows = values[winners % len(selection)].reshape(tensor.shape)
        tensor.copy_(torch.where(is_written, rows.to(tensor.dtype), tensor))

    def _indices(self, sinks: Sequence[Call], adds: bool) -> list[Rows]:
        first = sinks[0]
        if first.arguments.get("dim", 0) % first.operands[0].like.ndim:
            raise NotALoop("it writes columns")
        if first.name == "index_put":
            found = self._lanes.argument([sink.arguments["indices"] for sink in sinks])
        elif first.name == "index_copy" or (first.name == "index_add" and adds):
            found = [self._lanes.value([sink.arguments["index"] for sink in sinks])]
        elif first.name in ("scatter_add", "scatter_reduce") and adds:
            found = [self._rows_of_scatter([sink.arguments["index"] for sink in sinks], first.operands[0])]
        else:
            raise NotALoop(f"it writes its rows with {first.name}_")
        if not all(isinstance(index, Rows) and index.tensor.ndim == 1 for index in found):
            raise NotALoop(f"its {first.name}_ does not write whole rows")
        return list(found)

    def _rows_of_scatter(self, indices: list[Value], target: Value) -> Rows:
        """Its index must be a column that is repeated along whole rows."""
        first = indices[0]
        rows = self._lanes.value(indices)
        is_column = first.is_from(*EXPANSIONS, "repeat") and set(first.source.like.shape[1:]) == {1}
        is_whole = first.like.ndim == 1 or (is_column and first.like.shape[1:] == target.like.shape[1:])
        if not (isinstance(rows, Rows) and rows.axis == 0 and is_whole):
            raise NotALoop("its scatter does not write whole rows")
        column = rows.tensor
        while column.ndim > 1:
            column = column[:, 0]
        return Rows(column, rows.selection, digit=rows.digit)


def _one_place(targets: Sequence[Value]) -> Value:
    if any(target.place != targets[0].place for target in targets) or targets[0].axis is not None:
        raise NotALoop("its iterations write to different places")
    return targets[0]


def _count_of_rows(target: Value, values: Tensor) -> int:
    return math.prod(target.like.shape[: target.like.ndim - values.ndim + 1])


def _spread(index: Rows, count: int) -> Tensor:
    """Rows without an owner go to different places, or their atomics would queue."""
    return torch.where(index.selection.is_owned(), index.tensor, index.selection.places()) % count
