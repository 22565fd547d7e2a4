"""Keeps the reference's roundings in the calls before a quantiser, where one changed last place grows to a whole step.

Fused attention rounds its weights otherwise, and Inductor leaves out casts. Either flips about one FP4 number in a
hundred, and the next product is then off by several percent.
"""

from collections.abc import Container

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.rule import APPLY_RULE
from kernelarc.compiler.effects import may_alias
from kernelarc.compiler.ir import aten, is_tensor, operation, value
from kernelarc.compiler.passes.inductor import ROUNDED
from kernelarc.compiler.patterns.products import SETTLED, Traits, as_product
from kernelarc.compiler.program import Program

_RANKINGS = ("topk", "sort", "argsort", "argmax", "argmin")
# Inductor's own patterns would fuse attention too.
_OPTIONS = {ROUNDED: True, "eager_numerics.division_rounding": True, "pattern_matcher": False}


def is_bytes(node: Node) -> bool:
    return is_tensor(node) and value(node).itemsize == 1 and value(node).dtype != torch.bool


def feeding_choices(program: Program, rankings: Container[str] = _RANKINGS) -> set[Node]:
    """Returns the calls whose results are later quantised or ranked. There a small error can grow to a whole step."""
    found: set[Node] = set()
    for node in reversed(program.nodes):
        quantises = is_bytes(node) or operation(node) == "round" or node.target is APPLY_RULE
        if node in found or quantises or operation(node) in rankings:
            found.update(node.all_input_nodes)
    return found


def keep_roundings(program: Program) -> None:
    """16-bit attention before a quantiser stays as it is written. Products with a weight round alike in any kernel."""
    for node in filter(operation, feeding_choices(program, rankings=())):
        if not is_tensor(node) or not value(node).is_floating_point() or may_alias(node):
            continue
        program.keeps_roundings = True
        product = as_product(node, Traits.BATCHED)
        is_attention = (product and product.batch) or node.target is aten.scaled_dot_product_attention.default
        if is_attention and value(node).itemsize == 2:
            node.meta[SETTLED] = True


def compile_with_roundings(program: Program) -> None:
    if program.keeps_roundings and program.compile_options is not None:
        program.compile_options |= _OPTIONS
