"""Which steps of a plan must wait for which, so that the others can run side by side."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from kernelarc.compiler.effects import owners_of, written_by
from kernelarc.compiler.schedule.arrangement import is_view

Step = Sequence[Node]  # a call, or a compiled run of them
_HORIZON = 4096  # steps. A wait for one further back is kept, though another may imply it


class Branch(NamedTuple):
    first: int  # step. It lasts until the next branch's first
    after: list[int]  # branches


def _predecessors(steps: Sequence[Step]) -> list[set[int]]:
    """A node that is in no step is an input, a constant, or a view that is written out where it is used."""
    made_in = {node: number for number, step in enumerate(steps) for node in step}
    nodes = list[Node](steps[0][0].graph.nodes) if steps else []
    owners = owners_of(nodes)
    makers: dict[Node, set[int]] = {}
    for node in nodes:
        if node in made_in:
            makers[node] = {made_in[node]}
        else:
            makers[node] = set[int]().union(*map(makers.__getitem__, node.all_input_nodes))
    touchers: dict[Node, set[int]] = {}  # since the last writer
    writers: dict[Node, int] = {}

    found = []
    for number, step in enumerate(steps):
        operands = [operand for node in step for operand in node.all_input_nodes]
        needed = set[int]().union(*map(makers.__getitem__, operands))
        for place in {place for operand in operands for place in owners[operand]}:
            needed |= {writers[place]} if place in writers else set()
            touchers.setdefault(place, set()).add(number)
        for place in {place for node in step for target in written_by(node) for place in owners[target]}:
            needed |= touchers[place]
            writers[place] = number
            touchers[place] = set()
        found.append(needed - {number})
    return found


def branches_of(steps: Sequence[Step]) -> list[Branch]:
    """None if each step that launches anything must wait for all before it."""
    ancestors: list[int] = []  # bit n stands for the step n places earlier
    nearest: list[set[int]] = []
    for number, needed in enumerate(_predecessors(steps)):
        implied = 0
        direct = 0
        for earlier in needed:
            if (distance := number - earlier) < _HORIZON:
                implied |= ancestors[earlier] << distance
                direct |= 1 << distance
        ancestors.append((implied | direct) % (1 << _HORIZON))
        nearest.append({earlier for earlier in needed if not implied >> (number - earlier) & 1})
    working = [number for number, step in enumerate(steps) if not all(map(is_view, step))]
    if all(ancestors[later] >> (later - earlier) & 1 for earlier, later in itertools.pairwise(working)):
        return []
    awaited = {earlier for number, found in enumerate(nearest) for earlier in found if earlier != number - 1}
    branches = list[Branch]()
    branch_of = list[int]()
    for number, found in enumerate(nearest):
        if found != {number - 1} or number - 1 in awaited:
            branches.append(Branch(number, sorted({branch_of[earlier] for earlier in found})))
        branch_of.append(len(branches) - 1)
    return branches
