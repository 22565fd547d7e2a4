"""Fusion that keeps the order of every sum, for a tolerance that any other order misses.

Where results are rounded to 16 bits or TF32 between layers, one changed last place grows to a full rounding error.
Row kernels take what they can, and Inductor the rest.
"""

from collections.abc import Sequence

import torch
from torch.fx import Node

from kernelarc.compiler.ir import operation
from kernelarc.compiler.move import KnobValues, Move, each_alone
from kernelarc.compiler.passes.exact_convolutions import dense_convolutions, has_channels_first, lay_bare
from kernelarc.compiler.passes.inductor import AHEAD, ROUNDED
from kernelarc.compiler.program import Program
from kernelarc.compiler.rows.regions import find_regions
from kernelarc.compiler.rows.rewriting import gaining, has_row_kernels, self_contained, use_passes
from kernelarc.compiler.schedule import segments
from kernelarc.compiler.schedule.arrangement import arranged, is_view
from kernelarc.problem.recipe import Knobs

_CHANNELS_LAST = "channels_last"
_MOST_RUNS = 48  # each is compiled on its own
_COPIES = {"to", "contiguous", "clone", "reshape", "flatten", "cat", "stack", "repeat", "repeat_interleave", "flip"}
_COPIES |= {"roll", "constant_pad_nd", "full", "zeros", "ones", "arange", "tril", "triu", "embedding", "index_select"}
_UNTAGGED = {"where", "masked_fill", "gelu", "leaky_relu", "hardtanh", "hardswish", "relu6", "square", "rsub"}


def _is_elementwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or is_view(node) or operation(node) in _COPIES | _UNTAGGED


def _fuse(program: Program, knobs: Knobs) -> bool:
    changed = lay_bare(program, _is_elementwise, turns=bool(knobs.get(_CHANNELS_LAST)))
    kept = [node for node in segments.body(program) if operation(node) and not _is_elementwise(node)]
    for node in kept:
        node.meta[segments.AS_IT_IS] = True
    if not (kept or changed):
        return False
    if has_row_kernels(program.target):
        regions = self_contained(program, find_regions(program, _is_elementwise))
        changed |= use_passes(program, gaining(regions), {})
    if not 0 < len(segments.compilable_runs(arranged(program))) <= _MOST_RUNS:
        return changed
    program.compile_options = {ROUNDED: True, "eager_numerics.division_rounding": True}
    program.is_direct, program.is_ahead = True, bool(knobs.get(AHEAD))
    return True


def _knobs(programs: Sequence[Program]) -> KnobValues:
    """The first prior leaves the layouts alone, since every campaign tries it out, and the other runs convolutions."""
    convolutions = [one for program in programs for one in dense_convolutions(program).values()]
    return {_CHANNELS_LAST: [False, True]} if any(map(has_channels_first, convolutions)) else {}


EXACT_FUSION = Move(
    "exact_fusion",
    "pointwise calls and copies fused with the reference's roundings; sums and products stay torch's own kernels",
    _fuse,
    slot="pointwise",
    runs_on=lambda target: target.is_gpu,
    knobs=_knobs,
    priors=lambda programs: each_alone(_knobs(programs)),
)
