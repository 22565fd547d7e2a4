"""Finds matrix products with a two-dimensional right operand."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Program, argument, aten, operation, value

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SETTLED = "settled"  # in a node's `meta`: its site has its kernel, and no later move takes it
CAST_EARLY = "cast early"  # it is a cast of an input, made before all products that share their other operand


def is_given(node: Node) -> bool:
    """Whether the caller passes it, or it is as good as that: it exists before any product that could take it runs."""
    return node.op == "placeholder" or bool(node.meta.get(CAST_EARLY))


@dataclass(frozen=True)
class Product:
    """`node` is `a @ b + addend`, with `a` [..., K] and `b` [K, N]."""

    node: Node
    a: Node
    weight: Node  # b, or its transpose for `linear`
    addend: Node | None = None
    axis: int = -1  # of the result's columns. A convolution stands in as a product whose axis is 1

    @property
    def sizes(self) -> tuple[int, int, int]:
        return math.prod(value(self.a).shape[:-1]), value(self.node).shape[-1], value(self.a).shape[-1]

    @property
    def b_value(self) -> torch.Tensor:
        return value(self.weight).T if operation(self.node) == "linear" else value(self.weight)

    def b(self, program: Program) -> Node:
        return program.transposed(self.weight) if operation(self.node) == "linear" else self.weight

    @property
    def weight_source(self) -> Node:
        """The weight from before any transpose."""
        return self.weight.all_input_nodes[0] if operation(self.weight) == "permute" else self.weight

    @property
    def has_given_weight(self) -> bool:
        return is_given(self.weight_source)

    def rows(self, program: Program) -> Node:
        """The weight as [N, K], made anew: the product's own transpose of it may come later in the graph."""
        is_linear = operation(self.node) == "linear"
        return program.permuted(self.weight, [0, 1]) if is_linear else program.transposed(self.weight)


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
