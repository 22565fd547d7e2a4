"""An activation whose inputs a backward pass needs, in the epilogue of the Hopper kernel."""

import operator

from torch.fx import Node

from kernelarc.compiler.ir import Kernel, Program, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.fused_products import Fused, readings
from kernelarc.families.hopper_gemm import choose_tiling, form_of, operands, shaped
from kernelarc.problem.recipe import Knobs

_KEEPING = Kernel("kernels.gemm.hopper", "keeping")


def _next_found(program: Program) -> tuple[Fused, dict[Node, int]] | None:
    """With each value from before the activation that is needed later, and which half it is."""
    known = readings(program)
    for fused in reversed(known.values()):
        halves, dtype = [fused.first, fused.up], value(fused.first.product.node).dtype
        needed = sorted(node for node in fused.inside - {fused.last} if not fused.inside.issuperset(node.users))
        if not (needed and fused.activation and not fused.residual and value(fused.last).dtype == dtype):
            continue
        are_halves = all(node in known and known[node].is_bare and known[node].first in halves for node in needed)
        is_in_time = all(fused.last < user for node in needed for user in node.users.keys() - fused.inside)
        if are_halves and is_in_time and fused.inside.isdisjoint(half.bias for half in halves if half):
            return fused, {node: halves.index(known[node].first) for node in needed}
    return None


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
    program.prune()


def _use_epilogue(program: Program, knobs: Knobs) -> bool:
    changed = False
    while not program.mutates and (found := _next_found(program)):
        _rewrite(program, *found, knobs)
        changed = True
    return changed


HOPPER_TRAINING = Move(
    "hopper_training",
    "a 16-bit product or gated pair with its activation, as one CUDA kernel that also stores what the gradient needs",
    _use_epilogue,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: {"tile": range(4)},
    phase=Phase.TRAINING,
)
