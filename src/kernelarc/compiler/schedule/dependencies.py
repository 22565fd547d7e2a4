"""Which steps of a plan must wait for which, so that the others can run side by side."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from kernelarc.compiler.ir import argument, is_mutation, operation, owners_of
from kernelarc.compiler.schedule.arrangement import is_view

Step = Sequence[Node]  # a call, or a compiled run of them
_STATISTICS = ("running_mean", "running_var")  # a norm updates them, though its schema does not say so


class Branch(NamedTuple):
    first: int  # step. It lasts until the next branch's first
    after: list[int]  # branches


def _written(node: Node) -> list[Node]:
    if is_mutation(node):
        return node.all_input_nodes
    return [found for name in _STATISTICS if operation(node) and (found := argument(node, name))]


def _predecessors(steps: Sequence[Step]) -> list[set[int]]:
    """A node that is in no step is an input, a constant, or a view that is written out where it is used."""
    made_in = {node: number for number, step in enumerate(steps) for node in step}
    owners = owners_of(steps[0][0].graph.nodes) if steps else {}
    touchers: dict[Node, set[int]] = {}  # since the last writer
    writers: dict[Node, int] = {}

    def makers(node: Node) -> set[int]:
        return {made_in[node]} if node in made_in else set[int]().union(*map(makers, node.all_input_nodes))

    found = []
    for number, step in enumerate(steps):
        operands = [operand for node in step for operand in node.all_input_nodes]
        needed = set[int]().union(*map(makers, operands))
        for place in {place for operand in operands for place in owners[operand]}:
            needed |= {writers[place]} if place in writers else set()
            touchers.setdefault(place, set()).add(number)
        for place in {place for node in step for target in _written(node) for place in owners[target]}:
            needed |= touchers[place]
            writers[place] = number
            touchers[place] = set()
        found.append(needed - {number})
    return found


def branches_of(steps: Sequence[Step]) -> list[Branch]:
    """None if each step that launches anything must wait for all before it."""
    ancestors: list[int] = []  # a bit for each
    nearest: list[set[int]] = []
    for needed in _predecessors(steps):
        implied = functools.reduce(operator.or_, (ancestors[earlier] for earlier in needed), 0)
        ancestors.append(implied | sum(1 << earlier for earlier in needed))
        nearest.append({earlier for earlier in needed if not implied >> earlier & 1})
    working = [number for number, step in enumerate(steps) if not all(map(is_view, step))]
    if all(ancestors[later] >> earlier & 1 for earlier, later in itertools.pairwise(working)):
        return []
    awaited = {earlier for number, found in enumerate(nearest) for earlier in found if earlier != number - 1}
    branches = list[Branch]()
    branch_of = list[int]()
    for number, found in enumerate(nearest):
        if found != {number - 1} or number - 1 in awaited:
            branches.append(Branch(number, sorted({branch_of[earlier] for earlier in found})))
        branch_of.append(len(branches) - 1)
    return branches
