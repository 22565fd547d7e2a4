"""An activation whose inputs a backward pass needs, in the epilogue of the Hopper kernel."""

import operator

from torch.fx import Node

from kernelarc.compiler.ir import Kernel, Program, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.fused_products import Fused, readings
from kernelarc.families.hopper_gemm import choose_tiling, form_of, operands, shaped
from kernelarc.problem.recipe import Knobs

_KEEPING = Kernel("kernels.gemm.hopper", "keeping")


def _kept_halves(fused: Fused, known: dict[Node, Fused]) -> dict[Node, int]:
    """Each value from before the activation that is needed later, and which half it is. Empty if that is no site."""
    halves = [fused.first, fused.up]
    if not fused.activation or fused.residual or value(fused.last).dtype != value(fused.first.product.node).dtype:
        return {}
    needed = sorted(node for node in fused.inside - {fused.last} if not fused.inside.issuperset(node.users))
    are_halves = all(node in known and known[node].is_bare and known[node].first in halves for node in needed)
    is_in_time = all(fused.last < user for node in needed for user in node.users.keys() - fused.inside)
    if not (are_halves and is_in_time and fused.inside.isdisjoint(half.bias for half in halves if half)):
        return {}
    return {node: halves.index(known[node].first) for node in needed}


def _rewrite(program: Program, fused: Fused, kept: dict[Node, int], knobs: Knobs) -> None:
    linears = [linear for linear in (fused.first, fused.up) if linear]
    a = fused.first.product.a
    likes = [value(a).new_empty((*value(a).shape[:-1], len(fused.first.columns))) for _ in range(1 + len(linears))]
    places = {fused.last: 0} | {node: 1 + half for node, half in kept.items()}
    with program.before(fused.last):
        bs, biases = map(list, zip(*(operands(program, linear) for linear in linears), strict=True))
        call = program.call(_KEEPING, a, bs, biases, fused.activation, like=likes)  # type: ignore[arg-type]
        results = [program.call(operator.getitem, call, index) for index in range(len(likes))]
        for old, index in places.items():
            new = program.cast(shaped(program, results[index], value(old).shape), value(old).dtype)
            old.replace_all_uses_with(new, lambda user: user not in fused.inside)
    choose_tiling(call, form_of([fused])._replace(keeps=True), linears, knobs)
    program.erase(fused.last)


def _use_epilogue(program: Program, knobs: Knobs) -> bool:
    """From the last product backwards, so that no operand has been replaced before it is used."""
    known = readings(program)
    taken: set[Node] = set()
    for fused in reversed(known.values()):
        if taken.isdisjoint(fused.inside) and (kept := _kept_halves(fused, known)):
            _rewrite(program, fused, kept, knobs)
            taken |= fused.inside
    program.prune()
    return bool(taken)


HOPPER_TRAINING = Move(
    "hopper_training",
    "a 16-bit product or gated pair with its activation, as one CUDA kernel that also stores what the gradient needs",
    _use_epilogue,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: {"tile": range(4)},
    phase=Phase.TRAINING,
)
