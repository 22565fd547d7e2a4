"""Joins the iterations of a loop. It takes one value of each, and goes back through their calls side by side."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.answers import UNIQUES, Answers
from kernelarc.compiler.frontend.expert_loops.masks import selection_of
from kernelarc.compiler.frontend.expert_loops.rows import (
    FirstRows,
    OwnPlaces,
    Rows,
    Selection,
    Stacked,
    coordinates,
    histogram,
)
from kernelarc.compiler.frontend.expert_loops.rules import Numbers, joined_call
from kernelarc.compiler.frontend.expert_loops.tape import OPEN_END, RAGGED, NotALoop, Value
from kernelarc.compiler.ir import aten

Joined = Rows | Stacked | FirstRows | OwnPlaces


class Lanes:
    def __init__(self, answers: Answers, current: Callable[[Value], Tensor], device: torch.device) -> None:
        """`current` gives a value of a fixed size, and raises if its memory has been written since."""
        self._answers = answers
        self._current = current
        self._device = device
        self._joined: dict[tuple[int, ...], Joined] = {}
        self._selections: dict[Hashable, Selection] = {}
        self._has_concatenated = False  # the iterations' rows, whose order only a capacity depends on
        self.spans: list[Value] = []  # the vectors that were found to hold the ends of spans, or their lengths

    def is_invariant(self, values: Sequence[Value]) -> bool:
        return not values[0].is_of_rows and all(value.key == values[0].key for value in values)

    def are_alike(self, values: Sequence[Value]) -> bool:
        operator = values[0].call.operator
        return operator is not None and all(one.call.operator is operator and not one.is_stale for one in values)

    def first_of_run(self, numbers: Sequence[Any]) -> int:
        first = numbers[0]
        if type(first) is not int or first < 0 or list(numbers) != list(range(first, first + len(numbers))):
            raise NotALoop("its iterations do not take the experts in turn")
        return first

    def whole(self, values: Sequence[Value]) -> Tensor:
        """Returns a value that all iterations share."""
        return self._current(values[0])

    def stacked(self, values: Sequence[Value]) -> Stacked:
        found = self.value(values)
        if not isinstance(found, Stacked | Tensor):
            raise NotALoop("it selects among the rows that it has selected")
        return found if isinstance(found, Stacked) else Stacked(found.expand(len(values), *found.shape))

    def value(self, values: Sequence[Value]) -> Joined | Tensor:
        if self.is_invariant(values):
            return self.whole(values)
        keys = tuple(value.key for value in values)
        if keys not in self._joined:
            self._joined[keys] = self._join(values)
        return self._joined[keys]

    def argument(self, items: Sequence[Any]) -> Any:
        """Returns one argument of the iterations' calls, for all of them."""
        first = items[0]
        if any(type(item) is not type(first) for item in items):
            raise NotALoop("its iterations make different calls")
        if isinstance(first, Value):
            return self.value(items)
        if isinstance(first, list):
            if any(len(item) != len(first) for item in items):
                raise NotALoop("its iterations make different calls")
            return [self.argument(column) for column in zip(*items, strict=True)]
        return first if all(item == first for item in items) else Numbers(tuple(items))

    def _join(self, values: Sequence[Value]) -> Joined:
        first = values[0]
        if all(value.call.operator is None for value in values):  # each expert has tensors of its own
            return Stacked(torch.stack(list(map(self._current, values))))
        distinct = {id(value.like): value for value in values}.values()
        if not self.are_alike(values) or len(set(map(_fixed_shape, distinct))) > 1:
            raise NotALoop("its iterations make different calls")
        if first.call.operator is aten.arange.default and first.axis == 0:
            return OwnPlaces()
        if first.call.operator is aten.where.default and first.source.axis is not None:
            return self._place_in_each_row(values)
        if self.are_first_rows(values) and first.source.axis is None and first.axis == 0:
            return FirstRows(self.stacked([value.source for value in values]).tensor)
        if first.call.operator is aten.where.default:
            masks = [value.source for value in values]
            selection = self._selection(tuple(mask.key for mask in masks), lambda: selection_of(masks, self))
            return coordinates(selection, masks[0].like.shape)[self.shared(values, lambda value: value.index)]
        if first.is_from("cat", "concat") and len(values) == 1 and first.call.arguments["dim"] == first.axis == 0:
            self._has_concatenated = True
            return self.value(first.call.operands)  # type: ignore[return-value]
        if first.call.operands and self.is_invariant([value.source for value in values]):
            if first.is_from("slice") and first.axis is not None:
                return self._spans(values)
            if first.is_from("select", "unbind", "chunk", "split", "slice"):
                return self._pieces(values)
        self.shared(values, lambda value: value.index)
        arguments = {
            name: self.argument([value.call.arguments[name] for value in values]) for name in first.call.arguments
        }
        if first.is_from("slice") and arguments["dim"] % first.like.ndim == first.axis:
            return self._limited(arguments)
        return joined_call(first, arguments, len(values))

    def _selection(self, key: Hashable, make: Callable[[], Selection]) -> Selection:
        if key not in self._selections:
            self._selections[key] = make()
        return self._selections[key]

    def _place_in_each_row(self, values: Sequence[Value]) -> Rows | OwnPlaces:
        """`where(chosen[tokens] == expert)`, which finds the choice by which each of an expert's tokens names it."""
        masks = [value.source for value in values]
        mask = self.value(masks)
        is_comparison = masks[0].is_from("eq") and masks[0].source.is_from("index", "index_select")
        if not (is_comparison and isinstance(mask, Rows) and (mask.axis, mask.tensor.ndim) == (0, 2)):
            raise NotALoop("it selects among the rows that it has selected")
        if self.shared(values, lambda value: value.index) == 0:
            return OwnPlaces()
        return Rows(mask.tensor.int().argmax(1), mask.selection)

    def _limited(self, arguments: dict[str, Any]) -> Rows:
        rows: Rows = arguments["self"]
        end = OPEN_END if arguments["end"] is None else arguments["end"]
        if arguments["start"] or arguments["step"] != 1 or not isinstance(end, int) or end < 0:
            raise NotALoop("it drops some of an iteration's first rows")
        if end >= OPEN_END:
            return rows
        if end >= RAGGED or self._has_concatenated:
            raise NotALoop("it keeps a number of rows that depends on the data")
        selection = self._selection((rows.selection.identity, end), lambda: rows.selection.limited(end))
        return dataclasses.replace(rows, selection=selection, columns=())

    def _pieces(self, values: Sequence[Value]) -> Stacked:
        """Each iteration takes the next piece of one tensor."""
        first = values[0]
        whole = self.whole([first.source])
        axis = self.shared(values, lambda value: value.call.arguments["dim"]) % whole.ndim
        if first.is_from("select", "unbind"):
            start = self.first_of_run([value.call.arguments.get("index", value.index) for value in values])
            return _stacked_along(_narrowed(whole, axis, start, len(values)), axis)
        size = first.like.shape[axis]
        starts = [value.call.arguments.get("start", value.index * size) or 0 for value in values]
        is_dense = all(value.call.arguments.get("step", 1) == 1 for value in values)
        if not is_dense or starts[0] < 0 or any(after - before != size for before, after in itertools.pairwise(starts)):
            raise NotALoop("its iterations do not take the experts in turn")
        return _stacked_along(_narrowed(whole, axis, starts[0], size * len(values)).unflatten(axis, (-1, size)), axis)

    def _spans(self, values: Sequence[Value]) -> Rows:
        """Each iteration takes the next rows of one tensor, as many as a vector on the device says."""
        return Rows(self.whole([values[0].source]), self.span_of(values), values[0].axis or 0)

    def are_first_rows(self, slices: Sequence[Value]) -> bool:
        """Whether each is `[:count]`, with the number of the rows that its iteration has selected."""
        if not all(one.is_from("slice") for one in slices):
            return False
        bounds = [one.call.arguments for one in slices]
        return all(not one["start"] and one["step"] == 1 and self._answers.is_a_size(one["end"] or 0) for one in bounds)

    def span_of(self, slices: Sequence[Value]) -> Selection:
        if any(one.call.arguments["step"] != 1 for one in slices):
            raise NotALoop("it skips rows")
        starts = [one.call.arguments["start"] or 0 for one in slices]
        ends = [one.call.arguments["end"] for one in slices]
        rows = slices[0].call.spanned
        key = (*starts, *ends, rows)
        if key not in self._selections:
            real_starts = None if starts == [0, *ends[:-1]] else self._on_the_device(starts)
            real_ends = self._on_the_device(ends)
            if real_ends is None and real_starts is not None:
                lengths = self._on_the_device([end - start for start, end in zip(starts, ends, strict=True)])
                real_ends = None if lengths is None else real_starts + lengths
            if real_ends is None or (real_starts is None and starts != [0, *ends[:-1]]):
                raise NotALoop("its slices do not follow a vector of counts or offsets")
            self._selections[key] = Selection.of_spans(real_starts, real_ends, rows, key)
        return self._selections[key]

    def _on_the_device(self, numbers: list[int]) -> Tensor | None:
        """Returns what these stand for: a run of a vector that was read, or of its running sums, perhaps from 0."""
        for vector, said in self._answers.vectors.items():
            for is_summed in (False, True):
                listed = [0, *(itertools.accumulate(said) if is_summed else said)]
                at = listed.index(numbers[0]) if numbers[0] in listed else len(listed)
                if listed[at : at + len(numbers)] != numbers:
                    continue
                self.spans.append(vector)
                real = self._real(vector).cumsum(0) if is_summed else self._real(vector)
                if at == 0:
                    return torch.cat([real.new_zeros(1), real[: len(numbers) - 1]])
                return _narrowed(real, 0, at - 1, len(numbers))
        return None

    def _real(self, vector: Value) -> Tensor:
        if vector.is_from(*UNIQUES):  # its counts
            return histogram(self._current(vector.source), self._answers.experts).to(self._device)
        return self._current(vector).to(self._device, torch.int64)

    def shared(self, values: Sequence[Value], part: Callable[[Value], int]) -> int:
        if any(part(value) != part(values[0]) for value in values):
            raise NotALoop("its iterations make different calls")
        return part(values[0])


def _stacked_along(tensor: Tensor, axis: int) -> Stacked:
    return Stacked(tensor.permute(axis, *(other for other in range(tensor.ndim) if other != axis)))


def _narrowed(tensor: Tensor, axis: int, start: int, length: int) -> Tensor:
    return tensor if length == tensor.shape[axis] else aten.slice.Tensor(tensor, axis, start, start + length)


def _fixed_shape(value: Value) -> tuple[Any, ...]:
    return *(min(size, RAGGED) for size in value.like.shape), value.like.dtype
