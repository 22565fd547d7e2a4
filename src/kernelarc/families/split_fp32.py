"""FP32 products on tensor cores."""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, Program, aten, has_fixed_sizes, value
from kernelarc.compiler.move import KnobValues, Move, Phase
from kernelarc.compiler.patterns.epilogues import Epilogue, find_epilogues, in_groups
from kernelarc.compiler.patterns.products import Product
from kernelarc.families.hopper_gemm import BUILDS, operands
from kernelarc.kernels.gemm.ranking import ranked
from kernelarc.kernels.gemm.split import form_of, is_worth_splitting
from kernelarc.kernels.gemm.tilings import Tiling
from kernelarc.ops.products import MATMUL, PROJECTIONS
from kernelarc.problem.recipe import Knobs

_MATMUL = Kernel("kernels.gemm.split", "matmul", MATMUL)
_PROJECTIONS = Kernel("kernels.gemm.split", "projections", PROJECTIONS)
_AUTO = "auto"
_KNOBS: KnobValues = {"block_m": [_AUTO, 128, 64], "block_n": [_AUTO, 128, 112, 96, 80, 64], "stages": [_AUTO, 4, 3, 2]}
_USUAL = ((_AUTO, _AUTO), (128, 128), (128, 96), (128, 64), (64, 64))


def _takes(epilogue: Epilogue) -> bool:
    """The kernel adds a bias, and no more."""
    stages = epilogue.stages
    is_biased = not epilogue.steps or bool(stages and stages.has_only() and stages.first.is_whole)
    node = epilogue.products[0].node
    return is_biased and value(node).dtype == torch.float32 and has_fixed_sizes(node)


def _tiling(product: Product, knobs: Knobs) -> Tiling:
    m, n, k = product.sizes
    tilings = ranked(form_of(n, k), m, (n,), k)
    sides = [name for name in ("block_m", "block_n") if knobs[name] != _AUTO]
    best = next((one for one in tilings if all(getattr(one, name) == knobs[name] for name in sides)), tilings[0])
    return best if knobs["stages"] == _AUTO else best._replace(stages=min(best.stages, int(str(knobs["stages"]))))


def _operands(program: Program, epilogue: Epilogue) -> tuple[Node, Node | None]:
    stages = epilogue.stages
    return operands(program, stages.first) if stages else (epilogue.products[0].b(program), None)


def _rewrite(program: Program, group: Sequence[Epilogue], knobs: Knobs) -> None:
    products = [epilogue.products[0] for epilogue in group]
    a = products[0].a
    likes = [value(a).new_empty(value(product.node).shape) for product in products]
    tilings = [_tiling(product, knobs) for product in products]
    with program.before(group[0].last):
        bs, biases = map(list, zip(*(_operands(program, epilogue) for epilogue in group), strict=True))
        if len(group) == 1:
            call = program.call(_MATMUL, a, bs[0], biases[0], tilings[0], like=likes[0])
            has_other_addend = products[0].addend is not None and biases[0] is None
            results = [program.call(aten.add.Tensor, call, products[0].addend) if has_other_addend else call]
        else:
            call = program.call(_PROJECTIONS, a, bs, biases, tilings, like=likes)  # type: ignore[arg-type]
            results = [program.call(operator.getitem, call, index) for index in range(len(group))]
        results = [epilogue.restored(program, result) for epilogue, result in zip(group, results, strict=True)]
    call.meta[BUILDS] = [(form_of(*one.sizes[1:]), tiling) for one, tiling in zip(products, tilings, strict=True)]
    for epilogue, result in zip(group, results, strict=True):
        program.replace(epilogue.last, result)


def _use_split(program: Program, knobs: Knobs) -> bool:
    """Unless a knob names a tile, small products stay with the library."""
    epilogues = find_epilogues(program, _takes)
    if knobs["block_m"] == knobs["block_n"] == _AUTO:
        epilogues = [epilogue for epilogue in epilogues if is_worth_splitting(*epilogue.products[0].sizes)]
    for group in in_groups(epilogues):
        _rewrite(program, group, knobs)
    program.prune()
    return bool(epilogues)


SPLIT_FP32 = Move(
    "split_fp32",
    "an FP32 product and its bias as three FP16 products on tensor cores, at FP32 accuracy",
    _use_split,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: _KNOBS,
    priors=lambda _: [{"block_m": block_m, "block_n": block_n, "stages": _AUTO} for block_m, block_n in _USUAL],
    phase=Phase.FP32_MATMUL,
)
