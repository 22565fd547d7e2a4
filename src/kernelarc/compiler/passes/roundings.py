"""Keeps the reference's roundings in the calls before a quantiser, where one changed last place grows to a whole step.

Fused attention rounds its weights otherwise, and Inductor leaves out casts. Either flips about one FP4 number in a
hundred, and the next product is then off by several percent.
"""

from torch.fx import Node

from kernelarc.compiler.ir import Program, aten, value
from kernelarc.compiler.passes.inductor import ROUNDED
from kernelarc.compiler.patterns.products import SETTLED, Traits, as_product

# Inductor's own patterns would fuse attention too.
_OPTIONS = {ROUNDED: True, "eager_numerics.division_rounding": True, "pattern_matcher": False}


def keep_roundings_before(program: Program, calls: set[Node]) -> None:
    """Of these calls, 16-bit attention stays as it is written. Products with a weight round alike in any kernel."""
    program.keeps_roundings = True
    for node in calls:
        product = as_product(node, Traits.BATCHED)
        is_attention = (product and product.batch) or node.target is aten.scaled_dot_product_attention.default
        if is_attention and value(node).itemsize == 2:
            node.meta[SETTLED] = True


def compile_with_roundings(program: Program) -> None:
    if program.keeps_roundings and program.compile_options is not None:
        program.compile_options |= _OPTIONS
