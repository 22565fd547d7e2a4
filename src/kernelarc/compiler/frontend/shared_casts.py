"""Autocast casts an input again for each product that reads it, which hides that they could be one launch."""

from typing import Any

from torch.fx import Node

from kernelarc.compiler.ir import aten, operation, sole_user, tensor_argument, value
from kernelarc.compiler.patterns.products import CAST_EARLY, Product, find_products
from kernelarc.compiler.program import Program


def _is_cast(node: Node) -> bool:
    return node.target is aten._to_copy.default and node.kwargs.keys() == {"dtype"}


def _origin(operand: Node) -> tuple[Any, ...] | None:
    """Returns what it is a cast of, with its dtype and shape. Two operands of one origin are equal."""
    cast = tensor_argument(operand, 0) if operation(operand) == "reshape" else operand
    return (cast.args[0], value(cast).dtype, str(value(operand).shape)) if _is_cast(cast) else None


def _cast_weights_before(first: Node, product: Product) -> None:
    for cast in filter(None, (product.weight_source, product.addend)):
        is_its_own = product.node in (sole_user(cast), sole_user(sole_user(cast) or cast))
        if is_its_own and _is_cast(cast) and tensor_argument(cast, 0).op == "placeholder":
            if cast > first:
                first.prepend(cast)
            cast.meta[CAST_EARLY] = True


def share_casts(program: Program) -> None:
    """Products then read the first such cast, and their weights are cast before any of them runs."""
    readers: dict[tuple[Any, ...], list[Product]] = {}
    for product in find_products(program):
        if origin := _origin(product.a):
            readers.setdefault(origin, []).append(product)
    for first, *others in readers.values():
        for product in others:
            product.node.replace_input_with(product.a, first.a)
        if others:
            for product in (first, *others):
                _cast_weights_before(first.node, product)
