"""An activation whose inputs a backward pass needs, in the epilogue of the Hopper kernel."""

import operator

from torch.fx import Node

from kernelarc.compiler.ir import Kernel, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.epilogues import Epilogue, find_epilogues, fits_the_hopper_kernel
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program
from kernelarc.families.hopper_gemm import choose_tiling, form_of, has_fixed_weights, operands
from kernelarc.ops.products import KEEPING
from kernelarc.problem.recipe import Knobs

_KEEPING = Kernel("kernels.gemm.hopper", "keeping", KEEPING)


def _kept_halves(epilogue: Epilogue) -> dict[Node, int]:
    """Each value from before the activation that is needed later, and which half it is. Empty if that is no site."""
    stages = epilogue.stages
    if not (stages and stages.activation and stages.has_only("activation", "up") and fits_the_hopper_kernel(epilogue)):
        return {}
    kept = {}
    for node in sorted(epilogue.inside - {epilogue.last}):
        if not epilogue.inside.issuperset(node.users):
            half = epilogue.known.get(node)
            if not (half and half.has_only() and half.first in stages.linears) or epilogue.axes[node].is_permuted:
                return {}
            kept[node] = stages.linears.index(half.first)
    return kept


def _rewrite(program: Program, epilogue: Epilogue, knobs: Knobs) -> None:
    stages = epilogue.stages
    assert stages
    a = stages.first.product.a
    shape = (*value(a).shape[:-1], len(stages.first.columns))
    likes = [value(a).new_empty(shape) for _ in range(1 + len(stages.linears))]
    kept = _kept_halves(epilogue)
    with program.before(epilogue.last):
        bs, biases = map(list, zip(*(operands(program, linear) for linear in stages.linears), strict=True))
        call = program.call(_KEEPING, a, bs, biases, stages.activation, like=likes)  # type: ignore[arg-type]
        result, *halves = (program.call(operator.getitem, call, index) for index in range(len(likes)))
        for old, index in kept.items():
            new = program.cast(shaped(program, halves[index], value(old).shape), value(old).dtype)
            old.replace_all_uses_with(new, lambda user: user not in epilogue.inside)
        result = epilogue.restored(program, result)
    choose_tiling(call, form_of([stages])._replace(keeps=True), stages.linears, knobs)
    program.replace(epilogue.last, result)


def _use_epilogue(program: Program, knobs: Knobs) -> bool:
    found = find_epilogues(program, lambda one: has_fixed_weights(one) and bool(_kept_halves(one)), closed=False)
    for epilogue in found:
        _rewrite(program, epilogue, knobs)
    program.prune()
    return bool(found)


HOPPER_TRAINING = Move(
    "hopper_training",
    "a 16-bit product or gated pair with its activation, as one CUDA kernel that also stores what the gradient needs",
    _use_epilogue,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: {"tile": range(4)},
    phase=Phase.TRAINING,
)
