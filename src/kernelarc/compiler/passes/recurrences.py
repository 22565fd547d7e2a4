"""Puts one launch in the place of an unrolled loop that hands a state on."""

import operator

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.scan_step import StepWriter, has_formula
from kernelarc.compiler.ir import Kernel, aten, value
from kernelarc.compiler.passes.vectorize import add_batches, replace_joins
from kernelarc.compiler.patterns.labels import is_contraction, is_view, labelled
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.patterns.recurrences import Finder, Key, Recurrence, key_of
from kernelarc.compiler.patterns.recurrent_steps import Axes, Axis, Call, Operand, Step, Unsuited, step_of
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.patterns.turns import Loop, Turns, operands_of, piece_of, spacing_of
from kernelarc.compiler.program import Program

_FEWEST_POINTWISE_TURNS = 16  # Inductor makes one kernel of fewer
_DEEPEST = 8  # calls before the loop that a step makes for itself


def _size(axis: Axis | None) -> int:
    return axis.size if axis else 1


def _arranged(program: Program, node: Node, axes: Axes, wanted: Axes) -> Node:
    """Returns a view with the axes `wanted`, of size 1 where it lacks one. Of its other axes, it takes the first entry."""
    for at, axis in enumerate(axes):
        if axis and axis not in wanted:
            node = program.call(aten.narrow.default, node, at, 0, 1)
    own = [axis for axis in axes if axis and axis in wanted]
    order = [own.index(axis) for axis in wanted if axis in own]
    if order != sorted(order):
        node = program.permuted(shaped(program, node, [axis.size for axis in own]), order)
    return shaped(program, node, [_size(axis) if axis in own else 1 for axis in wanted])


def _is_loadable(program: Program, node: Node) -> bool:
    device = node.meta.get("device") or program.target.device
    return value(node).dtype in (*DTYPES, torch.bool) and device.type == program.target.device.type


def _spreads(node: Node, depth: int = _DEEPEST) -> bool:
    """Whether pointwise calls make it of smaller tensors, which are then quicker to read."""
    call = labelled(node)
    if not (depth and call and value(node).dtype in DTYPES and (is_view(node) or has_formula(node))):
        return False
    given = [one for one, _ in call.operands]
    if not all(value(one).dtype in DTYPES and value(one).ndim for one in given):
        return False
    return all(value(one).numel() < value(node).numel() or _spreads(one, depth - 1) for one in given)


class _Launch:
    """Writes the step, and gathers its inputs."""

    def __init__(self, program: Program, found: Recurrence, step: Step, batches: dict[Key, Node]) -> None:
        self._program = program
        self._step = step
        self._batches = batches
        self._inputs: dict[tuple[Node, Axes], Node] = {}
        self._matrices: list[int] = []
        self._writer = StepWriter()
        self._names = {key: f"states[{at}]" for at, key in enumerate(found.entering)}
        for key, call in step.calls.items():
            self._names[key] = self._make(call)

    def name(self, operand: Operand) -> str:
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
        if not (call and _spreads(node)):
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
        names = list(map(self.name, call.operands))
        dtype = value(call.node).dtype
        if is_view(call.node):
            return names[0]
        if not is_contraction(call.node):
            return self._writer.pointwise(call.node, names)
        for at, operand in enumerate(call.operands):
            if operand.matrix:
                return self._writer.matmul(names[at], names[1 - at], *map(_size, operand.matrix), dtype)
        return self._writer.contraction(names, call.summed and call.summed.size, dtype)

    def call(self, kernel: Kernel, found: Recurrence, kept: list[Turns], outputs: list[Turns]) -> list[Node]:
        """Returns the last of each value in `kept`, and then all turns of each output."""
        program = self._program
        step = self._step
        leaving = {key: Operand(found.leaving[key], step.axes[key]) for key in found.entering}
        states = [self._full(turns[0], step.axes[key], value(turns[1]).dtype) for key, turns in found.entering.items()]
        following = list(map(self.name, leaving.values()))
        places = {key_of(one.turns): at for at, one in enumerate(leaving.values())}
        for turns in kept:
            if key_of(turns) not in places:  # a state that no turn reads
                places[key_of(turns)] = len(states)
                shape = list(map(_size, step.layout(step.axes[key_of(turns)])))
                states.append(program.call(aten.new_zeros.default, states[0], shape, dtype=value(turns[1]).dtype))
                following.append(self._names[key_of(turns)])
        function = self._writer.carried(program, following, [self._names[key_of(turns)] for turns in outputs])
        kinds = [(_size(step.layout(step.axes[key_of(one)])[-2]), value(one[1]).dtype) for one in outputs]
        count = len(found.results)
        results = program.call(kernel, states, list(self._inputs.values()), function, count, kinds, self._matrices)
        taken = []
        wanted = [(places[key_of(one)], one, ()) for one in kept]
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


