"""Finds the turns of an unrolled loop: equal calls on evenly spaced slices, whose results are joined.

for head in range(12):
    out[:, head] = f(x[:, head])            or      torch.stack([f(x[:, head]) for head in range(12)])
"""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.effects import is_mutation, may_alias
from kernelarc.compiler.frontend.batching_rules import operands, rule_for
from kernelarc.compiler.ir import (
    argument,
    aten,
    has_fixed_sizes,
    is_tensor,
    operation,
    sole_user,
    tensor_argument,
    updated,
    value,
)
from kernelarc.compiler.program import Program

Turns = tuple[Node, ...]  # one call in each turn

_FEWEST_TURNS = 4
MOST_ELEMENTS = 1 << 28  # of a value in all turns. Such a loop saves memory, and each turn fills a GPU
_WRITTEN_VIEWS = ("select", "slice", "permute", "reshape", "unsqueeze")


class Piece(NamedTuple):
    whole: Node
    axis: int
    start: int
    width: int | None  # None if the axis goes


class Spacing(NamedTuple):
    step: int
    repeats: int  # turns in a row that take the same piece, as the heads of a group do


@dataclass
class Loop:
    joins: list[Node]  # one `stack` or `cat`, or each turn's write
    results: Turns
    slices: dict[Turns, Spacing] = field(default_factory=dict)
    calls: set[Turns] = field(default_factory=set)  # the others that differ from turn to turn


def piece_of(node: Node) -> Piece | None:
    cut = tensor_argument(node, 0) if node.target is operator.getitem else node
    name = operation(cut)
    if name not in ("select", "slice", "narrow", "unbind", "split", "split_with_sizes", "chunk"):
        return None
    whole = tensor_argument(cut, 0)
    axis = argument(cut, "dim") % value(whole).ndim
    size = value(whole).shape[axis]
    index: Any = argument(cut, "index") if cut is node else node.args[1]
    if name in ("select", "unbind"):
        return Piece(whole, axis, index % size, None)
    width = value(node).shape[axis]
    if cut is not node:
        return Piece(whole, axis, sum(earlier.shape[axis] for earlier in value(cut)[:index]), width)
    start = argument(cut, "start")
    if isinstance(start, Node) or argument(cut, "step") not in (None, 1):
        return None
    return Piece(whole, axis, slice(start, None).indices(size)[0], width)


