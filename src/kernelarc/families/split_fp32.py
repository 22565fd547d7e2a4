"""FP32 products on tensor cores."""

import torch

from kernelarc.compiler.ir import Code, Kernel, Program, aten, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.products import as_product, fixed_product_nodes
from kernelarc.kernels.gemm.split import Config
from kernelarc.problem.recipe import Knobs

_MATMUL = Kernel("kernels.gemm.split", "matmul")
_KNOBS = {"block_m": [64, 128], "block_n": [64, 128], "block_k": [32, 64], "stages": [2, 3, 4]}
_USUAL = ((128, 128, 64, 3), (64, 64, 64, 3), (128, 64, 64, 4))


def _use_split(program: Program, knobs: Knobs) -> bool:
    block_m, block_n, block_k, stages = (int(str(knobs[name])) for name in _KNOBS)
    # Three sums an entry fill the registers of a warp for each 16 rows.
    changed = False
    config = Config(block_m, block_n, block_k, stages, warps=block_m // 16)
    if 4 * stages * block_k * (block_m + block_n) >= program.target.shared_memory:
        return False
    for node in fixed_product_nodes(program):
        if not (product := as_product(node)) or value(node).dtype != torch.float32:
            continue
        with program.before(node):
            call = program.call(_MATMUL, product.a, product.b(program), Code(f"split.{config!r}"), like=value(node))
            if product.addend is not None:
                call = program.call(aten.add.Tensor, call, product.addend)
        program.replace(node, call)
        changed = True
    program.prune()
    return changed


SPLIT_FP32 = Move(
    "split_fp32",
    "an FP32 product as three FP16 products on tensor cores, at FP32 accuracy",
    _use_split,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: _KNOBS,
    priors=lambda _: [dict(zip(_KNOBS, values, strict=True)) for values in _USUAL],
    phase=Phase.FP32_MATMUL,
)
