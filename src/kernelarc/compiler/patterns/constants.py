"""Values that no input affects."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import RETURNED_VIEW, Kernel, Program, is_mutation, operation


def constant_nodes(program: Program) -> set[Node]:
    found: set[Node] = set()
    if program.mutates:  # a write through any view could change them
        return found
    for node in program.nodes:
        unrepeatable = "empty" in operation(node) or torch.Tag.nondeterministic_seeded in getattr(
            node.target, "tags", ()
        )
        is_plain = node.op == "call_function" and not isinstance(node.target, Kernel) and not is_mutation(node)
        if is_plain and not (unrepeatable or node.meta.get(RETURNED_VIEW)) and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def evaluate(node: Node) -> Any:
    """A constant node's value, computed on the CPU."""
    known: dict[Node, Any] = {}

    def on_cpu(item: Any) -> Any:
        return torch.device("cpu") if isinstance(item, torch.device) else item

    def visit(current: Node) -> Any:
        if current not in known:
            args = [on_cpu(item) for item in map_arg(current.args, visit)]
            kwargs = {name: on_cpu(item) for name, item in map_arg(current.kwargs, visit).items()}
            known[current] = current.target(*args, **kwargs)  # type: ignore[operator]
        return known[current]

    return visit(node)
