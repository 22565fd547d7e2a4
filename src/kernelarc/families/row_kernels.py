"""Pointwise calls and reductions as generated CUDA kernels, each of which passes once over its rows."""

from kernelarc.compiler.move import KnobValues, Move, each_alone
from kernelarc.compiler.program import Program
from kernelarc.compiler.rows.regions import find_regions
from kernelarc.compiler.rows.rewriting import beating_inductor, gaining, has_row_kernels, self_contained, use_passes
from kernelarc.compiler.rows.split_sums import has_sums_to_split, split_sums
from kernelarc.problem.recipe import Knobs

_EVERYWHERE = "everywhere"
_KNOBS: KnobValues = {_EVERYWHERE: [False, True], "elements": [0, 8, 16, 32], "threads": [0, 128, 256, 512]}


def _use_kernels(program: Program, knobs: Knobs) -> bool:
    if program.is_bucketed:  # few of its calls have fixed sizes, and those would only cut Inductor's runs
        return False
    trial = program
    if has_sums_to_split(program):
        trial = program.copy()
        split_sums(trial)
    regions = find_regions(trial)
    if not knobs.get(_EVERYWHERE):
        regions = self_contained(trial, regions)
    tiling: Knobs = {name: setting for name, setting in knobs.items() if setting and name != _EVERYWHERE}
    changed = use_passes(trial, gaining(regions), tiling)
    if changed and trial is not program:
        program.continue_from(trial)
    return changed


def _use_for_norms(program: Program, _: Knobs) -> bool:
    if program.is_bucketed:
        return False
    return use_passes(program, self_contained(program, beating_inductor(find_regions(program))), {})


ROW_KERNELS = Move(
    "row_kernels",
    "pointwise calls, reductions along rows and column sums in one generated pass, with the reference's roundings",
    _use_kernels,
    runs_on=has_row_kernels,
    knobs=lambda _: _KNOBS,
    priors=lambda _: each_alone(_KNOBS),
    strategy="fusion",
)
NORM_KERNELS = Move(
    "norm_kernels",
    "only the large passes that reduce, such as a norm or its gradients, where Inductor compiles all else anyway",
    _use_for_norms,
    runs_on=has_row_kernels,
    strategy="fusion",
)
