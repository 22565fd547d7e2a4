"""Cuts a graph into the connected parts that lie between its projections, for authors to write kernels for."""

import collections
import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from kernelarc.compiler.effects import aliased_operands, is_mutation, waits_for_others
from kernelarc.compiler.ir import ALIASES, FROM_INPUTS, RETURNED_VIEW, argument, is_tensor, operation, sole_user, value
from kernelarc.compiler.program import Program

_WEIGHT_POSITIONS = {"linear": 1, "matmul": 1, "addmm": 2}
_RESHAPES = ("permute", "reshape", "flatten", "contiguous")


def can_be_replaced(node: Node) -> bool:
    """Whether it is an ATen call whose value depends on its operands' values alone, and that has no other effect."""
    if node.meta.get(RETURNED_VIEW):
        return False
    if node.target is operator.getitem:
        return can_be_replaced(node.all_input_nodes[0])
    name = operation(node)
    if not name or name.startswith(("as_strided", "_assert")) or is_mutation(node) or waits_for_others(node):
        return False
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
    return not is_random or argument(node, "dropout_p") == 0


def is_view(node: Node) -> bool:
    return can_be_replaced(node) and bool(aliased_operands(node)) and node.meta.get(ALIASES, True)


def readers(node: Node) -> Iterator[Node]:
    """Yields the calls that read it, directly or through views."""
    for user in node.users:
        yield from readers(user) if is_view(user) else [user]


def _base(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def _is_projection(node: Node) -> bool:
    """A product with one matrix, or a convolution that mixes channels. The built-in families serve those."""
    name = operation(node)
    if name in _WEIGHT_POSITIONS:
        return value(node.args[_WEIGHT_POSITIONS[name]]).ndim == 2  # type: ignore[arg-type]
    return name.startswith("conv") and argument(node, "groups") == 1


def _computes(node: Node, device: torch.device) -> bool:
    """What no input affects is left out, since a plan makes it only once."""
    if not can_be_replaced(node) or is_view(node) or _is_projection(node) or not node.meta.get(FROM_INPUTS, True):
        return False
    return all((one.meta.get("device") or device).type == device.type for one in (node, *node.all_input_nodes))


def _levels(program: Program) -> dict[Node, int]:
    """Returns a level for each call that a part may hold. No path between two calls of one level leaves that level."""
    reached: dict[Node, int] = {}
    levels: dict[Node, int] = {}
    for node in program.nodes:
        reached[node] = max((reached[operand] for operand in node.all_input_nodes), default=0)
        if _computes(node, program.target.device):
            levels[node] = reached[node]
        elif node.all_input_nodes and not is_view(node) and node.meta.get(FROM_INPUTS, True):
            reached[node] += 1
    for node in reversed(levels):  # what is needed only later, such as a gate or a bias, goes with its readers
        later = {levels.get(reader) for reader in readers(node)}
        if len(later) == 1 and (level := later.pop()) and node.target is not operator.getitem:
            levels[node] = level
    return levels


def connected_parts(program: Program) -> list[tuple[list[Node], list[Node]]]:
    """Returns the calls and the results of each part. A part takes whole tensors, and makes its views of them."""
    levels = _levels(program)
    neighbours: dict[Node, list[Node]] = collections.defaultdict(list)
    for node, level in levels.items():
        for source in map(_base, node.all_input_nodes):
            if levels.get(source) == level:
                neighbours[node].append(source)
                neighbours[source].append(node)
    parts = []
    seen: set[Node] = set()
    for first in levels:
        if first in seen:
            continue
        members = {first}
        waiting = [first]
        while waiting:
            found = set(neighbours[waiting.pop()]) - members
            members |= found
            waiting += found
        seen |= members
        results = sorted(_as_it_is_read(node) for node in members if not members.issuperset(readers(node)))
        calls = _with_views(members.union(results))
        inputs = {operand for call in calls for operand in call.all_input_nodes}.difference(calls)
        if results and all(map(is_tensor, [*inputs, *results])):
            parts.append((calls, results))
    return parts


def _as_it_is_read(result: Node) -> Node:
    """Follows its only views, so that a kernel writes it in the order in which the next one reads."""
    while (view := sole_user(result)) and is_view(view) and operation(view) in _RESHAPES:
        result = view
    return result


def _with_views(members: set[Node]) -> list[Node]:
    calls = set(members)
    waiting = list(members)
    while waiting:
        views = set(filter(is_view, waiting.pop().all_input_nodes)) - calls
        calls |= views
        waiting += views
    return sorted(calls)
