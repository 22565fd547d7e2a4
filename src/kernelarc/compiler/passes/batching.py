"""Small products of one shape that do not depend on each other, as one batched product."""

from torch.fx import Node

from kernelarc.compiler.ir import RETURNED_VIEW, aten, value
from kernelarc.compiler.move import Move
from kernelarc.compiler.patterns.products import Product, as_product, find_products
from kernelarc.compiler.program import Program
from kernelarc.problem.recipe import Knobs

_MOST_ENTRIES = 1 << 20  # of a result; a larger one keeps a GPU busy by itself


def _depths(program: Program) -> dict[Node, int]:
    """The most products on any way to each node. So those of one depth are independent."""
    depths: dict[Node, int] = {}
    for node in program.nodes:
        depths[node] = max(map(depths.__getitem__, node.all_input_nodes), default=0) + bool(as_product(node))
    return depths


def _groups(program: Program, depths: dict[Node, int]) -> list[list[Node]]:
    groups: dict[tuple[object, ...], list[Product]] = {}
    for product in find_products(program):
        m, n, _ = product.sizes
        addend = product.addend
        if m * n <= _MOST_ENTRIES and (addend is None or value(addend).shape == (n,)):
            kind = depths[product.node], str((value(product.a).shape, n)), value(product.a).dtype, addend is None
            groups.setdefault(kind, []).append(product)
    # Projections of one input are better merged.
    return [[one.node for one in group] for group in groups.values() if len({one.a for one in group}) > 1]


def _join(program: Program, group: list[Product]) -> None:
    def stacked(nodes: list[Node | None], *shape: int) -> Node:
        return program.call(aten.reshape.default, program.call(aten.stack.default, nodes), [len(group), *shape])

    m, n, k = group[0].sizes
    shape = value(group[0].node).shape
    with program.before(group[0].node):
        a = stacked([one.a for one in group], m, k)
        b = stacked([one.rows(program) for one in group], n, k)
        biases = [] if group[0].addend is None else [stacked([one.addend for one in group], 1, n)]
        result = program.call(aten.baddbmm.default if biases else aten.bmm.default, *biases, a, program.transposed(b))
        result = program.call(aten.reshape.default, result, [len(group), *shape])
        parts = [program.call(aten.select.int, result, 0, index) for index in range(len(group))]
    for product, part in zip(group, parts, strict=True):
        program.replace(product.node, part)


def _batch(program: Program, _: Knobs) -> bool:
    if not (groups := _groups(program, depths := _depths(program))):
        return False
    *calls, output = program.nodes
    for node in sorted(calls, key=lambda node: (RETURNED_VIEW in node.meta, depths[node], not as_product(node))):
        output.prepend(node)  # a loop's later operands now come before its first product
    for nodes in groups:
        _join(program, [product for node in nodes if (product := as_product(node))])
    program.prune()
    return True


BATCH_PRODUCTS = Move("batch_products", "small independent products of one shape as one batched product", _batch)
