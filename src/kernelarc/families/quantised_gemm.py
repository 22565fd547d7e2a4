"""Products of FP8 and FP4 operands: each quantiser as one pass, and the product on tensor cores."""

from torch.fx import Node

from kernelarc.compiler.ir import has_fixed_sizes, operation
from kernelarc.compiler.move import KnobValues, Move, Phase, each_alone
from kernelarc.compiler.passes.largest import measure_once
from kernelarc.compiler.passes.loops import batch_loops, drop_unread_buffers, stack_buffers
from kernelarc.compiler.passes.quantised_operands import Operands
from kernelarc.compiler.passes.roundings import is_bytes, keep_roundings
from kernelarc.compiler.patterns.formulas import loads_in
from kernelarc.compiler.patterns.products import Product, Traits, as_product, find_products
from kernelarc.compiler.patterns.quantised import is_quantised
from kernelarc.compiler.program import Program
from kernelarc.families.quantised_products import AUTO, Rewriter
from kernelarc.families.scaled_launches import launch_waiting_products
from kernelarc.ops.quantised import FP8_CAPABILITY
from kernelarc.problem.recipe import Knobs

_TRAITS = Traits.BATCHED | Traits.SCALED
_KNOBS: KnobValues = {
    "cores": [AUTO, "fp8", "16-bit"],
    "roundings": [True, False],
    "kernel": [AUTO, "library", "triton"],
    "tile": range(6),  # a rank in each product's own list
}


def _fixed_products(program: Program) -> list[Product]:
    return [product for product in find_products(program, _TRAITS) if has_fixed_sizes(product.node)]


def _may_quantise(program: Program) -> bool:
    """A quick look, which spares all other programs the reading of their operands."""
    names = set(map(operation, program.nodes))
    takes_magnitudes = "linalg_vector_norm" in names or ("abs" in names and not names.isdisjoint(("amax", "max")))
    return takes_magnitudes or any(map(is_bytes, program.nodes))


def _has_quantised_operands(program: Program) -> bool:
    operands = Operands(program)
    return any(is_quantised(x) for product in _fixed_products(program) for x in operands.of(product))


def _is_one_formula(program: Program, node: Node) -> bool:
    """Whether a product of stacks is quantised, and needs neither stack in memory."""
    product = as_product(node, _TRAITS)
    assert product
    formulas = Operands(program).of(product)
    stacks = {product.a, product.weight}
    return any(map(is_quantised, formulas)) and all(load.detail.node not in stacks for load in loads_in(*formulas))


def _move_operands_before(node: Node) -> None:
    """Two products may share a pass, and the one for which it was made may end later."""
    for operand in node.all_input_nodes:
        if operand > node:
            node.prepend(operand)
            _move_operands_before(operand)


def _rewritten(program: Program, knobs: Knobs) -> Program | None:
    """Returns a copy in which products of the Hopper kernel are still waiting, or None if nothing changes."""
    if not _has_quantised_operands(program):
        return None
    program = program.copy()
    measure_once(program)
    stack_buffers(program)
    batch_loops(program, lambda node: _is_one_formula(program, node))
    rewriter = Rewriter(program, knobs)
    changed = False
    for node in [product.node for product in _fixed_products(program)]:
        if product := as_product(node, _TRAITS):
            changed |= rewriter.rewrite(product)
    drop_unread_buffers(program)
    for node in program.nodes:
        _move_operands_before(node)
    return program if changed else None


def _use_tensor_cores(program: Program, knobs: Knobs) -> bool:
    if not _may_quantise(program):
        return False
    # Reading a loop's operands takes seconds, and a search applies this to the same graph again and again.
    calls = tuple((node.name, node.target) for node in program.nodes)
    key = (_rewritten, knobs["cores"], knobs["kernel"], program.sizes is None, calls)
    if key not in program.findings:
        program.findings[key] = _rewritten(program, knobs)
    if program.findings[key] is None:
        return False
    program.continue_from(program.findings[key])
    launch_waiting_products(program, int(str(knobs["tile"])))
    if knobs["roundings"]:
        keep_roundings(program)
    return True


QUANTISED_GEMM = Move(
    "quantised_gemm",
    "FP8 and FP4 products on tensor cores, each operand quantised by one pass with the reference's bits",
    _use_tensor_cores,
    runs_on=lambda target: target.capability >= FP8_CAPABILITY,
    knobs=lambda _: _KNOBS,
    priors=lambda _: each_alone({**_KNOBS, "tile": range(3)}),
    phase=Phase.PREPARATION,
    strategy="quantised",
)
