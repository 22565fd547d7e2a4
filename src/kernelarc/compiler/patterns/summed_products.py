"""Finds products that are only added up, as are the gradients that an input gets from each of its projections."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Node

from kernelarc.compiler.ir import aten, is_tensor, operation, sole_user, tensor_argument, value
from kernelarc.compiler.patterns.products import Product, as_product
from kernelarc.compiler.program import Program

_MOST_ADDENDS = 16  # so that matching takes linear time


class ProductSum(NamedTuple):
    """`node` is the sum of the products, whose own addends are among the `others`. It may have another shape."""

    node: Node
    products: tuple[Product, ...]
    others: tuple[Node, ...] = ()  # each has as many elements, and the same last axis


def keeps_rows(node: Node) -> bool:
    """Whether it is a reshape that leaves the last axis alone."""
    return operation(node) == "reshape" and value(node).shape[-1:] == value(tensor_argument(node, 0)).shape[-1:]


def _is_like(operand: object, node: Node) -> bool:
    if not (isinstance(operand, Node) and is_tensor(operand)):
        return False
    is_alike = (value(operand).dtype, value(operand).ndim) == (value(node).dtype, value(node).ndim)
    return is_alike and value(operand).shape == value(node).shape


def find_sums(program: Program, takes: Callable[[Product], bool]) -> list[ProductSum]:
    """Returns the longest sums of the products that a family `takes`, the last first. One alone is a sum too."""
    sums: dict[Node, ProductSum] = {}
    for node in program.nodes:
        own: tuple[Product, ...] = ()
        if (product := as_product(node)) and takes(product):
            own = (product,)
            addends = [] if product.addend is None else [product.addend]
        elif node.target is aten.add.Tensor and not node.kwargs and node.args[0] is not node.args[1]:
            addends = list(node.args)  # type: ignore[arg-type]
        else:
            if keeps_rows(node) and node.args[0] in sums and sole_user(tensor_argument(node, 0)):
                sums[node] = sums.pop(tensor_argument(node, 0))._replace(node=node)
            continue
        if not all(_is_like(addend, node) for addend in addends):
            continue
        operands = (product.a, product.weight) if product and own else ()
        parts = [sums[one] for one in addends if one in sums and sole_user(one) and one not in operands]
        products = (*(one for part in parts for one in part.products), *own)
        joined = [part.node for part in parts]
        others = (*(one for part in parts for one in part.others), *(one for one in addends if one not in joined))
        if products and len(products) + len(others) <= _MOST_ADDENDS:
            for part in joined:
                del sums[part]
            sums[node] = ProductSum(node, products, others)
    return list(reversed(sums.values()))