def spacing_of(turns: Turns) -> Spacing | None:
    """Of pieces of one tensor, if they are evenly spaced, and wide ones leave no gaps."""
    pieces = [piece for node in turns if (piece := piece_of(node))]
    if len(pieces) < len(turns) or len({(piece.axis, piece.width) for piece in pieces}) > 1:
        return None
    starts = [piece.start for piece in pieces]
    repeats = starts.count(starts[0])
    if len(starts) % repeats or repeats == len(starts):
        return None
    step = starts[repeats] - starts[0]
    is_even = starts == [starts[0] + turn // repeats * step for turn in range(len(starts))]
    return Spacing(step, repeats) if is_even and step > 0 and pieces[0].width in (None, step) else None


def operands_of(turns: Turns) -> list[Turns]:
    return list(zip(*map(operands, turns), strict=True))


def outline(node: Node) -> tuple[Any, ...]:
    """All of a call but its operands."""
    made = (value(node).shape, value(node).dtype, node.meta.get("device")) if is_tensor(node) else None
    return node.target, repr(map_arg((node.args, node.kwargs), lambda _: "operand")), made


def views_written_by(write: Node) -> list[Node]:
    """From the whole tensor to the part that is overwritten."""
    views = []
    view = tensor_argument(write, 0)
    while operation(view) in _WRITTEN_VIEWS:
        views.append(view)
        view = tensor_argument(view, 0)
    return views[::-1]


def first_equals(program: Program) -> dict[Node, Node]:
    """For each call, the first that gives the same value. A loop's body may work out the same in every turn."""
    firsts: dict[Any, Node] = {}
    equals: dict[Node, Node] = {}
    for node in program.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_known = operation(node) or node.target in (torch.tensor, operator.getitem)
        if is_known and not (is_random or is_mutation(node) or "empty" in operation(node)) and has_fixed_sizes(node):
            equals[node] = firsts.setdefault((outline(node), *map(equals.__getitem__, operands(node))), node)
        else:
            equals[node] = node
    return equals


def _follow(loop: Loop, equals: dict[Node, Node]) -> bool:
    """Adds the calls that lead to its results. Says whether they all begin at slices, or at what the turns share."""

    def varies(turns: Turns) -> bool:
        return any(equals[node] is not equals[turns[0]] for node in turns)

    waiting = list(filter(varies, [loop.results]))
    while waiting:
        turns = waiting.pop()
        if turns in loop.calls or turns in loop.slices:
            continue
        if not all(node.op == "call_function" and is_tensor(node) and has_fixed_sizes(node) for node in turns):
            return False
        if value(turns[0]).numel() * len(turns) > MOST_ELEMENTS or len(loop.calls) > len(equals):
            return False
        if spacing := spacing_of(turns):
            if varies(tuple(piece.whole for node in turns if (piece := piece_of(node)))):
                return False
            loop.slices[turns] = spacing
            continue
        if len(set(map(outline, turns))) > 1:
            return False
        given = operands_of(turns)
        own = list(map(varies, given))
        if not (any(own) and rule_for(turns[0], own)):
            return False
        loop.calls.add(turns)
        waiting += itertools.compress(given, own)
    return True


def _fills_a_view(version: Node) -> bool:
    write = tensor_argument(version, 1)
    if write.target is not aten.copy_.default or not sole_user(write):
        return False
    views = views_written_by(write)
    if not (views and views[0].args[0] is version.args[0] and all(map(sole_user, views))):
        return False
    return all(map(has_fixed_sizes, views)) and value(tensor_argument(write, 1)).ndim <= value(write).ndim


def _difference(write: Node, other: Node) -> list[int]:
    """The places among their views at which two writes differ."""
    pairs = itertools.zip_longest(*(map(outline, views_written_by(one)) for one in (write, other)))
    return [place for place, (view, other_view) in enumerate(pairs) if view != other_view]


def _runs_of_writes(program: Program) -> list[list[Node]]:
    """Writes to one tensor that differ in one view, and between which nothing reads that tensor."""
    runs: dict[Node, list[Node]] = {}  # by the version that each has reached
    for version in program.nodes:
        if version.target is not updated or not _fills_a_view(version):
            continue
        previous = tensor_argument(version, 0)
        write = tensor_argument(version, 1)
        run = runs.get(previous, []) if len(previous.users) == 2 else []
        place = _difference(run[0], write) if run else []
        continues = len(place) == 1 and (len(run) == 1 or place == _difference(run[0], run[1]))
        runs[version] = runs.pop(previous) if continues else []
        runs[version].append(write)
    return list(runs.values())


def _are_evenly_spaced(writes: list[Node]) -> bool:
    [place] = _difference(writes[0], writes[1])
    views = list(map(views_written_by, writes))
    if len(set(map(len, views))) > 1:
        return False
    spacing = spacing_of(tuple(own[place] for own in views))
    return spacing is not None and spacing.repeats == 1 and all(rule_for(one, [True]) for one in views[0][place + 1 :])


def joined_results(program: Program) -> Iterator[Loop]:
    for node in program.nodes:
        is_join = node.target in (aten.stack.default, aten.cat.default)
        if is_join and len(parts := argument(node, "tensors")) >= _FEWEST_TURNS and value(node).numel():
            yield Loop([node], tuple(parts))
    for writes in _runs_of_writes(program):
        if len(writes) >= _FEWEST_TURNS and _are_evenly_spaced(writes):
            yield Loop(writes, tuple(tensor_argument(write, 1) for write in writes))


def _saves_launches(loop: Loop) -> bool:
    return len(loop.joins) > 1 or not all(may_alias(turns[0]) for turns in loop.calls)


def _without_escapes(loops: list[Loop]) -> list[Loop]:
    """A turn's value that is needed elsewhere would be worked out twice."""
    while True:
        inside = {node for loop in loops for nodes in (loop.joins, *loop.calls) for node in nodes}
        closed = [loop for loop in loops if all(inside.issuperset(one.users) for row in loop.calls for one in row)]
        if len(closed) == len(loops):
            return loops
        loops = closed


def innermost_loops(program: Program) -> list[Loop]:
    """In the order in which they end."""
    if not (loops := list(joined_results(program))):
        return []
    equals = first_equals(program)
    loops = _without_escapes([loop for loop in loops if _follow(loop, equals) and _saves_launches(loop)])
    ends = {loop.joins[-1] for loop in loops}
    innermost = [loop for loop in loops if all(map(ends.isdisjoint, loop.calls))]
    return sorted(innermost, key=lambda loop: loop.joins[-1])
