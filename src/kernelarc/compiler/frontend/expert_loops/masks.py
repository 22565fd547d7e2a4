"""Finds, for each place of the iterations' masks, which iterations select it."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.rows import Selection
from kernelarc.compiler.frontend.expert_loops.tape import (
    COPIES,
    COUNTS,
    RESHAPES,
    ZEROS,
    NotALoop,
    Value,
    is_test_for_any,
    root_of,
)
from kernelarc.compiler.ir import aten

if TYPE_CHECKING:
    from kernelarc.compiler.frontend.expert_loops.lanes import Lanes

_MOST_DENSE_ROWS = 1 << 18  # if every iteration may select every place
_ANDS = ("__and__", "bitwise_and", "logical_and")
Test = Callable[[Tensor], Tensor]


class _Labels(NamedTuple):
    """Iteration `e` selects a place of the mask if `e` is among the labels along the last axis there."""

    tensor: Tensor
    is_reordered: bool = False  # they do not lie as those of the mask's root do


def _is_not_zero(numbers: Tensor) -> Tensor:
    return numbers != 0


def _is_one(numbers: Tensor) -> Tensor:
    return numbers == 1


def _test_before(copy: Value, test: Test) -> Test:
    return _is_not_zero if copy.like.dtype == torch.bool else test


def _test_of(comparison: Value) -> Test:
    return _is_not_zero if comparison.is_from("ne", "not_equal") else lambda numbers: numbers > 0


def _keeps_zeros(value: Value) -> bool:
    """Whether it is a copy that has zeros just where its source has."""
    if not value.is_from(*COPIES):
        return False
    before = value.source.like.dtype
    return value.like.dtype in (torch.bool, before) or before == torch.bool or value.source.is_from("one_hot")


def _reduced_axes(value: Value, test: Test) -> list[int] | None:
    """Of a summary that is zero just if all of its terms are."""
    if not value.is_from(*COUNTS) or value.call.arguments.get("dim") in (None, []) or test is _is_one:
        return None
    if value.source.like.is_floating_point() and not value.is_from("any"):
        return None
    named = value.call.arguments["dim"]
    return sorted(axis % value.source.like.ndim for axis in (named if isinstance(named, list) else [named]))


def _joined(labels: _Labels, axes: Sequence[int], shape: Sequence[int]) -> _Labels:
    """Returns the labels of a summary over these axes of a mask."""
    last = list(range(labels.tensor.ndim - 1 - len(axes), labels.tensor.ndim - 1))
    moved = labels.tensor.movedim(tuple(axes), tuple(last))
    return _Labels(moved.reshape(*shape, -1), labels.is_reordered or list(axes) != last)


def _order_of(value: Value) -> list[int] | None:
    """Of a transposition."""
    arguments = value.call.arguments
    order = list(range(value.like.ndim))
    if value.is_from("permute"):
        return [order[axis] for axis in arguments["dims"]]
    if value.is_from("t", "numpy_T"):
        return order[::-1]
    if value.is_from("transpose"):
        order[arguments["dim0"]], order[arguments["dim1"]] = order[arguments["dim1"]], order[arguments["dim0"]]
        return order
    return None


class _Masks:
    def __init__(self, lanes: "Lanes") -> None:
        self._lanes = lanes

    def of_iterations(self, masks: Sequence[Value], test: Test = _is_not_zero) -> _Labels | None:
        first = masks[0]
        if not self._lanes.are_alike(masks) or self._lanes.is_invariant(masks):
            return None
        sources = [mask.source for mask in masks]
        other = first.call.arguments.get("other")
        if first.is_from("eq") and type(other) is int and self._lanes.is_invariant(sources):
            start = self._lanes.first_of_run([mask.call.arguments["other"] for mask in masks])
            indices = self._lanes.whole(sources)
            return None if indices.is_floating_point() else _Labels((indices.long() - start).unsqueeze(-1))
        if first.is_from("select", "unbind") and self._lanes.is_invariant(sources):
            start = self._lanes.first_of_run([mask.call.arguments.get("index", mask.index) for mask in masks])
            found = self._of_table(sources[0], first.call.arguments["dim"] % sources[0].like.ndim, test)
            return None if found is None else _Labels(found.tensor - start)
        if first.is_from(*_ANDS) and len(first.call.operands) == 2:
            return self._of_both(masks)
        if _keeps_zeros(first):
            return self.of_iterations(sources, _test_before(first, test))
        if first.is_from("eq") and all(mask.call.arguments["other"] == 1 for mask in masks):
            return self.of_iterations(sources, _is_one)
        if first.is_from("select") and (found := self.of_iterations(sources, test)):
            axis = first.call.arguments["dim"] % sources[0].like.ndim
            index = self._lanes.shared(masks, lambda mask: mask.call.arguments["index"])
            return found._replace(tensor=found.tensor.select(axis, index))
        if is_test_for_any(first):
            return self.of_iterations(sources, _test_of(first))
        if first.is_from(*RESHAPES) and (found := self.of_iterations(sources, test)):
            return found._replace(tensor=found.tensor.reshape(*first.like.shape, -1))
        if (axes := _reduced_axes(first, test)) and (found := self.of_iterations(sources)):
            return _joined(found, axes, first.like.shape)
        return None

    def _of_both(self, masks: Sequence[Value]) -> _Labels | None:
        """One operand gives the labels, and the other drops some of them."""
        for own in (0, 1):
            found = self.of_iterations([mask.call.operands[own] for mask in masks])
            if found and found.tensor.shape[:-1] == masks[0].like.shape:
                others = self._lanes.stacked([mask.call.operands[1 - own] for mask in masks])
                table = others.of_rank(masks[0].like.ndim).expand(len(masks), *masks[0].like.shape).movedim(0, -1)
                is_kept = table.gather(-1, found.tensor.clamp(0, len(masks) - 1)).bool()
                return found._replace(tensor=torch.where(is_kept, found.tensor, -1))
        return None

    def _of_table(self, table: Value, axis: int, test: Test) -> _Labels | None:
        """`table` has each iteration's mask along that axis, as a one-hot encoding has."""
        shape = [size for at, size in enumerate(table.like.shape) if at != axis]
        if table.is_from("one_hot") and axis == table.like.ndim - 1:
            return _Labels(self._lanes.whole([table.source]).unsqueeze(-1))
        if table.is_from("eq") and len(table.call.operands) == 2 and axis == table.like.ndim - 1:
            return self._of_comparison(table)
        if table.is_from("scatter") and table.source.is_from(*ZEROS):
            return self._of_scatter(table, axis, test)
        if _keeps_zeros(table):
            return self._of_table(table.source, axis, _test_before(table, test))
        if is_test_for_any(table):
            return self._of_table(table.source, axis, _test_of(table))
        if (order := _order_of(table)) and (found := self._of_table(table.source, order[axis], test)):
            kept = [at - (at > order[axis]) for at in order if at != order[axis]]
            return _Labels(found.tensor.permute(*kept, len(kept)))
        if (axes := _reduced_axes(table, test)) and table.source.like.ndim == table.like.ndim + len(axes):
            before = [at for at in range(table.source.like.ndim) if at not in axes][axis]
            found = self._of_table(table.source, before, _is_not_zero)
            return found and _joined(found, [at - (at > before) for at in axes], shape)
        return None

    def _of_comparison(self, table: Value) -> _Labels | None:
        """`indices[..., None] == arange(experts)`."""
        indices, experts = table.call.operands
        is_range = experts.call.operator is aten.arange.default and experts.is_from("arange")
        if not is_range or indices.like.is_floating_point() or indices.like.shape != (*table.like.shape[:-1], 1):
            return None
        return _Labels(self._lanes.whole([indices]).long())

    def _of_scatter(self, table: Value, axis: int, test: Test) -> _Labels | None:
        index = table.call.arguments["index"]
        shapes = [[size for at, size in enumerate(one.like.shape) if at != axis] for one in (table, index)]
        if table.call.arguments["dim"] % table.like.ndim != axis or shapes[0] != shapes[1]:
            return None
        labels = self._lanes.whole([index])
        is_set = test(self._lanes.whole([table]).gather(axis, labels))
        return _Labels(torch.where(is_set, labels, -1).movedim(axis, -1))


