"""How operands lie in memory, and which buffers are reused."""

from collections.abc import Sequence

from torch.fx import Node

from kernelarc.compiler.effects import may_alias
from kernelarc.compiler.ir import aten, is_tensor, operation, sibling, sole_user, value
from kernelarc.compiler.move import KnobValues, Move
from kernelarc.compiler.patterns.products import Product, as_product, find_products, product_nodes
from kernelarc.compiler.program import Program
from kernelarc.problem.recipe import Knobs

_POINTWISE = {"add", "sub", "mul", "div", "neg", "exp", "tanh", "sigmoid", "relu", "silu", "rsqrt", "masked_fill"}


def _relaid(program: Program, product: Product, knobs: Knobs) -> Node:
    m, _, k = product.sizes
    b = product.b(program)
    if knobs["transpose_weight"] and product.b_value.is_contiguous():
        b = program.transposed(program.call(aten.contiguous.default, program.transposed(b)))
    elif knobs["transpose_weight"]:
        b = program.call(aten.contiguous.default, b)
    if knobs["swap_operands"]:
        rows = program.call(aten.reshape.default, product.a, [m, k])
        swapped = program.call(aten.matmul.default, program.transposed(b), program.transposed(rows))
        result = program.call(aten.reshape.default, program.transposed(swapped), list(value(product.node).shape))
    else:
        result = program.call(aten.matmul.default, product.a, b, like=value(product.node))
    return result if product.addend is None else program.call(aten.add.Tensor, result, product.addend)


def _strided_batches(program: Program) -> list[tuple[Node, Node]]:
    products = [node for node in program.nodes if node.target is aten.matmul.default and not as_product(node)]
    operands = [(node, operand) for node in products for operand in node.all_input_nodes]
    return [(node, operand) for node, operand in operands if not value(operand).is_contiguous()]


def _change_layout(program: Program, knobs: Knobs) -> bool:
    nodes = product_nodes(program) if knobs["transpose_weight"] or knobs["swap_operands"] else []
    batches = _strided_batches(program) if knobs["pack_batches"] else []
    for node, operand in batches:
        with program.before(node):
            node.replace_input_with(operand, program.call(aten.contiguous.default, operand))
    for node in nodes:
        if product := as_product(node):
            with program.before(node):
                result = _relaid(program, product, knobs)
            program.replace(node, result)
    program.prune()
    return bool(nodes or batches)


def _layout_knobs(programs: Sequence[Program]) -> KnobValues:
    weights = [False, True] if any(map(find_products, programs)) else [False]
    batches = [False, True] if any(map(_strided_batches, programs)) else [False]
    return {"transpose_weight": weights, "swap_operands": weights, "pack_batches": batches}


def _layout_priors(programs: Sequence[Program]) -> list[Knobs]:
    knobs = _layout_knobs(programs)
    return [{name: name == chosen for name in knobs} for chosen, values in knobs.items() if True in values]


def _can_overwrite(operand: Node, node: Node) -> bool:
    if not is_tensor(operand) or operand.meta.get("hoisted") or sole_user(operand) is not node:
        return False
    is_alike = value(operand).shape == value(node).shape and value(operand).dtype == value(node).dtype
    return is_alike and bool(operand.meta.get("reuses") or not may_alias(operand))


def _reuse_buffers(program: Program, _: Knobs) -> bool:
    changed = False
    for node in program.nodes:
        name = operation(node)
        if name not in _POINTWISE or node.meta.get("hoisted") or not (in_place := sibling(node, f"{name}_")):
            continue
        commutes = name in ("add", "mul") and len(node.args) == 2 and not node.kwargs
        for operands in (node.args, node.args[::-1]) if commutes else (node.args,):
            if isinstance(operands[0], Node) and _can_overwrite(operands[0], node):
                node.target = in_place
                node.args = operands
                node.meta["reuses"] = True
                changed = True
                break
    return changed


LAYOUT = Move(
    "layout",
    "operands in another memory order: a transposed weight, a swapped product, packed batches",
    _change_layout,
    knobs=_layout_knobs,
    priors=_layout_priors,
)
IN_PLACE = Move(
    "in_place", "pointwise calls overwrite a temporary, where nothing else reads it", _reuse_buffers, "pointwise"
)
