"""Runs all turns of an unrolled loop at once, each call on a batch of the turns' slices."""

import torch
from torch.fx import Node

from kernelarc.compiler.frontend.batching_rules import aligned, batched
from kernelarc.compiler.ir import argument, aten, sole_user, tensor_argument, value
from kernelarc.compiler.move import Move
from kernelarc.compiler.patterns.turns import (
    Loop,
    Spacing,
    Turns,
    innermost_loops,
    operands_of,
    piece_of,
    spacing_of,
    views_written_by,
)
from kernelarc.compiler.program import Program


def _moved(program: Program, node: Node, axis: int, place: int) -> Node:
    order = [other for other in range(value(node).ndim) if other != axis]
    order.insert(place, axis)
    return program.permuted(node, order)


def _all_slices(program: Program, turns: Turns, spacing: Spacing) -> Node:
    """A view, unless turns share a slice."""
    piece = piece_of(turns[0])
    assert piece
    batch, axis, start, width = piece
    shape = list(value(batch).shape)
    count = len(turns) // spacing.repeats
    if count * (width or 1) < shape[axis]:
        end = start + count * spacing.step
        batch = program.call(aten.slice.Tensor, batch, axis, start, end, 1 if width else spacing.step)
    if width:
        batch = program.call(aten.reshape.default, batch, [*shape[:axis], count, width, *shape[axis + 1 :]])
    batch = _moved(program, batch, axis, 0)
    if spacing.repeats > 1:
        batch = program.call(aten.repeat_interleave.self_int, batch, spacing.repeats, 0)
    batch.meta["device"] = turns[0].meta.get("device")
    return batch


def add_batches(program: Program, loop: Loop, batches: dict[Turns, Node]) -> None:
    for turns in sorted([*loop.slices, *loop.calls]):  # nodes compare by place, so operands come first
        if turns in batches:
            continue
        if turns in loop.slices:
            batches[turns] = _all_slices(program, turns, loop.slices[turns])
        else:
            batch = batched(program, turns[0], list(map(batches.get, operands_of(turns))))
            assert batch
            batches[turns] = batch


def _replace_join(program: Program, join: Node, batch: Node) -> None:
    moved = _moved(program, batch, 0, argument(join, "dim") % value(join).ndim)
    joined = program.call(aten.clone.default, moved, memory_format=torch.contiguous_format)
    if join.target is aten.cat.default:
        joined = program.call(aten.reshape.default, joined, list(value(join).shape))
    joined.meta["device"] = join.meta.get("device")
    program.replace(join, joined)


def _all_written_views(program: Program, writes: list[Node]) -> Node:
    batch = None
    for turns in zip(*map(views_written_by, writes), strict=True):
        if batch:
            batch = batched(program, turns[0], [batch])
        elif spacing := spacing_of(turns):
            batch = _all_slices(program, turns, spacing)
    assert batch
    return batch


def _replace_writes(program: Program, writes: list[Node], batch: Node | None) -> None:
    """Without a `batch`, every turn writes the same."""
    versions = [version for write in writes if (version := sole_user(write))]
    target = _all_written_views(program, writes)
    source = aligned(program, batch, value(target).ndim - 1) if batch else tensor_argument(writes[0], 1)
    write = program.call(aten.copy_.default, target, source, like=value(target))
    write.meta["device"] = writes[0].meta.get("device")
    versions[-1].args = (versions[0].args[0], write)
    program.erase(writes[-1])
    for version, old in zip(versions[-2::-1], writes[-2::-1], strict=True):
        version.graph.erase_node(version)
        program.erase(old)


def replace_joins(program: Program, joins: list[Node], batch: Node | None) -> None:
    """`batch` has the results of all turns."""
    with program.before(joins[-1].next):
        if len(joins) > 1:
            _replace_writes(program, joins, batch)
        else:
            assert batch
            _replace_join(program, joins[0], batch)


def vectorize_loops(program: Program) -> bool:
    """Nested loops are taken from the inside out. Says whether there was any."""
    has_loops = False
    while loops := innermost_loops(program):
        has_loops = True
        batches: dict[Turns, Node] = {}
        for loop in loops:
            with program.before(loop.joins[-1]):
                add_batches(program, loop, batches)
        for loop in loops:
            replace_joins(program, loop.joins, batches.get(loop.results))
    return has_loops


VECTORIZE_LOOPS = Move(
    "vectorize_loops",
    "all turns of a loop over slices, such as heads, at once",
    lambda program, _: vectorize_loops(program),
)
