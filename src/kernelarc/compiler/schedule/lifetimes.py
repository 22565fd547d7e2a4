"""When a plan lets go of its temporaries, so that later ones get their memory while it is still in the cache."""

from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from kernelarc.compiler.effects import owners_of
from kernelarc.compiler.schedule.repetition import Step
from kernelarc.runtime.torch_compat.core import pytree

_SMALLEST_FREED = 1 << 20  # bytes. Less is not worth a line


def large_temporaries(nodes: Sequence[Node]) -> set[Node]:
    """Returns the values that keep much memory alive which the plan itself has taken."""
    large = set(filter(_is_large_and_new, nodes))
    return {node for node, owners in owners_of(nodes).items() if not large.isdisjoint(owners)}


def _is_large_and_new(node: Node) -> bool:
    if node.op == "placeholder" or node.meta.get("hoisted"):
        return False
    leaves = pytree.tree_leaves(node.meta.get("val"))
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor)) >= _SMALLEST_FREED


def last_reads(steps: Sequence[Step], kept: Iterable[Node]) -> list[list[Node]]:
    """Returns for each step the values that no later one reads, but for those that are `kept` to the end."""
    later = set(kept)
    found = []
    for step in reversed(steps):
        found.append([node for node in step.reads if node not in later])
        later.update(step.reads)
    return found[::-1]
