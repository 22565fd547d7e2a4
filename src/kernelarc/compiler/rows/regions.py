"""Decides which calls of a graph share a pass."""

import collections
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.effects import is_mutation, is_unknown, may_alias, waits_for_others
from kernelarc.compiler.ir import (
    ALIASES,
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
from kernelarc.compiler.rows.lowering import Step, lowered
from kernelarc.compiler.rows.scheduling import Schedule, schedule_of
from kernelarc.compiler.rows.terms import Buffer, Call, Outline, contiguous_strides
from kernelarc.compiler.schedule.arrangement import is_view
from kernelarc.compiler.schedule.segments import AS_IT_IS

_MOST_CALLS = 96  # of one pass
_FURTHEST = 256  # calls between two that share a pass. It keeps the search linear in the graph
_MOST_READERS = 8  # of one tensor, that are tried in pairs
_BY_STRIDES = ("as_strided", "_reshape_alias", "alias")  # their results depend on the memory, not only on the values


@dataclass(frozen=True, eq=False)
class Region:
    """Calls that one pass computes."""

    inputs: Sequence[Node]
    calls: Sequence[Node]  # each after those that it reads
    own: Sequence[Node]  # all but its views and widening casts, which may serve other calls too
    results: dict[Node, list[Node]]  # each with the calls outside that read it, through any views
    schedule: Schedule


@dataclass(eq=False)
class _Group:
    nodes: list[Node]
    slot: int
    sources: set[Node]
    cost: float = math.inf


def call_of(node: Node) -> Any:
    """The call itself, if this takes one of its results."""
    return node.args[0] if node.target is operator.getitem else node


def _has_effects(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_write = is_mutation(node) or node.target in (pinned, updated)
    return is_random or is_write or is_unknown(node) or waits_for_others(node)


def _buffer(node: Node) -> Buffer:
    return Buffer(tuple(value(node).shape), value(node).stride(), value(node).dtype)


def _dense_buffer(node: Node) -> Buffer:
    buffer = _buffer(node)
    return buffer if memory_order(value(node)) else buffer._replace(strides=tuple(contiguous_strides(buffer.shape)))


def _on_the_host(program: Program) -> set[Node]:
    """A call that a move has added does not say where it runs, and follows its operands."""
    found: set[Node] = set()
    for node in program.nodes:
        if device := node.meta.get("device") or node.kwargs.get("device"):
            is_there = torch.device(device).type != program.target.device.type  # type: ignore[arg-type]
        else:
            is_there = bool(node.all_input_nodes) and found.issuperset(node.all_input_nodes)
        if is_there:
            found.add(node)
    return found


def _is_eligible(call: Node) -> bool:
    if not operation(call) or operation(call) in _BY_STRIDES or _has_effects(call) or not has_fixed_sizes(call):
        return False
    return all(map(is_tensor, call.all_input_nodes)) and not (call.meta.get(RETURNED_VIEW) or call.meta.get(AS_IT_IS))


def _steps_of(program: Program, may_take: Callable[[Node], bool]) -> dict[Node, Step]:
    """Of each tensor that a pass could compute. Constants are left to be made once, unless they are one number."""
    constants = {node for node in constant_nodes(program) if node.all_input_nodes}
    on_the_host = _on_the_host(program)
    steps = {}
    for node in filter(is_tensor, program.nodes):
        call = call_of(node)
        is_on_device = on_the_host.isdisjoint([call, *call.all_input_nodes])
        if is_on_device and call not in constants and _is_eligible(call) and may_take(call):
            steps[node] = lowered(node)
    return {node: step for node, step in steps.items() if step}


def moves_nothing(node: Node) -> bool:
    """Whether it is a view. No pass may store one as a copy, since a later call may write through it."""
    name = operation(call_of(node))
    if not name or node.meta.get(ALIASES):
        return bool(name)
    if name in ("reshape", "flatten"):
        return is_view(node)
    if name not in ("to", "type_as", "contiguous"):
        return may_alias(node)
    source = value(node.all_input_nodes[0])
    return (source.dtype, source.stride()) == (value(node).dtype, value(node).stride())


def _widens(node: Node) -> bool:
    return operation(node) in ("to", "_to_copy") and value(node).itemsize > value(node.all_input_nodes[0]).itemsize


class _Search:
    """Joins groups of calls while that saves time. The groups stay in an order in which they could run."""

    def __init__(self, program: Program, steps: dict[Node, Step]) -> None:
        self._steps = steps
        self._numbers = {node: number for number, node in enumerate(program.nodes)}
        self._borrowed: set[Node] = set()  # any pass that needs one of these works it out for itself
        self._readers: dict[Node, dict[Node, None]] = collections.defaultdict(dict)  # through borrowed calls
        own = []
        for node in reversed(program.nodes):
            if node.users and all(user in steps and call_of(user) is node for user in node.users):
                continue  # each of its results stands for it
            if node in steps and self._is_borrowed(node):
                self._borrowed.add(node)
            else:
                own.append(node)
            for operand in self._operands(node):
                self._readers[operand] |= self._readers[node] if node in self._borrowed else {node: None}
        self._groups = {node: _Group([node], slot, set()) for slot, node in enumerate(reversed(own))}
        self._slots: list[_Group | None] = list(self._groups.values())
        for node, group in self._groups.items():
            for reader in self._readers[node]:
                self._groups[reader].sources.add(node)
            if node in steps:
                group.cost = self._cost([node])

    def _operands(self, node: Node) -> list[Node]:
        call: Node = call_of(node) if node in self._steps else node
        return call.all_input_nodes

    def _is_borrowed(self, node: Node) -> bool:
        if self._steps[node].name == "constant" or moves_nothing(node):
            return True
        return _widens(node) and all(reader in self._steps for reader in self._readers[node])

    def _region(self, own: Sequence[Node]) -> Region | None:
        inside = set(own)
        readers = {node: [reader for reader in self._readers[node] if reader not in inside] for node in own}
        results = {node: outside for node, outside in readers.items() if outside}
        waiting = list(own)
        while waiting:
            borrowed = self._borrowed.intersection(self._operands(waiting.pop())) - inside
            inside |= borrowed
            waiting += borrowed
        calls = sorted(inside, key=self._numbers.__getitem__)
        inputs = list(dict.fromkeys(one for call in calls for one in self._operands(call) if one not in inside))
        numbers = {node: number for number, node in enumerate([*inputs, *calls])}
        outline = Outline(
            tuple(map(_buffer, inputs)),
            tuple(Call(self._steps[call], tuple(numbers[one] for one in self._operands(call))) for call in calls),
            tuple((numbers[node], _dense_buffer(node)) for node in results),
        )
        if not (results and (schedule := schedule_of(outline))):
            return None
        whole_calls = dict.fromkeys(one for call in calls for one in (call_of(call), call))
        return Region(inputs, list(whole_calls), own, results, schedule)

    def _cost(self, own: Sequence[Node]) -> float:
        region = self._region(own)
        return region.schedule.cost if region else math.inf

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
        window = range(joined[0].slot, joined[-1].slot + 1)
        if len(joined) < 2 or len(own) > _MOST_CALLS or len(window) > _FURTHEST:
            return False
        followers = self._followers(joined)
        if followers is None or (cost := self._cost(own)) >= sum(group.cost for group in joined):
            return False
        whole = _Group(own, 0, set[Node]().union(*(group.sources for group in joined)), cost)
        moved = {*joined, *followers}
        staying = [group for slot in window if (group := self._slots[slot]) and group not in moved]
        for slot, group in itertools.zip_longest(window, [*staying, whole, *followers]):
            self._slots[slot] = group
            if group:
                group.slot = slot
        self._groups |= dict.fromkeys(own, whole)
        return True

    def _is_large_for(self, node: Node, reader: Node) -> bool:
        return 4 * value(node).numel() >= max(value(one).numel() for one in self._groups[reader].nodes)

    def _readers_of(self, nodes: Iterable[Node]) -> list[Node]:
        """Returns one from each group that reads any of them."""
        readers = [reader for node in nodes for reader in self._readers[node] if reader in self._steps]
        return list({self._groups[reader]: reader for reader in readers}.values())[:_MOST_READERS]

    def _join_along_edges(self) -> None:
        """From the last call to the first, so that a value's readers have met before it is offered to them."""
        for node in reversed(list(self._groups)):
            readers = self._readers_of([node])
            if node in self._steps and not self._join([node, *readers]) and len(readers) > 1:
                for reader in readers:
                    self._join([node, reader])
            for pair in itertools.combinations([one for one in readers if self._is_large_for(node, one)], 2):
                self._join(pair)

    def _join_siblings(self) -> None:
        """What follows on several results of one pass, such as their sums over the batch, may share a launch."""
        for group in [group for group in self._slots if group and len(group.nodes) > 1]:
            readers = [reader for reader in self._readers_of(group.nodes) if self._groups[reader] is not group]
            for pair in itertools.combinations(readers, 2):
                self._join(pair)

    def regions(self) -> list[Region]:
        self._join_along_edges()
        self._join_siblings()
        groups = [group for group in self._slots if group and math.isfinite(group.cost)]
        regions = filter(None, (self._region(group.nodes) for group in groups))
        return [region for region in regions if not region.schedule.needs_tiles]


def find_regions(program: Program, may_take: Callable[[Node], bool] = lambda _: True) -> list[Region]:
    """Returns them in an order in which they could run."""
    return _Search(program, _steps_of(program, may_take)).regions()
