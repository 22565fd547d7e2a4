"""Projections of one input as one wider product."""

import itertools

from torch.fx import Node

from kernelarc.compiler.ir import aten, value
from kernelarc.compiler.move import Move
from kernelarc.compiler.patterns.products import Product, as_product, find_products
from kernelarc.compiler.program import Program
from kernelarc.problem.recipe import Knobs


def _is_mergeable(product: Product) -> bool:
    bias = product.addend
    plain_bias = bias is None or (bias.op == "placeholder" and value(bias).shape == (product.sizes[1],))
    return product.has_given_weight and plain_bias


def _groups(program: Program) -> list[list[Node]]:
    groups: dict[tuple[Node, bool], list[Node]] = {}
    for product in filter(_is_mergeable, find_products(program)):
        groups.setdefault((product.a, product.addend is None), []).append(product.node)
    return [group for group in groups.values() if len(group) > 1]


def _join(program: Program, group: list[Product]) -> None:
    first = group[0]
    widths = [product.sizes[1] for product in group]
    with program.before(first.node):
        weight = program.call(aten.cat.default, [product.rows(program) for product in group])
        biases = [] if first.addend is None else [program.call(aten.cat.default, [one.addend for one in group])]
        like = value(first.node).new_empty((*value(first.node).shape[:-1], sum(widths)))
        merged = program.call(aten.linear.default, first.a, weight, *biases, like=like)
        places = zip(itertools.accumulate(widths, initial=0), widths, strict=False)
        parts = [program.call(aten.narrow.default, merged, -1, start, width) for start, width in places]
    for product, part in zip(group, parts, strict=True):
        program.replace(product.node, part)


def _merge(program: Program, _: Knobs) -> bool:
    groups = _groups(program)
    for nodes in groups:  # each is read when its turn comes, since an earlier one may have replaced its input
        _join(program, [product for node in nodes if (product := as_product(node))])
    return bool(groups)


MERGE_PROJECTIONS = Move("merge_projections", "projections of one input as one product, on joined weights", _merge)
