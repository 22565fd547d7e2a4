"""Values that no input affects."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.effects import is_mutation, is_unknown
from kernelarc.compiler.ir import FROM_INPUTS, RETURNED_VIEW, Kernel, is_size, operation, pinned, updated
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import Point, at


def _is_repeatable(node: Node) -> bool:
    """Whether the same operands always give the same result, which may then be kept."""
    if node.op != "call_function" or node.meta.get(FROM_INPUTS) or node.meta.get(RETURNED_VIEW):
        return False
    if isinstance(node.target, Kernel) or node.target in (pinned, updated) or is_unknown(node) or is_mutation(node):
        return False
    return "empty" not in operation(node) and torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())


def constant_nodes(program: Program) -> set[Node]:
    """Those that are worth keeping. A buffer that is written to is quicker to make again than to copy."""
    found: set[Node] = set()
    for node in program.nodes:
        is_buffer = any(user.target is pinned for user in node.users)
        if found.issuperset(node.all_input_nodes) and _is_repeatable(node) and not (is_buffer or is_size(node)):
            found.add(node)
    return found


def ancestors(node: Node) -> list[Node] | None:
    """The calls that make a constant, in order. None if it is no constant."""
    found = {node}
    waiting = [node]
    while waiting:
        current = waiting.pop()
        if not _is_repeatable(current):
            return None
        waiting += [operand for operand in current.all_input_nodes if operand not in found]
        found.update(current.all_input_nodes)
    return sorted(found)


def is_constant(node: Node) -> bool:
    """It may depend on symbolic sizes."""
    return ancestors(node) is not None


def evaluate(node: Node, point: Point) -> Any:
    """A constant node's value, computed on the CPU, with the sizes of `point`."""
    known: dict[Node, Any] = {}

    def on_cpu(item: Any) -> Any:
        return torch.device("cpu") if isinstance(item, torch.device) else item

    for call in ancestors(node) or ():
        if is_size(call):
            known[call] = at(call.meta["val"], point)
            continue
        args = [on_cpu(item) for item in map_arg(call.args, known.__getitem__)]
        kwargs = {name: on_cpu(item) for name, item in map_arg(call.kwargs, known.__getitem__).items()}
        known[call] = call.target(*args, **kwargs)  # type: ignore[operator]
    return known[node]
