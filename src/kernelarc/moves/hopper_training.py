"""A training step's activations and their derivatives, in the epilogues of the Hopper kernel."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from kernelarc.moves.fused_products import Fused, Linear
from kernelarc.moves.hopper_gemm import choose_tiling, form_of, operands, shaped
from kernelarc.moves.move import Move
from kernelarc.moves.program import Kernel, Program, value
from kernelarc.moves.training_products import Deriving, Keeping, next_deriving, next_keeping
from kernelarc.store.records import Knobs

_KEEPING, _DERIVING = Kernel("kernels.gemm.hopper", "keeping"), Kernel("kernels.gemm.hopper", "deriving")
_TILES = {"forward_tile": range(4), "backward_tile": range(4)}


def _launch(program: Program, kernel: Kernel, linear: Linear, count: int, *arguments: Any) -> Node:
    a = linear.product.a
    likes: Any = [value(a).new_empty((*value(a).shape[:-1], len(linear.columns))) for _ in range(count)]
    return program.call(kernel, a, *arguments, like=likes)


def _replace(program: Program, call: Node, results: Sequence[tuple[Node, int]]) -> None:
    with program.before(call.next):
        taken = {index: program.call(operator.getitem, call, index) for index in sorted({at for _, at in results})}
        made = [program.cast(shaped(program, taken[at], value(old).shape), value(old).dtype) for old, at in results]
    for (old, _), new in zip(results, made, strict=True):
        old.replace_all_uses_with(new, lambda user: call < user)
    program.prune()


def _keep(program: Program, found: Keeping, rank: int) -> None:
    fused = found.fused
    linears = [linear for linear in (fused.first, fused.up) if linear]
    with program.before(fused.last):
        bs, biases = map(list, zip(*(operands(program, linear) for linear in linears), strict=True))
        call = _launch(program, _KEEPING, fused.first, 1 + len(linears), bs, biases, fused.activation)
    choose_tiling(call, form_of([fused])._replace(keeps=True), linears, {"tile": rank})
    _replace(program, call, [(fused.last, 0), *((node, 1 + half) for node, half in found.kept.items())])


def _derive(program: Program, found: Deriving, rank: int) -> None:
    linear, count = found.linear, len(found.kept)
    with program.before(first := min(found.gradients)):
        call = _launch(program, _DERIVING, linear, count, operands(program, linear)[0], found.kept, found.activation)
    form = form_of([Fused(first, frozenset(), linear, found.activation)])._replace(derives=count)
    choose_tiling(call, form, [linear], {"tile": rank})
    _replace(program, call, list(zip(found.gradients, range(count), strict=True)))


def _use_epilogues(program: Program, knobs: Knobs) -> bool:
    if program.mutates:
        return False
    while keeping := next_keeping(program):
        _keep(program, keeping, int(str(knobs["forward_tile"])))
    while deriving := next_deriving(program):
        _derive(program, deriving, int(str(knobs["backward_tile"])))
    return any(node.target in (_KEEPING, _DERIVING) for node in program.nodes)


HOPPER_TRAINING = Move(
    "hopper_training",
    "a 16-bit product with an activation whose inputs are kept, or with its derivative, as one CUDA kernel",
    _use_epilogues,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: _TILES,
)
