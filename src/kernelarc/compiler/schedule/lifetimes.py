"""When a plan lets go of its temporaries, so that later ones get their memory while it is still in the cache."""

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from kernelarc.compiler.schedule.dependencies import Step
from kernelarc.runtime.torch_compat.core import pytree

_SMALLEST_FREED = 1 << 20  # bytes. Less is not worth a line


def _holds_much(node: Node, owners: Mapping[Node, set[Node]]) -> bool:
    made = [owner for owner in owners[node] if owner.op != "placeholder" and not owner.meta.get("hoisted")]
    values = pytree.tree_leaves([owner.meta.get("val") for owner in made])
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor)) >= _SMALLEST_FREED


def freed_after(steps: Sequence[Step], inlined: set[Node], owners: Mapping[Node, set[Node]]) -> list[list[Node]]:
    """Returns for each step the large values that it is the last to use. An inlined view lives in its user's step."""
    made_in = {node: number for number, step in enumerate(steps) for node in step}

    def last_use(node: Node) -> int:
        uses = [last_use(user) if user in inlined else made_in.get(user, len(steps)) for user in node.users]
        return max(uses, default=-1)

    freed: list[list[Node]] = [[] for _ in steps]
    for node, number in made_in.items():
        last = last_use(node)
        if _holds_much(node, owners) and number < last < len(steps) - 1:
            freed[last].append(node)
    return freed
