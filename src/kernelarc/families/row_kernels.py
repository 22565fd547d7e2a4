"""Pointwise calls and reductions as generated CUDA kernels, each of which passes once over its rows."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor

from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.codegen.row_passes import module_of
from kernelarc.compiler.interpreter import replay
from kernelarc.compiler.ir import Code, Kernel
from kernelarc.compiler.move import KnobValues, Move, Phase, each_alone
from kernelarc.compiler.program import Program
from kernelarc.compiler.rows.regions import Region, find_regions
from kernelarc.ops.operators import Generated
from kernelarc.ops.rows import ROW_PASS
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.recipe import Knobs

_RUN = Kernel("kernels.rows.row_pass", "run", ROW_PASS)
_KNOBS: KnobValues = {"elements": [0, 8, 16, 32], "threads": [0, 128, 256, 512]}


def _plain(region: Region) -> Callable[..., list[Tensor]]:
    calls = replay(region.inputs, region.calls, list(region.results))
    buffers = [buffer for _, buffer in region.schedule.outline.results]

    def function(*inputs: Tensor) -> list[Tensor]:
        pairs = zip(calls(*inputs), buffers, strict=True)
        return [result.new_empty_strided(shape, strides).copy_(result) for result, (shape, strides, _) in pairs]

    return function


def _carried(program: Program, region: Region) -> Code:
    source = module_of(region.schedule, PACKAGE)
    module = f"rows_{content_hash(source)}"
    program.files[f"{module}.py"] = source
    return Code(f"{module}.PASS", Generated(module_of(region.schedule, "kernelarc"), "PASS", _plain(region)))


def use_passes(program: Program, regions: list[Region], knobs: Knobs) -> bool:
    """Replaces the last first, so that no input has been replaced before it is used."""
    settings = {name: setting for name, setting in knobs.items() if setting}
    carried = [_carried(program, region) for region in regions]
    for region, code in zip(reversed(regions), reversed(carried), strict=True):
        buffers = [buffer for _, buffer in region.schedule.outline.results]
        like = [torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype in buffers]
        with program.before(region.results[0]):
            call = program.call(_RUN, code, list(region.inputs), like=like, **settings)  # type: ignore[arg-type]
            results = [program.call(operator.getitem, call, index, like=one) for index, one in enumerate(like)]
        for old, new in zip(region.results, results, strict=True):
            old.replace_all_uses_with(new)
    if regions:
        program.restore_order()
        program.prune()
    return bool(regions)


def _use_kernels(program: Program, knobs: Knobs) -> bool:
    return use_passes(program, find_regions(program), knobs)


ROW_KERNELS = Move(
    "row_kernels",
    "pointwise calls, reductions along rows and column sums in one generated pass, with the reference's roundings",
    _use_kernels,
    runs_on=lambda target: target.capability >= 90,
    knobs=lambda _: _KNOBS,
    priors=lambda _: each_alone(_KNOBS),
    phase=Phase.OTHER,
    strategy="fusion",
)
