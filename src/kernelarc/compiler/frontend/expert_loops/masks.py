"""Finds, for each place of the iterations' masks, which iterations select it.

A mask mostly stems from a few indices for each place, through calls that leave its zeros as they are. Those indices
then bound the number of rows, which a tensor of a fixed size needs.
"""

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
_FACTORS = ("__and__", "bitwise_and", "logical_and", "mul")


class _Labels(NamedTuple):
    """Iteration `e` selects a place of the mask only if `e` is among the labels along the last axis there."""

    tensor: Tensor
    is_exact: bool = True  # it then does select it
    is_as_the_root_s: bool = True  # they are those of the mask's root, in the same order

    def changed(self, tensor: Tensor) -> "_Labels":
        return self._replace(tensor=tensor)


def _of_pointwise(value: Value, of_operand: Callable[[int], _Labels | None]) -> _Labels | None:
    """Of a call that gives zero wherever one of its operands is zero."""
    if value.is_from(*COPIES) or is_test_for_any(value):
        return of_operand(0)
    bound = value.call.arguments.get("other")
    is_above_zero = value.is_from("eq", "gt", "ge") and isinstance(bound, int | float) and bound > 0
    if not (is_above_zero or value.is_from(*_FACTORS)):
        return None
    places = [at for at, operand in enumerate(value.call.operands) if operand.like.shape == value.like.shape]
    found = next(filter(None, map(of_operand, places)), None)
    return found and found._replace(is_exact=False)


def _reduced_axes(value: Value) -> list[int]:
    """Of a summary that is zero if all of its terms are."""
    named = value.call.arguments.get("dim") if value.is_from(*COUNTS) else None
    listed = named if isinstance(named, list) else [named]
    return sorted(axis % value.source.like.ndim for axis in listed if axis is not None)


def _joined(labels: _Labels, axes: Sequence[int], shape: Sequence[int]) -> _Labels:
    """Returns the labels of a summary over these axes of a mask."""
    last = list(range(labels.tensor.ndim - 1 - len(axes), labels.tensor.ndim - 1))
    moved = labels.tensor.movedim(tuple(axes), tuple(last))
    return _Labels(moved.reshape(*shape, -1), labels.is_exact, labels.is_as_the_root_s and list(axes) == last)


