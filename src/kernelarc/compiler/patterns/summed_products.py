"""Finds products that are only added up, as are the gradients that an input gets from each of its projections."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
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


def stays_on_its_device(cast: Node) -> bool:
    return len({node.meta.get("device") for node in (cast, *cast.all_input_nodes)} - {None}) <= 1


def _is_like(operand: object, node: Node) -> bool:
    if not (isinstance(operand, Node) and is_tensor(operand)):
        return False
    is_alike = (value(operand).dtype, value(operand).ndim) == (value(node).dtype, value(node).ndim)
    return is_alike and value(operand).shape == value(node).shape


def _passes_on(node: Node) -> bool:
    """Autocast adds gradients up in FP32. In FP16 their sum could overflow where that does not."""
    if operation(node) not in ("to", "_to_copy"):
        return keeps_rows(node)
    source = tensor_argument(node, 0)
    is_widened = (value(source).dtype, value(node).dtype) == (torch.bfloat16, torch.float32)
    return is_widened and stays_on_its_device(node)


def _addends(node: Node, product: Product | None) -> list[Node] | None:
    """Returns None unless it adds whole tensors, or is that product."""
    addends: list[Any]
    if product:
        addends = [] if product.addend is None else [product.addend]
    elif node.target is aten.add.Tensor and not node.kwargs and node.args[0] is not node.args[1]:
        addends = list(node.args)
    else:
        return None
    return addends if all(_is_like(addend, node) for addend in addends) else None


def _may_grow(node: Node, found: ProductSum) -> bool:
    """Products are added before the other terms. In FP16, another order than the reference's could overflow."""
    return bool(sole_user(node)) and not (found.others and value(node).dtype == torch.float16)


def find_sums(program: Program, takes: Callable[[Product], bool]) -> list[ProductSum]:
    """Returns the longest sums of the products that a family `takes`, the last first. One alone is a sum too."""
    sums: dict[Node, ProductSum] = {}  # by the last view or cast of each
    for node in program.nodes:
        if _passes_on(node) and (source := tensor_argument(node, 0)) in sums and sole_user(source):
            sums[node] = sums.pop(source)
        product = as_product(node)
        own = [product] if product and takes(product) else []
        addends = _addends(node, product if own else None)
        if addends is None:
            continue
        operands = [operand for one in own for operand in (one.a, one.weight)]
        joined = [one for one in addends if one in sums and _may_grow(one, sums[one]) and one not in operands]
        products = (*(one for part in joined for one in sums[part].products), *own)
        others = (
            *(one for part in joined for one in sums[part].others),
            *(one for one in addends if one not in joined),
        )
        if products and len(products) + len(others) <= _MOST_ADDENDS:
            for part in joined:
                del sums[part]
            sums[node] = ProductSum(node, products, others)
    return sorted(sums.values(), key=lambda one: one.node, reverse=True)