def _without_repeats(labels: Tensor) -> Tensor:
    """A token that names an expert twice is still selected once."""
    places = torch.arange(labels.shape[-1], device=labels.device)
    is_repeat = ((labels.unsqueeze(-1) == labels.unsqueeze(-2)) & (places < places.unsqueeze(-1))).any(-1)
    return labels.masked_fill(is_repeat, -1)


def selection_of(masks: Sequence[Value], lanes: "Lanes") -> Selection:
    """Its rows lie in the order of the masks' places."""
    count = len(masks)
    keys = tuple(mask.key for mask in masks)
    if found := _Masks(lanes).of_iterations(masks):
        labels = found.tensor if found.tensor.shape[-1] == 1 else _without_repeats(found.tensor)
        owners = labels.masked_fill((labels < 0) | (labels >= count), -1).reshape(-1)
        roots = tuple(root_of(mask).key for mask in masks)
        return Selection(owners, count, keys if found.is_reordered else roots)
    if count * math.prod(masks[0].like.shape) > _MOST_DENSE_ROWS:
        raise NotALoop("its masks may select too many rows")
    table = lanes.stacked(masks).tensor.movedim(0, -1)
    owners = torch.where(table != 0, torch.arange(count, device=table.device), -1)
    return Selection(owners.reshape(-1), count, ("dense", keys))