def _of_view_or_summary(mask: Value, before: _Labels) -> _Labels | None:
    if mask.is_from("select"):
        axis = mask.call.arguments["dim"] % mask.source.like.ndim
        return _Labels(before.tensor.select(axis, mask.call.arguments["index"]), before.is_exact, False)
    if mask.is_from(*RESHAPES):
        return before.changed(before.tensor.reshape(*mask.like.shape, -1))
    axes = _reduced_axes(mask)
    return _joined(before, axes, mask.like.shape) if axes else None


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

    def of_iterations(self, masks: Sequence[Value]) -> _Labels | None:
        first = masks[0]
        if not (self._lanes.are_alike(masks) and first.call.operands) or self._lanes.is_invariant(masks):
            return None
        sources = [mask.source for mask in masks]
        if self._lanes.is_invariant(sources) and first.is_from("eq", "select", "unbind"):
            return self._of_shared(masks)
        if any(_numbers_of(mask) != _numbers_of(first) for mask in masks):
            return None
        if first.is_from("select", *RESHAPES, *COUNTS):
            found = self.of_iterations(sources)
            return found and _of_view_or_summary(first, found)
        return _of_pointwise(first, lambda at: self.of_iterations([mask.call.operands[at] for mask in masks]))

    def _of_shared(self, masks: Sequence[Value]) -> _Labels | None:
        """`indices == expert`, or a table's piece for the expert."""
        first = masks[0]
        shared = first.source
        if not first.is_from("eq"):
            start = self._lanes.first_of_run([mask.call.arguments.get("index", mask.index) for mask in masks])
            found = self._of_table(shared, first.call.arguments["dim"] % shared.like.ndim)
        elif type(first.call.arguments["other"]) is int and not shared.like.is_floating_point():
            start = self._lanes.first_of_run([mask.call.arguments["other"] for mask in masks])
            found = _Labels(self._lanes.whole([shared]).long().unsqueeze(-1))
        else:
            return None
        return found.changed(found.tensor - start) if found and start else found

    def _of_table(self, table: Value, axis: int) -> _Labels | None:
        """`table` has each iteration's mask along that axis, as a one-hot encoding has."""
        if not table.call.operands:
            return None
        before = table.source.like
        shape = [size for at, size in enumerate(table.like.shape) if at != axis]
        is_last = axis == table.like.ndim - 1
        if table.is_from("one_hot") and is_last:
            return _Labels(self._lanes.whole([table.source]).unsqueeze(-1))
        if table.is_from("eq") and len(table.call.operands) == 2 and is_last:
            return self._of_comparison(table)
        if table.is_from("scatter", "scatter_add") and table.source.is_from(*ZEROS):
            return self._of_scatter(table, axis)
        if table.is_from(*RESHAPES) and is_last and before.shape[-1:] == table.like.shape[-1:]:
            found = self._of_table(table.source, before.ndim - 1)
            return found and found.changed(found.tensor.reshape(*shape, -1))
        if order := _order_of(table):
            found = self._of_table(table.source, order[axis])
            kept = [at - (at > order[axis]) for at in order if at != order[axis]]
            return found and found.changed(found.tensor.permute(*kept, len(kept)))
        if (axes := _reduced_axes(table)) and before.ndim == table.like.ndim + len(axes):
            own = [at for at in range(before.ndim) if at not in axes][axis]
            found = self._of_table(table.source, own)
            return found and _joined(found, [at - (at > own) for at in axes], shape)
        return _of_pointwise(table, lambda at: self._of_table(table.call.operands[at], axis))

    def _of_comparison(self, table: Value) -> _Labels | None:
        """`indices[..., None] == arange(experts)`."""
        indices, experts = table.call.operands
        is_range = experts.call.operator is aten.arange.default and experts.is_from("arange")
        if not is_range or indices.like.is_floating_point() or indices.like.shape != (*table.like.shape[:-1], 1):
            return None
        return _Labels(self._lanes.whole([indices]).long())

    def _of_scatter(self, table: Value, axis: int) -> _Labels | None:
        index = table.call.arguments["index"]
        shapes = [[size for at, size in enumerate(one.like.shape) if at != axis] for one in (table, index)]
        if table.call.arguments["dim"] % table.like.ndim != axis or shapes[0] != shapes[1]:
            return None
        return _Labels(self._lanes.whole([index]).long().movedim(axis, -1), is_exact=False)


def _numbers_of(value: Value) -> list[object]:
    return [item for item in value.call.arguments.values() if not isinstance(item, Value)]


def _without_repeats(labels: Tensor) -> Tensor:
    """A token that names an expert twice is still selected once."""
    places = torch.arange(labels.shape[-1], device=labels.device)
    is_repeat = ((labels.unsqueeze(-1) == labels.unsqueeze(-2)) & (places < places.unsqueeze(-1))).any(-1)
    return labels.masked_fill(is_repeat, -1)


def selection_of(masks: Sequence[Value], lanes: "Lanes") -> Selection:
    """Its rows lie in the order of the masks' places."""
    count = len(masks)
    keys = tuple(mask.key for mask in masks)
    found = _Masks(lanes).of_iterations(masks)
    if found is None:
        if count * math.prod(masks[0].like.shape) > _MOST_DENSE_ROWS:
            raise NotALoop("its masks may select too many rows")
        table = lanes.stacked(masks).tensor.movedim(0, -1)
        owners = torch.where(table != 0, torch.arange(count, device=table.device), -1)
        return Selection(owners.reshape(-1), count, keys)
    labels = found.tensor if found.tensor.shape[-1] == 1 else _without_repeats(found.tensor)
    is_dropped = (labels < 0) | (labels >= count)
    if not found.is_exact:
        table = lanes.stacked(masks).tensor.movedim(0, -1)
        is_dropped = is_dropped | (table.gather(-1, labels.clamp(0, count - 1)) == 0)
    # Two masks with one root, such as those of an expert's tokens and of its pairs, may then be used together.
    is_shared = found.is_exact and found.is_as_the_root_s
    identity = ("root", *(root_of(mask).key for mask in masks)) if is_shared else keys
    return Selection(labels.masked_fill(is_dropped, -1).reshape(-1), count, identity)
