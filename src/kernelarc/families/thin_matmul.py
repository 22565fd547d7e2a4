"""Matmuls of few rows, with the norm before them and their epilogues, as launches of the thin kernel."""

import operator
from typing import Any

from torch.fx import Node

from kernelarc.compiler.ir import Kernel, value
from kernelarc.compiler.move import KnobValues, Move, Phase, each_alone
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.patterns.thin import Prologue, ThinMatmul, find_thin_matmuls
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import tuned
from kernelarc.families.hopper_gemm import operands, stages_of
from kernelarc.kernels.thin import plain, tilings
from kernelarc.ops.operators import Operator
from kernelarc.problem.recipe import Knobs

LINEARS = Kernel("kernels.thin.thin", "linears", Operator("thin_linears", plain.linears), preloads=(1,))
_KNOBS: KnobValues = {"depth": ["auto", 512, 1024, 256], "kilobytes": [112, 80]}
_FEW_ROWS = 8


def _prologue_options(prologue: Prologue, keeps_normed: bool) -> dict[str, Any]:
    return {
        "norm": prologue.outer.norm,
        "norm_vectors": prologue.outer.vectors,
        "skip": prologue.skip,
        "inner_norm": prologue.inner and prologue.inner.norm,
        "inner_vectors": prologue.inner and prologue.inner.vectors,
        "keeps_normed": keeps_normed,
    }


def _rewrite(program: Program, thin: ThinMatmul, knobs: Knobs) -> list[Node]:
    """Adds the launch, and returns what takes the place of each of its `results`."""
    group = stages_of(thin.epilogues)
    first = group[0]
    prologue = thin.prologue
    a = prologue.source if prologue else first.first.product.a
    likes = [value(a).new_empty((*value(a).shape[:-1], len(stages.first.columns))) for stages in group]
    pairs = [operands(program, linear) for stages in group for linear in stages.linears]
    options: dict[str, Any] = {
        "biases": [bias for _, bias in pairs],
        "factors": [stages.factor for stages in group],
        "scale": first.scale and first.scale.vector(program),
        "shift": first.shift and first.shift.vector(program),
        "activation": first.activation,
        "gated": first.up is not None,
        "residual": first.residual and shaped(program, first.residual.unpermuted(program), likes[0].shape),
        "residual_first": first.residual_first,
    }
    given_back: list[Node] = []
    if prologue:
        options |= _prologue_options(prologue, keeps_normed=prologue.normed in thin.kept)
        if prologue.skip:
            given_back.append(prologue.outer.source)
        if prologue.normed in thin.kept:
            given_back.append(prologue.normed)
    chosen = tilings.Knobs(**{name: given for name, given in knobs.items() if given != "auto"})  # type: ignore[arg-type]
    if chosen != tilings.Knobs():
        options["knobs"] = chosen
    options = {name: given for name, given in options.items() if (any(given) if type(given) is list else given)}
    likes += [value(a).new_empty(value(a).shape) for _ in given_back]
    weights = [program.transposed(b) for b, _ in pairs]
    call = program.call(LINEARS, a, weights, like=likes, **options)  # type: ignore[arg-type]
    parts = [program.call(operator.getitem, call, index) for index in range(len(likes))]
    results = [epilogue.restored(program, part) for epilogue, part in zip(thin.epilogues, parts, strict=False)]
    return results + [parts[len(group) + given_back.index(node)] for node in thin.kept]


def _is_left_to_others(thin: ThinMatmul) -> bool:
    """Each block reads all of the input. With many rows that costs more than it saves, unless something is fused."""
    [first, *others] = stages_of(thin.epilogues)
    is_bare = not (thin.prologue or others) and first.has_only()
    return is_bare and tuned(thin.products[0].sizes[0]) > _FEW_ROWS


def _use_kernel(program: Program, knobs: Knobs) -> bool:
    """At its first knobs, it leaves those sites alone where it expects to lose."""
    found = find_thin_matmuls(program)
    if all(knobs[name] == values[0] for name, values in _KNOBS.items()):
        found = [thin for thin in found if not _is_left_to_others(thin)]
    for thin in found:
        with program.before(thin.place):
            results = _rewrite(program, thin, knobs)
        for old, new in zip(thin.results, results, strict=True):
            program.replace(old, new)
    program.prune()
    return bool(found)


THIN_MATMUL = Move(
    "thin_matmul",
    "16-bit products of up to 16 rows, with the norm before them and their epilogue, as one CUDA kernel",
    _use_kernel,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: _KNOBS,
    priors=lambda _: each_alone(_KNOBS),
    phase=Phase.THIN_MATMUL,
)
