"""The call of the kernel that runs a recurrence: its step, and its operands as tiles."""

import operator
from collections.abc import Hashable

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.scan_step import StepWriter, has_formula
from kernelarc.compiler.ir import Kernel, aten, operation, value
from kernelarc.compiler.patterns.labels import is_contraction, is_view, labelled
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.patterns.recurrences import Key, Recurrence, key_of
from kernelarc.compiler.patterns.recurrent_steps import Axes, Axis, Call, Operand, Step, Unsuited
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.patterns.turns import Turns
from kernelarc.compiler.program import Program
from kernelarc.ops import scan_operators

_SCAN = Kernel("kernels.scan.recurrence", "scan", scan_operators.SCAN)
_DEEPEST = 8  # calls before the loop that a step makes for itself


def _size(axis: Axis | None) -> int:
    return axis.size if axis else 1


def _arranged(program: Program, node: Node, axes: Axes, wanted: Axes) -> Node:
    """Returns a view with the axes `wanted`, of size 1 where it lacks one. Of any other, it takes the first entry."""
    for at, axis in enumerate(axes):
        if axis and axis not in wanted:
            node = program.call(aten.narrow.default, node, at, 0, 1)
    own = [axis for axis in axes if axis and axis in wanted]
    order = [own.index(axis) for axis in wanted if axis in own]
    if order != sorted(order):
        node = program.permuted(shaped(program, node, [axis.size for axis in own]), order)
    return shaped(program, node, [_size(axis) if axis in own else 1 for axis in wanted])


def require_loadable(program: Program, step: Step) -> None:
    """A tensor of one number may be on the host."""
    for node in (operand.turns[0] for call in step.calls.values() for operand in call.operands):
        if (node.meta.get("device") or program.target.device).type != program.target.device.type:
            raise Unsuited


def _spreads(node: Node, depth: int = _DEEPEST) -> bool:
    """Whether pointwise calls make it of smaller tensors, which are then quicker to read."""
    call = labelled(node)
    if not (depth and call and value(node).dtype in DTYPES and (is_view(node) or has_formula(node))):
        return False
    given = [one for one, _ in call.operands]
    if not all(value(one).dtype in DTYPES and value(one).ndim for one in given):
        return False
    return all(value(one).numel() < value(node).numel() or _spreads(one, depth - 1) for one in given)


class Launch:
    """Writes the step, and gathers its inputs."""

    def __init__(self, program: Program, found: Recurrence, step: Step, batches: dict[Key, Node]) -> None:
        self._program = program
        self._found = found
        self._step = step
        self._batches = batches
        self._inputs: dict[Hashable, Node] = {}
        self._matrices: list[int] = []
        self._writer = StepWriter()
        self._names = {key: f"states[{at}]" for at, key in enumerate(found.entering)}
        for key, call in step.calls.items():
            self._names[key] = self._make(call)

    def _name(self, operand: Operand) -> str:
        if key_of(operand.turns) in self._names:
            return self._names[key_of(operand.turns)]
        if batch := self._batches.get(key_of(operand.turns)):
            node, axes = batch, (Axis(len(value(batch))), *operand.axes)
        else:
            node, axes = operand.turns[0], operand.axes
        turn = axes[0] if batch else None
        if operand.matrix:
            self._matrices.append(len(self._inputs))
            return self._input(node, axes, (turn, *self._step.batch, *operand.matrix))
        return self._spread(node, axes, turn)

    def _spread(self, node: Node, axes: Axes, turn: Axis | None) -> str:
        call = labelled(node)
        if not (call and (operation(node) in ("reshape", "unsqueeze") or _spreads(node))):
            return self._input(node, axes, (turn, *self._step.layout(tuple(one for one in axes if one is not turn))))
        known = dict(zip(call.result, axes, strict=True))
        names = []
        for operand, labels in call.operands:
            pairs = zip(labels, value(operand).shape, strict=True)
            names.append(
                self._spread(operand, tuple(known[label] if size > 1 else None for label, size in pairs), turn)
            )
        return names[0] if is_view(node) else self._writer.pointwise(node, names)

    def _input(self, node: Node, axes: Axes, wanted: Axes) -> str:
        key = (node, tuple(wanted.index(axis) if axis else None for axis in axes), wanted[-2:])
        if key not in self._inputs:
            self._inputs[key] = _arranged(self._program, node, axes, wanted)
        return f"inputs[{list(self._inputs).index(key)}]"

    def _make(self, call: Call) -> str:
        names = list(map(self._name, call.operands))
        dtype = value(call.node).dtype
        if is_view(call.node):
            return names[0]
        if not is_contraction(call.node):
            return self._writer.pointwise(call.node, names)
        for at, operand in enumerate(call.operands):
            if operand.matrix:
                rows, terms = operand.matrix
                return self._writer.matmul(names[at], names[1 - at], rows.size, terms.size, dtype)
        return self._writer.contraction(names, call.summed.size if call.summed else None, dtype)

    def call(self, count: int, kept: list[Turns], outputs: list[Turns]) -> list[Node]:
        """Makes `count` turns. Returns the last of each value in `kept`, and then all turns of each output."""
        program = self._program
        found = self._found
        step = self._step
        leaving = {key: Operand(found.leaving[key], step.axes[key]) for key in found.entering}
        states = [self._full(turns[0], step.axes[key], value(turns[1]).dtype) for key, turns in found.entering.items()]
        following = list(map(self._name, leaving.values()))
        places = {key_of(one.turns): at for at, one in enumerate(leaving.values())}
        for turns in kept:
            if key_of(turns) not in places:  # a state that no turn reads
                places[key_of(turns)] = len(states)
                shape = list(map(_size, step.layout(step.axes[key_of(turns)])))
                states.append(program.call(aten.new_zeros.default, states[0], shape, dtype=value(turns[1]).dtype))
                following.append(self._names[key_of(turns)])
        function = self._writer.carried(program, following, [self._names[key_of(turns)] for turns in outputs])
        kinds = [(_size(step.layout(step.axes[key_of(one)])[-2]), value(one[1]).dtype) for one in outputs]
        results = program.call(_SCAN, states, list(self._inputs.values()), function, count, kinds, self._matrices)
        taken = []
        wanted: list[tuple[int, Turns, Axes]] = [(places[key_of(one)], one, ()) for one in kept]
        wanted += [(len(states) + at, one, (Axis(count),)) for at, one in enumerate(outputs)]
        for place, turns, leading in wanted:
            axes = step.axes[key_of(turns)]
            result = program.call(operator.getitem, results, place)
            taken.append(_arranged(program, result, (*leading, *step.layout(axes)), (*leading, *axes)))
        return taken

    def _full(self, node: Node, axes: Axes, dtype: torch.dtype) -> Node:
        layout = self._step.layout(axes)
        state = _arranged(self._program, self._program.cast(node, dtype), axes, layout)
        shape = list(map(_size, layout))
        return state if list(value(state).shape) == shape else self._program.call(aten.expand.default, state, shape)
