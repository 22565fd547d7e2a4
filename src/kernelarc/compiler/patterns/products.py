"""The one description of a matmul: its operands and their prologues, its batch, its groups and its scales.

epilogues.py finds the calls that follow one.
"""

import enum
import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, operation, value
from kernelarc.compiler.patterns.prologues import Prologue, prologue_of
from kernelarc.compiler.program import Program

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SETTLED = "settled"  # in a node's `meta`: its site has its kernel, and no later move takes it
CAST_EARLY = "cast early"  # it is a cast of an input, made before all products that share their other operand


class Traits(enum.Flag):
    """How a product differs from a plain one. A family names the traits that it takes, and is shown no others."""

    PLAIN = 0  # `a` is [..., K] and `b` is [K, N], in one of `DTYPES`
    BATCHED = enum.auto()  # `b` is [..., K, N], and its leading axes broadcast with those of `a`
    GROUPED = enum.auto()  # `offsets` cut the rows, the columns or the terms into groups, as for `grouped_mm`
    SCALED = enum.auto()  # the operands are quantised, and have `scales`, as for `_scaled_mm`


def is_given(node: Node) -> bool:
    """Whether the caller passes it, or it is as good as that: it exists before any product that could take it runs."""
    return node.op == "placeholder" or bool(node.meta.get(CAST_EARLY))


@dataclass(frozen=True)
class Product:
    """`node` is `a @ b + addend`, with `a` [..., K] and `b` [K, N] unless its `traits` say otherwise."""

    node: Node
    a: Node
    weight: Node  # b, or its transpose for `linear`
    addend: Node | None = None
    axis: int = -1  # of the result's columns. A convolution stands in as a product whose axis is 1
    offsets: Node | None = None  # where each group ends
    scales: tuple[Node, Node] | None = None  # by which `a` and `b` are multiplied, laid out as the call takes them

    @property
    def traits(self) -> Traits:
        traits = Traits.SCALED if self.scales else Traits.PLAIN
        if self.offsets:
            return traits | Traits.GROUPED
        return traits | Traits.BATCHED if value(self.weight).ndim > 2 else traits

    @property
    def batch(self) -> tuple[int, ...]:
        """The axes along which `b` may change. With one `b` for all, the leading axes of `a` count as rows."""
        return tuple(value(self.node).shape[:-2]) if Traits.BATCHED in self.traits else ()

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K of one member of the batch, or of all groups together."""
        *rows, k = value(self.a).shape
        if value(self.a).dtype == torch.float4_e2m1fn_x2:
            k *= 2
        m = rows[-1] if self.batch else math.prod(rows)
        return m, value(self.node).shape[-1], k

    @property
    def flop(self) -> int:
        return 2 * math.prod(self.batch) * math.prod(self.sizes)

    @property
    def prologues(self) -> tuple[Prologue, Prologue]:
        """Of `a` and of `weight`: the narrowest type that holds each, and how it comes from that."""
        return prologue_of(self.a), prologue_of(self.weight)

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


def _read(node: Node) -> Product | None:
    if node.target in (aten.matmul.default, aten.bmm.default):
        return Product(node, *node.args[:2])  # type: ignore[arg-type]
    if node.target is aten.linear.default:
        return Product(node, argument(node, "input"), argument(node, "weight"), argument(node, "bias"))
    if node.target in (aten.addmm.default, aten.baddbmm.default):
        addend, a, b = node.args[:3]
        is_unscaled = argument(node, "alpha") == argument(node, "beta") == 1
        return Product(node, a, b, addend) if is_unscaled else None  # type: ignore[arg-type]
    if operation(node) in ("_grouped_mm", "_scaled_mm", "_scaled_grouped_mm") and not argument(node, "scale_result"):
        scales = (argument(node, "scale_a"), argument(node, "scale_b")) if argument(node, "scale_a") else None
        operands = (argument(node, "self"), argument(node, "mat2"), argument(node, "bias"))
        return Product(node, *operands, offsets=argument(node, "offs"), scales=scales)
    return None


def as_product(node: Node, traits: Traits = Traits.PLAIN) -> Product | None:
    """Returns None unless it is a product that has no traits but these."""
    product = None if node.meta.get(SETTLED) else _read(node)
    if product is None or product.traits & ~traits:
        return None
    a = value(product.a)
    are_matrices = a.ndim >= 2 and value(product.weight).ndim >= 2
    is_known = a.dtype in DTYPES or product.scales is not None
    return product if are_matrices and is_known and 0 not in (*product.batch, *product.sizes) else None


def find_products(program: Program, traits: Traits = Traits.PLAIN) -> list[Product]:
    return [product for node in program.nodes if (product := as_product(node, traits))]


def product_nodes(program: Program) -> list[Node]:
    """For rewrites: each one outdates the operands of later products, so look at a node only when its turn comes."""
    return [product.node for product in find_products(program)]
