"""Products for scaled.cu, with their epilogues, as its launches.

Until its epilogue is known, such a product is a call of `_scaled_mm`, since that is what epilogues are found for.
"""

from typing import Any, NamedTuple

from torch.fx import Node

from kernelarc.compiler.ir import Kernel, aten, value
from kernelarc.compiler.patterns.epilogues import Epilogue, find_epilogues
from kernelarc.compiler.patterns.products import Traits
from kernelarc.compiler.patterns.stages import Linear
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program
from kernelarc.families.hopper_gemm import BUILDS
from kernelarc.kernels.gemm.tilings import Form
from kernelarc.kernels.quantised.scaled_gemm import Block
from kernelarc.kernels.quantised.scaled_hopper import SCALED_ROWS, is_one_block, ranked
from kernelarc.ops.quantised import SCALED_MATMUL

MATMUL = Kernel("kernels.quantised.scaled_gemm", "matmul", SCALED_MATMUL)
WAITING = "waiting"  # in the `meta` of such a call


class Waiting(NamedTuple):
    block: Block
    feeds_a_choice: bool


def _is_aligned(linear: Linear) -> bool:
    return linear.columns.start % SCALED_ROWS == 0


def _takes(epilogue: Epilogue) -> bool:
    stages = epilogue.stages
    calls = [product.node.meta.get(WAITING) for product in epilogue.products]
    if not (stages and calls[0] and len(set(calls)) == 1 and stages.has_only("activation", "up", "residual")):
        return False
    if len({product.scales and product.scales[0] for product in epilogue.products}) > 1 or stages.residual_first:
        return False
    # The kernel adds a bias before it rounds, and the reference may have rounded first.
    has_later_bias = any(linear.bias and linear.product.addend is None for linear in stages.linears)
    return all(map(_is_aligned, stages.linears)) and not (has_later_bias and calls[0].feeds_a_choice)


def _right_operand(program: Program, linear: Linear) -> tuple[Node, Node, Node | None]:
    product = linear.product
    assert product.scales
    b = product.rows(program)
    scales = product.scales[1]
    bias = linear.bias.vector(program) if linear.bias else None
    if linear.is_whole:
        return b, scales, bias
    start = linear.columns.start
    count = len(linear.columns)
    if len(value(scales)) > 1:
        scales = program.call(aten.narrow.default, scales, 0, start // SCALED_ROWS, -(-count // SCALED_ROWS))
    bias = bias and program.call(aten.narrow.default, bias, 0, start, count)
    return program.call(aten.narrow.default, b, 0, start, count), scales, bias


def _launch(program: Program, epilogue: Epilogue, tile: int) -> None:
    stages = epilogue.stages
    assert stages
    product = stages.first.product
    assert product.scales
    m, _, k = product.sizes
    n = len(stages.first.columns)
    like = value(product.node).new_empty((m, n))
    block = product.node.meta[WAITING].block
    form = Form(
        stages.dtype,
        parts=len(stages.linears),
        aligned=n % 8 == 0,
        bias=any(linear.bias for linear in stages.linears),
        activation=stages.activation,
        gated=stages.up is not None,
        residual=stages.residual is not None,
        scaled=value(product.a).itemsize,
        one_block=is_one_block(value(product.a).itemsize, -(-k // block[1])),
    )
    tilings = ranked(form, m, n, k)
    tiling = tilings[tile % len(tilings)]
    with program.before(epilogue.last):
        b, b_scales, bias = _right_operand(program, stages.first)
        options: dict[str, Any] = {"bias": bias, "activation": stages.activation}
        if stages.up:
            options |= zip(("up", "up_scales", "up_bias"), _right_operand(program, stages.up), strict=True)
        if stages.residual:
            options["residual"] = shaped(program, stages.residual.unpermuted(program), like.shape)
        given = {name: option for name, option in options.items() if option}
        arguments = (product.a, b, product.scales[0], b_scales, block, stages.dtype)
        call = program.call(MATMUL, *arguments, like=like, **given, tiling=tiling)
        result = epilogue.restored(program, call)
    call.meta[BUILDS] = [(form, tiling)]
    program.replace(epilogue.last, result)


def launch_waiting_products(program: Program, tile: int) -> None:
    """`tile` is a rank in each product's own list."""
    for epilogue in find_epilogues(program, _takes, traits=Traits.SCALED):
        _launch(program, epilogue, tile)
    program.prune()
