"""What a call does besides giving its result: what it overwrites, aliases or waits for."""

import operator
from collections.abc import Iterable

from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import (
    ALIASES,
    Foreign,
    Kernel,
    argument,
    is_size,
    is_tensor,
    operation,
    pinned,
    tensor_argument,
    updated,
    value,
)
from kernelarc.runtime.torch_compat.core import OpOverload

_STATISTICS = ("running_mean", "running_var")


def is_unknown(node: Node) -> bool:
    """Whether it calls something from outside ATen. Moves know only what it writes, and a plan calls it as it is."""
    return isinstance(node.target, Foreign) or (isinstance(node.target, OpOverload) and node.target.namespace != "aten")


def waits_for_others(node: Node) -> bool:
    """Whether the host waits in it, for the device or for other processes. No CUDA graph can hold such a call."""
    if isinstance(node.target, Foreign):
        return node.target.waits
    return "c10d" in getattr(node.target, "namespace", "") or operation(node) in ("item", "_local_scalar_dense")


def is_mutation(node: Node) -> bool:
    if isinstance(node.target, Kernel):
        return bool(written_by(node))
    if not isinstance(node.target, OpOverload):
        return False
    return bool(node.target._schema.is_mutable or _updated_statistics(node))


def _updated_statistics(node: Node) -> list[Node]:
    """A norm that trains updates these, though its schema does not say so."""
    if "_norm" not in operation(node) or not (argument(node, "training") or argument(node, "use_input_stats")):
        return []
    return [found for name in _STATISTICS if (found := argument(node, name))]


def written_by(node: Node) -> list[Node]:
    """The operands that it overwrites."""
    found: list[Node] = []
    if isinstance(node.target, Kernel):  # it is given them by keyword
        names = node.target.writes if isinstance(node.target, Foreign) else node.target.operator.writes
        map_arg([node.kwargs[name] for name in names], found.append)
        return list(filter(is_tensor, found))
    if is_mutation(node):
        for declared in node.target._schema.arguments:  # type: ignore[union-attr]
            if declared.is_write:
                map_arg(argument(node, declared.name), found.append)
    return found or _updated_statistics(node)


def may_alias(node: Node) -> bool:
    """Whether its result can share memory with something else."""
    if isinstance(node.target, Kernel):
        return False
    if node.target is operator.getitem:
        return may_alias(tensor_argument(node, 0))
    if not isinstance(node.target, OpOverload) or node.meta.get(ALIASES):
        return True
    # These return their input when they have nothing to do, though their schemas do not say so.
    if operation(node) in ("type_as", "dropout", "einsum", "broadcast_tensors", "meshgrid", "sum_to_size"):
        return True
    return any(result.alias_info for result in node.target._schema.returns) or operation(node).startswith("atleast_")


def aliased_operands(node: Node) -> list[Node]:
    """The operands whose memory its result may share, under any strides."""
    if node.op != "call_function" or node.meta.get("val") is None or is_size(node) or not may_alias(node):
        return []
    operands = node.all_input_nodes
    name = operation(node)
    if name in ("to", "type_as"):
        return operands[:1] if value(node).dtype == value(operands[0]).dtype else []
    if name == "einsum" and len(operands) > 1:
        return []
    if node.target in (pinned, updated) or getattr(node.target, "is_view", False):
        return operands[:1]
    return written_by(node) or operands


def owners_of(nodes: Iterable[Node]) -> dict[Node, set[Node]]:
    """For each, the nodes that made the memory which its result may share."""
    owners: dict[Node, set[Node]] = {}
    for node in nodes:
        owners[node] = set[Node]().union(*map(owners.__getitem__, aliased_operands(node))) or {node}
    return owners
