"""Finds epilogues: the pointwise calls after a matmul, a gated pair of them, or a convolution.

This is the only matcher for them. A family says which it `takes`, by their steps or by their stages, and gets the
longest of those.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from kernelarc.compiler.ir import aten, is_tensor, value
from kernelarc.compiler.patterns.products import Product, Traits, find_products, is_given
from kernelarc.compiler.patterns.stages import Stages, addend_of, stages_of_product, stages_of_step
from kernelarc.compiler.patterns.steps import Axes, Extra, axes_after, broadcast, is_norm, per_column, shaped
from kernelarc.compiler.program import Program
from kernelarc.kernels.gemm.hopper import MOST_PARTS, inner_axis

_MOST_STEPS = 64  # so that matching takes linear time


@dataclass(frozen=True, eq=False)
class Epilogue:
    products: tuple[Product, ...]  # one, or two of the same input
    steps: tuple[Node, ...]  # in order
    is_closed: bool  # nothing else needs any of its values but the last
    # Of its calls, and of those of longer epilogues of these products:
    axes: dict[Node, Axes]
    known: dict[Node, Stages]

    @property
    def last(self) -> Node:
        return self.steps[-1] if self.steps else self.products[0].node

    @functools.cached_property
    def inside(self) -> frozenset[Node]:
        """All the calls that a kernel replaces."""
        return frozenset((*self.steps, *(product.node for product in self.products)))

    @property
    def stages(self) -> Stages | None:
        """None unless it has their fixed order, and ends in the product's dtype."""
        found = self.known.get(self.last)
        return found if found and value(self.last).dtype == found.dtype else None

    def extra(self, step: Node, operand: Node) -> Extra:
        for product in self.products:
            if step is product.node:
                return addend_of(product, self.axes[step])
        return per_column(operand, self.axes[step]) if is_norm(step) else broadcast(operand, self.axes[step])

    def restored(self, program: Program, result: Node) -> Node:
        """Returns a kernel's result, which is laid out as the product, in the shape of the last step."""
        axes = self.axes[self.last]
        shape = value(self.last).shape
        return program.permuted(shaped(program, result, [shape[axis] for axis in axes.inverse]), axes.order)


Takes = Callable[[Epilogue], bool]


def _epilogues_of(*products: Product) -> Iterator[Epilogue]:
    """Yields them from the shortest. Each has all users of its values up to its last step, so they form a chain."""
    axes: dict[Node, Axes] = {}
    known: dict[Node, Stages] = {}
    for product in products:
        rank = value(product.node).ndim
        axes[product.node] = Axes(tuple(range(rank)), product.axis % rank)
        if stages := stages_of_product(product, axes[product.node]):
            known[product.node] = stages
    if len(products) == 1:
        yield Epilogue(products, (), True, axes, known)
    steps: list[Node] = []
    waiting = {user for product in products for user in product.node.users}
    while waiting and len(steps) < _MOST_STEPS:
        node = min(waiting)  # the first in the graph
        waiting.remove(node)
        if not (found := axes_after(node, axes)):
            return
        axes[node] = found
        steps.append(node)
        if stages := stages_of_step(node, known, axes):
            known[node] = stages
        if is_tensor(node) and node.target is not aten.permute.default:
            yield Epilogue(products, tuple(steps), not waiting, axes, known)
        waiting.update(node.users)


def longest_epilogue(product: Product, takes: Takes) -> Epilogue | None:
    """Returns the longest closed one that a kernel `takes`. With no steps, it is the product alone."""
    return next((found for found in reversed(list(_epilogues_of(product))) if found.is_closed and takes(found)), None)


def _all_epilogues(program: Program, traits: Traits) -> list[Epilogue]:
    """Two products of one input are a pair if their epilogues meet."""
    found: list[Epilogue] = []
    first_to_reach: dict[tuple[Node, Node], Product] = {}
    for product in find_products(program, traits):
        own = list(_epilogues_of(product))
        twins = [first_to_reach.setdefault((product.a, step), product) for step in own[-1].steps]
        found += own
        for twin in dict.fromkeys(twins):
            if twin is not product:
                found += _epilogues_of(twin, product)
    return found


def find_epilogues(
    program: Program, takes: Takes, *, closed: bool = True, traits: Traits = Traits.PLAIN
) -> list[Epilogue]:
    """Returns the longest that a family `takes`. No two share a call.

    The last comes first. Rewrite them in this order, so that no operand has been replaced before it is used.
    """
    candidates = [epilogue for epilogue in _all_epilogues(program, traits) if epilogue.is_closed == closed]
    candidates.sort(key=lambda epilogue: (epilogue.last, len(epilogue.products), len(epilogue.steps)), reverse=True)
    found: list[Epilogue] = []
    taken: set[Node] = set()
    for epilogue in candidates:
        if epilogue.last not in taken and taken.isdisjoint(epilogue.inside) and takes(epilogue):
            found.append(epilogue)
            taken |= epilogue.inside
    return found


def _group_key(epilogue: Epilogue) -> Any:
    stages = epilogue.stages
    if not (stages and stages.has_only("factor")) or epilogue.products[0].traits:
        return epilogue.last
    product = stages.first.product
    bias = stages.first.bias
    is_ready = product.has_given_weight and (bias is None or is_given(bias.node))
    return (product.a, inner_axis(product.b_value, 0)) if is_ready else epilogue.last


def in_groups(epilogues: Sequence[Epilogue]) -> list[list[Epilogue]]:
    """Projections of one input run together, where the first of them did. Again the last comes first."""
    groups: list[list[Epilogue]] = []
    unfilled: dict[Any, list[Epilogue]] = {}
    for epilogue in reversed(epilogues):
        key = _group_key(epilogue)
        if key not in unfilled or len(unfilled[key]) == MOST_PARTS:
            unfilled[key] = []
            groups.append(unfilled[key])
        unfilled[key].append(epilogue)
    return groups[::-1]


def fits_a_library(epilogue: Epilogue) -> bool:
    """Whether it is `activation(a @ b + residual + bias)`, with an activation that cuBLASLt has."""
    stages = epilogue.stages
    if not (stages and stages.has_only("residual", "activation") and stages.first.is_whole):
        return False
    is_in_order = stages.residual_first or not (stages.residual and stages.activation)
    return is_in_order and stages.activation in (None, "relu", "gelu_tanh")


def fits_the_hopper_kernel(epilogue: Epilogue) -> bool:
    stages = epilogue.stages
    return bool(stages and stages.dtype.itemsize == 2 and not stages.norm)
