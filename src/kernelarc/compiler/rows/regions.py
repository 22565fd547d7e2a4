"""Decides which calls of a graph share a pass."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.effects import is_mutation, is_unknown, waits_for_others
from kernelarc.compiler.ir import (
    RETURNED_VIEW,
    has_fixed_sizes,
    is_tensor,
    memory_order,
    operation,
    pinned,
    updated,
    value,
)
from kernelarc.compiler.patterns.constants import constant_nodes
from kernelarc.compiler.program import Program
from kernelarc.compiler.rows.lowering import REDUCTIONS, Step, lowered, steps_under
from kernelarc.compiler.rows.scheduling import Schedule, schedule_of
from kernelarc.compiler.rows.terms import Buffer, Call, Outline, contiguous_strides
from kernelarc.compiler.schedule.arrangement import is_view
from kernelarc.compiler.schedule.segments import AS_IT_IS

_MOST_CALLS = 96  # of one pass
_FURTHEST = 256  # calls between two that share a pass. It keeps the search linear in the graph
_MOST_READERS = 8  # of one tensor, that are tried in pairs
_BY_STRIDES = ("as_strided", "_reshape_alias", "alias")  # their results depend on the memory, not only on the values


@dataclass(frozen=True)
class Region:
    """Calls that one pass computes. Its views and widening casts may serve other calls too."""

    inputs: Sequence[Node]
    calls: Sequence[Node]  # each after those that it reads
    results: Sequence[Node]
    schedule: Schedule
    is_closed: bool  # no other pointwise call or reduction reads a large result of it, or makes a large input


@dataclass(eq=False)
class _Group:
    nodes: list[Node]
    slot: int
    cost: float = math.inf
    sources: set[Node] = field(default_factory=set)


def _call_of(node: Node) -> Any:
    """The call itself, if this takes one of its results."""
    return node.args[0] if node.target is operator.getitem else node


def _has_effects(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "attention" not in operation(node)
    is_write = is_mutation(node) or node.target in (pinned, updated)
    return is_random or is_write or is_unknown(node) or waits_for_others(node)


def _buffer(node: Node) -> Buffer:
    return Buffer(tuple(value(node).shape), value(node).stride(), value(node).dtype)


def _dense_buffer(node: Node) -> Buffer:
    buffer = _buffer(node)
    return buffer if memory_order(value(node)) else buffer._replace(strides=tuple(contiguous_strides(buffer.shape)))


def _steps_of(program: Program, with_reductions: bool) -> dict[Node, Step]:
    """Of each tensor that a pass could compute. Constants are left to be made once, unless they are one number."""
    constants = constant_nodes(program)
    steps = {}
    for node in filter(is_tensor, program.nodes):
        call = _call_of(node)
        if not operation(call) or operation(call) in _BY_STRIDES or _has_effects(call) or not has_fixed_sizes(call):
            continue
        if call.meta.get(RETURNED_VIEW) or call.meta.get(AS_IT_IS) or (call in constants and call.all_input_nodes):
            continue
        devices = [one.meta.get("device") or program.target.device for one in (node, *call.all_input_nodes)]
        if all(map(is_tensor, call.all_input_nodes)) and all(one.type == program.target.device.type for one in devices):
            step = lowered(node)
            if step and (with_reductions or all(one.name not in REDUCTIONS for one in steps_under(step))):
                steps[node] = step
    return steps


def _moves_nothing(node: Node) -> bool:
    if node.target is operator.getitem or operation(node) not in ("to", "type_as", "contiguous"):
        return is_view(node) or operation(node) in ("expand_as", "view_as")
    source = value(node.all_input_nodes[0])
    return (source.dtype, source.stride()) == (value(node).dtype, value(node).stride())


def _widens(node: Node) -> bool:
    return operation(node) in ("to", "_to_copy") and value(node).itemsize > value(node.all_input_nodes[0]).itemsize


class _Search:
    """Joins groups of calls while that saves time. The groups stay in an order in which they could run."""

    def __init__(self, program: Program, with_reductions: bool) -> None:
        self._steps = _steps_of(program, with_reductions)
        nodes = [node for node in program.nodes if not (node.users and all(self._is_part(one) for one in node.users))]
        self._numbers = {node: number for number, node in enumerate(program.nodes)}
        # Any pass that needs one of these works it out for itself. The rest are the groups' own.
        self._borrowed: set[Node] = set()
        self._readers: dict[Node, list[Node]] = {}
        for node in reversed(nodes):
            users = [one for user in node.users for one in ([user] if user in self._numbers and not self._is_split(user) else user.users)]
            readers = [one for user in users for one in (self._readers[user] if user in self._borrowed else [user])]
            self._readers[node] = list(dict.fromkeys(readers))
            if node in self._steps and self._is_borrowed(node):
                self._borrowed.add(node)
        own = [node for node in nodes if node not in self._borrowed]
        self._slots: list[_Group | None] = [_Group([node], slot) for slot, node in enumerate(own)]
        self._groups = {group.nodes[0]: group for group in self._slots if group}
        for node, group in self._groups.items():
            for reader in self._readers[node]:
                self._groups[reader].sources.add(node)
            if node in self._steps:
                group.cost = self._cost([node])

    def _is_part(self, node: Node) -> bool:
        return node.target is operator.getitem and node in self._steps

    def _is_split(self, node: Node) -> bool:
        """Whether it is a call of several results, each of which stands for it."""
        return bool(node.users) and all(map(self._is_part, node.users))

    def _is_borrowed(self, node: Node) -> bool:
        if self._steps[node].name == "constant" or _moves_nothing(node):
            return True
        return _widens(node) and all(reader in self._steps for reader in self._readers[node])

    def _parts(self, own: Sequence[Node]) -> tuple[list[Node], list[Node], list[Node]]:
        """Returns the inputs, the calls and the results."""
        inside = set(own)
        results = [node for node in own if not inside.issuperset(self._readers[node])]
        waiting = list(own)
        while waiting:
            borrowed = self._borrowed.intersection(_call_of(waiting.pop()).all_input_nodes) - inside
            inside |= borrowed
            waiting += borrowed
        calls = sorted(inside, key=self._numbers.__getitem__)
        read = dict.fromkeys(operand for call in calls for operand in _call_of(call).all_input_nodes)
        return [node for node in read if node not in inside], calls, results

    def _schedule(self, own: Sequence[Node]) -> Schedule | None:
        inputs, calls, results = self._parts(own)
        numbers = {node: number for number, node in enumerate([*inputs, *calls])}
        outline = Outline(
            tuple(map(_buffer, inputs)),
            tuple(Call(self._steps[call], tuple(map(numbers.__getitem__, _call_of(call).all_input_nodes))) for call in calls),
            tuple((numbers[node], _dense_buffer(node)) for node in results),
        )
        return schedule_of(outline) if results else None

    def _cost(self, own: Sequence[Node]) -> float:
        schedule = self._schedule(own)
        return schedule.cost if schedule else math.inf

    def _followers(self, joined: Sequence[_Group]) -> list[_Group] | None:
        """Returns the groups between them that must then run later. None if one of those leads back, or has effects."""
        made: set[Node] = set()
        late: set[Node] = set()
        followers = []
        for group in filter(None, self._slots[joined[0].slot : joined[-1].slot + 1]):
            if group in joined:
                if not late.isdisjoint(group.sources):
                    return None
                made.update(group.nodes)
            elif _has_effects(group.nodes[0]):
                return None
            elif not (made.isdisjoint(group.sources) and late.isdisjoint(group.sources)):
                late.update(group.nodes)
                followers.append(group)
        return followers

    def _join(self, nodes: Iterable[Node]) -> bool:
        joined = sorted({self._groups[node] for node in nodes}, key=lambda group: group.slot)
        own = sorted((node for group in joined for node in group.nodes), key=self._numbers.__getitem__)
        if len(joined) < 2 or len(own) > _MOST_CALLS or joined[-1].slot - joined[0].slot > _FURTHEST:
            return False
        followers = self._followers(joined)
        if followers is None or (cost := self._cost(own)) >= sum(group.cost for group in joined):
            return False
        whole = _Group(own, 0, cost, set[Node]().union(*(group.sources for group in joined)))
        window = range(joined[0].slot, joined[-1].slot + 1)
        moved = {*joined, *followers}
        order = [group for slot in window if (group := self._slots[slot]) and group not in moved] + [whole, *followers]
        self._slots[window.start : window.stop] = [*order, *[None] * (len(window) - len(order))]
        for slot, group in zip(window, order, strict=False):
            group.slot = slot
        self._groups |= dict.fromkeys(own, whole)
        return True

    def join_all(self) -> None:
        """From the last call to the first, so that a value's readers have met before it is offered to them."""
        for node in reversed(list(self._groups)):
            readers = [reader for reader in self._readers[node] if reader in self._steps]
            readers = list({self._groups[reader]: reader for reader in readers}.values())[:_MOST_READERS]
            if node in self._steps and not self._join([node, *readers]) and len(readers) > 1:
                for reader in readers:
                    self._join([node, reader])
            sharing = [reader for reader in readers if self._is_large_for(node, self._groups[reader])]
            for pair in itertools.combinations(sharing, 2):
                self._join(pair)

    def _is_large_for(self, node: Node, group: _Group) -> bool:
        return is_tensor(node) and 4 * value(node).numel() >= max(value(one).numel() for one in group.nodes)

    def regions(self, is_taken: Callable[[Schedule], bool]) -> list[Region]:
        groups = [group for group in self._slots if group and math.isfinite(group.cost)]
        schedules = {group: found for group in groups if (found := self._schedule(group.nodes)) and is_taken(found)}
        taken = {node for group in schedules for node in group.nodes}
        regions = []
        for group, schedule in schedules.items():
            inputs, calls, results = self._parts(group.nodes)
            large = [node for node in (*inputs, *results) if 4 * value(node).numel() >= schedule.rows * schedule.columns]
            neighbours = [one for node in large for one in (self._readers[node] if node in results else [node])]
            is_closed = not any(one not in taken and _inductor_fuses(one, self._steps) for one in neighbours)
            with_parts = dict.fromkeys(one for call in calls for one in (_call_of(call), call))
            regions.append(Region(inputs, list(with_parts), results, schedule, is_closed))
        return regions


_FUSED_TOO = {"cat", "embedding", "index", "index_select", "gather", "constant_pad_nd", "pad", "flip", "roll", "repeat"}
_FUSED_TOO |= {"copy_", "index_copy_", "index_put_", "tril", "triu", "dropout", "native_dropout", "repeat_interleave"}
_FUSED_TOO |= {"max", "min", "argmax", "argmin", "nll_loss", "cross_entropy_loss", "cumsum", "to"}


def _inductor_fuses(node: Node, steps: dict[Node, Step]) -> bool:
    name = operation(_call_of(node))
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return node in steps or is_pointwise or name in _FUSED_TOO or "pool" in name or "upsample" in name


def find_regions(
    program: Program, with_reductions: bool = True, is_taken: Callable[[Schedule], bool] = lambda _: True
) -> list[Region]:
    """Returns them in an order in which they could run."""
    search = _Search(program, with_reductions)
    search.join_all()
    return search.regions(is_taken)
