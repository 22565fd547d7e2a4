"""Finds matrix products with a two-dimensional right operand, and the additions that can fold into them."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from kernelarc.compiler.ir import (
    Program,
    argument,
    aten,
    has_fixed_sizes,
    is_tensor,
    operation,
    sole_user,
    value,
)

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SETTLED = "settled"  # in a node's `meta`: its site has its kernel, and no later move takes it


@dataclass(frozen=True)
class Product:
    """`node` is `a @ b + addend`, with `a` [..., K] and `b` [K, N]."""

    node: Node
    a: Node
    weight: Node  # b, or its transpose for `linear`
    addend: Node | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        return math.prod(value(self.a).shape[:-1]), value(self.node).shape[-1], value(self.a).shape[-1]

    @property
    def b_value(self) -> torch.Tensor:
        return value(self.weight).T if operation(self.node) == "linear" else value(self.weight)

    def b(self, program: Program) -> Node:
        return program.transposed(self.weight) if operation(self.node) == "linear" else self.weight

    @property
    def has_given_weight(self) -> bool:
        """One that the caller passes, and that therefore exists before any product runs."""
        source = self.weight.all_input_nodes[0] if operation(self.weight) == "permute" else self.weight
        return source.op == "placeholder"

    def rows(self, program: Program) -> Node:
        """The weight as [N, K], made anew: the product's own transpose of it may come later in the graph."""
        is_linear = operation(self.node) == "linear"
        return program.permuted(self.weight, [0, 1]) if is_linear else program.transposed(self.weight)


@dataclass
class Folded:
    """`last` is `activation(a @ b + residual + bias)`."""

    last: Node
    bias: Node | None = None
    residual: Node | None = None
    activation: str | None = None

    def take(self, addend: Node) -> bool:
        result = value(self.last)
        if value(addend).dtype != result.dtype:
            return False
        if self.bias is None and value(addend).shape == result.shape[-1:]:
            self.bias = addend
        elif self.residual is None and value(addend).shape == result.shape:
            self.residual = addend
        else:
            return False
        return True


def as_product(node: Node) -> Product | None:
    if node.meta.get(SETTLED):
        return None
    if node.target is aten.matmul.default:
        product = Product(node, argument(node, "self"), argument(node, "other"))
    elif node.target is aten.linear.default:
        product = Product(node, argument(node, "input"), argument(node, "weight"), argument(node, "bias"))
    elif node.target is aten.addmm.default and argument(node, "alpha") == argument(node, "beta") == 1:
        product = Product(node, argument(node, "mat1"), argument(node, "mat2"), argument(node, "self"))
    else:
        return None
    a = value(product.a)
    weight = value(product.weight)
    return product if a.ndim >= 2 and weight.ndim == 2 and a.dtype in DTYPES and 0 not in product.sizes else None


def find_products(program: Program) -> list[Product]:
    return [product for node in program.nodes if (product := as_product(node))]


def product_nodes(program: Program) -> list[Node]:
    """For rewrites: each one outdates the operands of later products, so look at a node only when its turn comes."""
    return [product.node for product in find_products(program)]


def fixed_product_nodes(program: Program) -> list[Node]:
    """Those of `product_nodes` that a kernel which is built for one size can take."""
    return list(filter(has_fixed_sizes, product_nodes(program)))


def fold(product: Product, *, addends: int, activation: bool) -> Folded | None:
    """The longest chain of additions, then an activation, that only this product feeds."""
    folded = Folded(product.node)
    if product.addend is not None and not folded.take(product.addend):
        return None
    while user := sole_user(folded.last):
        others = [operand for operand in user.args if operand is not folded.last]
        room = (folded.bias is not None) + (folded.residual is not None) < addends
        adds = user.target is aten.add.Tensor and argument(user, "alpha") == 1 and len(others) == 1
        if room and adds and is_tensor(others[0]) and folded.take(others[0]):  # type: ignore[arg-type]
            folded.last = user
            continue
        is_gelu = operation(user) == "gelu" and argument(user, "approximate") == "tanh"
        if activation and (is_gelu or operation(user) == "relu"):
            folded.last = user
            folded.activation = "gelu_tanh" if is_gelu else "relu"
        break
    return folded
