"""One turn of a recurrence as work on tiles [rows, lanes], which is how kernels/scan/recurrence.py takes it.

Axes that calls line up with each other are one `Axis`. Those of the states that nothing sums are independent: one
becomes the lanes, and the others the batch. A value may have one further axis, its rows.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import value
from kernelarc.compiler.patterns.labels import Labelled, Labels, is_contraction, is_view, labelled
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.patterns.recurrences import Key, Recurrence, key_of
from kernelarc.compiler.patterns.turns import Turns, operands_of
from kernelarc.kernels.scan.recurrence import MOST_MATRIX_ROWS, MOST_ROWS
from kernelarc.kernels.scan.scan_tiles import SMALLEST_TILE


class Unsuited(Exception):
    pass


@dataclass(eq=False)
class Axis:
    size: int
    same: "Axis | None" = None

    @property
    def root(self) -> "Axis":
        return self.same.root if self.same else self


Axes = tuple[Axis | None, ...]  # of a tensor. None where its size is 1


class Operand(NamedTuple):
    turns: Turns
    axes: Axes
    matrix: tuple[Axis, Axis] | None = None  # its rows and its terms, which stand for themselves alone in `axes`


class Call(NamedTuple):
    node: Node  # of the second turn, since the first may find its state in another type
    operands: list[Operand]
    summed: Axis | None


@dataclass
class Step:
    axes: dict[Key, Axes] = field(default_factory=dict)  # of the states and the calls
    calls: dict[Key, Call] = field(default_factory=dict)
    batch: list[Axis] = field(default_factory=list)
    lanes: Axis | None = None

    def rows_among(self, axes: Axes) -> list[Axis]:
        return [axis for axis in axes if axis and axis is not self.lanes and axis not in self.batch]

    def layout(self, axes: Axes) -> Axes:
        """Returns the axes with which the kernel takes or gives such a value."""
        return (*self.batch, next(iter(self.rows_among(axes)), None), self.lanes)


def _new_axes(node: Node) -> Axes:
    return tuple(Axis(size) if size > 1 else None for size in value(node).shape)


def _join(one: Axis | None, other: Axis | None) -> None:
    if one and other and one.root is not other.root:
        one.root.same = other.root


def _roots(axes: Axes) -> Axes:
    return tuple(axis and axis.root for axis in axes)


def _line_up(call: Labelled, given: Sequence[Axes], result: Axes) -> dict[Hashable, Axis]:
    known: dict[Hashable, Axis] = {}
    for labels, axes in [(call.result, result), *zip((labels for _, labels in call.operands), given, strict=True)]:
        for label, axis in zip(labels, axes, strict=True):
            if axis:
                _join(axis, known.setdefault(label, axis))
    return known


def _check_states(found: Recurrence) -> None:
    for key, entering in found.entering.items():
        first, later = map(value, entering[:2])
        fits = first.shape == later.shape and torch.promote_types(first.dtype, later.dtype) == later.dtype
        is_even = all((value(one).shape, value(one).dtype) == (later.shape, later.dtype) for one in found.leaving[key])
        if not (fits and is_even and later.dtype in DTYPES):
            raise Unsuited


def _as_matrix(step: Step, operand: Operand, labels: Labels, call: Labelled) -> Operand:
    """The rows and the terms of a square matrix may be one axis to the states, so it gets two of its own."""
    own = {label: axis for label, axis in zip(labels, operand.axes, strict=True) if step.rows_among((axis,))}
    [term] = call.summed
    if len(own) != 2 or term not in own:
        raise Unsuited
    apart = {label: Axis(axis.size) for label, axis in own.items() if axis}
    if not all(SMALLEST_TILE <= axis.size <= MOST_MATRIX_ROWS for axis in apart.values()):
        raise Unsuited
    [rows] = (axis for label, axis in apart.items() if label != term)
    axes = tuple(apart.get(label, axis) for label, axis in zip(labels, operand.axes, strict=True))
    return Operand(operand.turns, axes, (rows, apart[term]))


def _with_matrices(step: Step, found: Recurrence, call: Call) -> Call:
    form = labelled(call.node)
    assert form
    given = list(call.operands)
    for at, operand in enumerate(given):
        if len(step.rows_among(operand.axes)) < 2:
            continue
        if len(given) != 2 or not call.summed or found.is_carried(operand.turns):
            raise Unsuited
        if step.rows_among(given[1 - at].axes) != [call.summed]:
            raise Unsuited
        given[at] = _as_matrix(step, operand, form.operands[at][1], form)
    has_other_rows = any(step.rows_among(operand.axes) not in ([], [call.summed]) for operand in given)
    if call.summed and has_other_rows and not any(operand.matrix for operand in given):
        raise Unsuited
    return call._replace(operands=given)


def _choose_lanes(step: Step) -> None:
    """The last that fills a warp, or else the longest. A matrix must serve all lanes alike."""
    in_matrices = {axis for call in step.calls.values() for one in call.operands if one.matrix for axis in one.axes}
    choices = [axis for axis in reversed(step.batch) if axis not in in_matrices]
    step.lanes = max(choices, key=lambda axis: min(axis.size, 32), default=None)
    has_rows = any(map(step.rows_among, step.axes.values())) or any(call.summed for call in step.calls.values())
    # A short last axis becomes the rows, so that a block still reads neighbouring entries.
    taken = [step.lanes] if has_rows else [step.lanes, *step.batch[-1:]]
    step.batch = [axis for axis in step.batch if axis not in taken]


def step_of(found: Recurrence, calls: dict[Key, Turns], has_formula: Callable[[Node], bool]) -> Step:
    """For those of its calls. Raises Unsuited if no kernel can make them."""
    _check_states(found)
    step = Step({key: _new_axes(turns[1]) for key, turns in (found.entering | calls).items()})
    for key, turns in calls.items():
        node = turns[1]
        form = labelled(node)
        is_known = is_view(node) or is_contraction(node) or has_formula(node)
        if not (form and is_known and len(form.summed) <= 1 and value(node).dtype in DTYPES):
            raise Unsuited
        given = operands_of(turns)[: len(form.operands)]
        if any(value(one[1]).dtype not in (*DTYPES, torch.bool) for one in given):
            raise Unsuited
        if len(given) < len(operands_of(turns[:2])) and any(map(found.is_carried, operands_of(turns)[len(given) :])):
            raise Unsuited
        own = [Operand(one, step.axes[key_of(one)] if found.is_carried(one) else _new_axes(one[1])) for one in given]
        known = _line_up(form, [operand.axes for operand in own], step.axes[key])
        step.calls[key] = Call(node, own, next(map(known.get, form.summed), None))
    for key, leaving in found.leaving.items():
        for axis, next_axis in zip(step.axes[key], step.axes.get(key_of(leaving), ()), strict=False):
            _join(axis, next_axis)

    step.axes = {key: _roots(axes) for key, axes in step.axes.items()}
    for key, (node, own, summed) in step.calls.items():
        step.calls[key] = Call(node, [one._replace(axes=_roots(one.axes)) for one in own], summed and summed.root)
    sums = {call.summed for call in step.calls.values()}
    step.batch = list(
        dict.fromkeys(axis for key in found.entering for axis in step.axes[key] if axis and axis not in sums)
    )
    for axes in step.axes.values():
        rows = step.rows_among(axes)
        is_twice = len(set(filter(None, axes))) < len(list(filter(None, axes)))  # as where a state is transposed
        if is_twice or len(rows) > 1 or any(axis.size > MOST_ROWS for axis in rows):
            raise Unsuited
    step.calls = {key: _with_matrices(step, found, call) for key, call in step.calls.items()}
    _choose_lanes(step)
    return step
