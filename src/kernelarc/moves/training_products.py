"""Finds an activation after a product in a training step: forwards, with what is kept of it, and backwards.

Nodes compare by their places in the graph.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Node

from kernelarc.moves.fused_products import Fused, Linear, keeps_numbers, readings
from kernelarc.moves.program import Program, argument, aten, is_tensor, operation, tensor_argument, value

_DERIVATIVES = {"silu_backward": "silu", "gelu_backward": "gelu", "threshold_backward": "relu"}


class Keeping(NamedTuple):
    fused: Fused
    kept: dict[Node, int]  # each value from before the activation that is needed later, and which half it is


class Deriving(NamedTuple):
    linear: Linear  # the gradient after the activation
    activation: str
    kept: list[Node]
    gradients: list[Node]  # of those


def next_keeping(program: Program) -> Keeping | None:
    known = readings(program)
    for fused in reversed(known.values()):
        halves, dtype = [fused.first, fused.up], value(fused.first.product.node).dtype
        needed = [node for node in fused.inside - {fused.last} if not fused.inside.issuperset(node.users)]
        if not (needed and fused.activation and not fused.residual and value(fused.last).dtype == dtype):
            continue
        are_halves = all(node in known and known[node].is_bare and known[node].first in halves for node in needed)
        users = {user for node in needed for user in node.users} - fused.inside
        biases = [half.bias for half in halves if half]
        if are_halves and fused.inside.isdisjoint(biases) and all(fused.last < user for user in users):
            return Keeping(fused, {node: halves.index(known[node].first) for node in sorted(needed)})
    return None


def _origin(node: Node) -> Node:
    """From before any reshape that kept its rows."""
    return _origin(tensor_argument(node, 0)) if keeps_numbers(node) and operation(node) != "to" else node


def _activation(node: Node, name: str | None) -> str | None:
    return name and name + "_tanh" * (argument(node, "approximate") == "tanh")


def _factors(node: Node) -> list[tuple[Node, Node]]:
    if node.target is not aten.mul.Tensor or not all(map(is_tensor, node.args)):
        return []
    one, other = tensor_argument(node, 0), tensor_argument(node, 1)
    is_even = (value(one).shape, value(one).dtype) == (value(other).shape, value(other).dtype)
    return [(one, other), (other, one)] if is_even else []


def _derivings(node: Node, products: dict[Node, Fused]) -> Iterator[tuple[Deriving, set[Node]]]:
    """Each with the calls that it replaces."""
    activation = _activation(node, _DERIVATIVES.get(operation(node))) if operation(node) else None
    if not activation or argument(node, "threshold"):
        return
    after, first = tensor_argument(node, 0), tensor_argument(node, 1)
    if (value(first).shape, value(first).dtype) != (value(after).shape, value(after).dtype):
        return
    if after in products:
        yield Deriving(products[after].first, activation, [_origin(first)], [node]), {*products[after].inside}
    for gradient, second in _factors(after):
        same = [
            one for one, read in products.items() if gradient in products and read.first == products[gradient].first
        ]
        for user in (user for one in same for user in one.users if user is not after):
            for factor, activated in _factors(user):
                is_activation = operation(activated) and _activation(activated, operation(activated)) == activation
                if factor in same and is_activation and _origin(tensor_argument(activated, 0)) is _origin(first):
                    found = Deriving(
                        products[factor].first, activation, [_origin(first), _origin(second)], [node, user]
                    )
                    yield found, {after, *products[factor].inside, *products[gradient].inside}


def next_deriving(program: Program) -> Deriving | None:
    products = {
        node: fused
        for node, fused in readings(program).items()
        if fused.is_bare and not fused.first.bias and value(node).dtype == value(fused.first.product.node).dtype
    }
    for node in program.nodes:
        for found, inside in _derivings(node, products):
            is_closed = all(inside.union(found.gradients).issuperset(one.users) for one in inside)
            is_ready = all(half < min(found.gradients) and half not in inside for half in found.kept)
            if is_closed and is_ready and all(value(half).is_contiguous() for half in found.kept):
                return found
    return None
