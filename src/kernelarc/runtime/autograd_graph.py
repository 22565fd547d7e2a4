"""Walks the graph that autograd has recorded behind some outputs."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

Step = Any  # a node of that graph
Edge = tuple[Step, int]  # a step, and the number of one of its results


def before(step: Step) -> list[Step]:
    return [operand for operand, _ in step.next_functions if operand is not None]


def _last_first(ends: Sequence[Step]) -> list[Step]:
    """Returns all steps that lead to these, each before those whose results it takes."""
    users = collections.Counter[Step]()
    found = list(dict.fromkeys(ends))
    seen = set(found)
    for step in found:
        users.update(before(step))
        found += [operand for operand in dict.fromkeys(before(step)) if operand not in seen]
        seen.update(before(step))
    ordered = [step for step in found if not users[step]]
    for step in ordered:
        for operand in before(step):
            users[operand] -= 1
            if not users[operand]:
                ordered.append(operand)
    return ordered


def edges_behind(roots: Sequence[Edge]) -> list[Edge]:
    """Returns these, and all that a backward pass from them would follow."""
    steps = _last_first([step for step, _ in roots])
    return [*roots, *(edge for step in steps for edge in step.next_functions if edge[0] is not None)]


def with_gradients(outputs: Sequence[Any]) -> dict[int, torch.Tensor]:
    """Returns those that a step has made, by place."""
    return {place: one for place, one in enumerate(outputs) if isinstance(one, torch.Tensor) and one.grad_fn}


def dependents(outputs: Sequence[Any]) -> dict[Step, int]:
    """Returns the places of the outputs that depend on each step, as bits. Later steps come first."""
    ends = {place: output.grad_fn for place, output in with_gradients(outputs).items()}
    reached = dict.fromkeys(_last_first(list(ends.values())), 0)
    for place, end in ends.items():
        reached[end] |= 1 << place
    for step in reached:
        for operand in before(step):
            reached[operand] |= reached[step]
    return reached
