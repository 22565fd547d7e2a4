"""Projections of one input as one wider product."""

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Program, aten, value
from kernelarc.compiler.move import Move
from kernelarc.compiler.patterns.products import Product, find_products
from kernelarc.problem.recipe import Knobs


def _is_mergeable(product: Product) -> bool:
    bias = product.addend
    plain_bias = bias is None or (bias.op == "placeholder" and value(bias).shape == (product.sizes[1],))
    return product.has_given_weight and plain_bias


def _next_group(program: Program) -> list[Product]:
    groups: dict[tuple[Node, bool], list[Product]] = {}
    for product in filter(_is_mergeable, find_products(program)):
        groups.setdefault((product.a, product.addend is None), []).append(product)
    return next((group for group in groups.values() if len(group) > 1), [])


def _merge(program: Program, _: Knobs) -> bool:
    changed = False
    while not program.mutates and (group := _next_group(program)):
        first = group[0]
        widths = [product.sizes[1] for product in group]
        with program.before(first.node):
            weight = program.call(aten.cat.default, [product.rows(program) for product in group])
            biases = [] if first.addend is None else [program.call(aten.cat.default, [p.addend for p in group])]
            like = torch.empty(*value(first.node).shape[:-1], sum(widths), dtype=value(weight).dtype, device="meta")
            merged = program.call(aten.linear.default, first.a, weight, *biases, like=like)
            starts = [sum(widths[:index]) for index in range(len(group))]
            parts = [
                program.call(aten.narrow.default, merged, -1, *bucket) for bucket in zip(starts, widths, strict=True)
            ]
        for product, part in zip(group, parts, strict=True):
            program.replace(product.node, part)
        program.prune()
        changed = True
    return changed


MERGE_PROJECTIONS = Move("merge_projections", "projections of one input as one product, on joined weights", _merge)