def _needed_first(found: Recurrence, finder: Finder) -> list[Node]:
    """Returns what the loop reads from outside."""
    given = [one for turns in (found.calls | found.free).values() for one in operands_of(turns)]
    shared = [turns[0] for turns in (*given, *found.leaving.values()) if not finder.varies(turns)]
    wholes = [piece.whole for turns in found.slices if (piece := piece_of(turns[0]))]
    return [*shared, *wholes, *(turns[0] for turns in found.entering.values())]


def _free_part(found: Recurrence, step: Step) -> Loop:
    """Returns the calls that the step's inputs need, with each value as long as its reader is."""
    loop = Loop([], ())
    slices = {key_of(turns) for turns in found.slices}
    waiting = [one.turns for call in step.calls.values() for one in call.operands] + list(found.leaving.values())
    while waiting:
        turns = waiting.pop()
        if key_of(turns) in slices:
            loop.slices[turns] = spacing_of(turns)
        elif key_of(turns) in found.free and turns not in loop.calls:
            loop.calls.add(turns)
            waiting += operands_of(turns)
    return loop


def _use_kernel(program: Program, kernel: Kernel, finder: Finder, found: Recurrence, calls: dict[Key, Turns]) -> None:
    """Makes those calls in the kernel. Raises Unsuited, and changes nothing, if it cannot."""
    step = step_of(found, calls, has_formula)
    if len(found.results) < _FEWEST_POINTWISE_TURNS and not any(call.summed for call in step.calls.values()):
        raise Unsuited
    outside = _needed_first(found, finder)
    place = max(outside)
    while place.next.op == "placeholder":
        place = place.next
    joins = found.joins if key_of(found.results) in step.axes else []
    inside = {node for turns in calls.values() for node in turns}.union(joins)
    escapes = {key: [at for at, node in enumerate(turns) if node.users.keys() - inside] for key, turns in calls.items()}
    readers = [user for key, turns in calls.items() for at in escapes[key] for user in turns[at].users.keys() - inside]
    operands = [one.turns[0] for call in step.calls.values() for one in call.operands]
    if not all(user > place for user in readers) or not all(_is_loadable(program, one) for one in operands):
        raise Unsuited
    last = len(found.results) - 1
    kept = [calls[key] for key, places in escapes.items() if places == [last]]
    outputs = [calls[key] for key, places in escapes.items() if places not in ([], [last])]
    if joins and found.results not in outputs:
        outputs.append(found.results)

    with program.before(place.next):
        batches: dict[Turns, Node] = {}
        add_batches(program, _free_part(found, step), batches)
        longest = {key_of(turns): batches[turns] for turns in sorted(batches, key=len)}
        results = _Launch(program, found, step, longest).call(kernel, found, kept, outputs)
        replacements = {turns[-1]: result for turns, result in zip(kept, results, strict=False)}
        for turns, result in zip(outputs, results[len(kept) :], strict=True):
            for at in escapes.get(key_of(turns), ()):
                replacements[turns[at]] = program.call(aten.select.int, result, 0, at)
    for old, new in replacements.items():
        new.meta["device"] = old.meta.get("device")
        old.replace_all_uses_with(new, lambda user: user not in inside)
    if joins:
        replace_joins(program, joins, results[len(kept) + outputs.index(found.results)])


def _fuse_one(program: Program, kernel: Kernel) -> bool:
    finder = Finder(program)
    for found in finder.recurrences():
        # What follows from a state, and no kernel can do, is left to `vectorize_loops`.
        for calls in (found.calls, found.cycle()):
            try:
                _use_kernel(program, kernel, finder, found, calls)
            except Unsuited:
                continue
            program.prune()
            return True
    return False


def fuse_recurrences(program: Program, kernel: Kernel) -> bool:
    """Says whether there was any."""
    changed = False
    while _fuse_one(program, kernel):
        changed = True
    return changed
