"""Which moves apply to a problem on a card that is only described, and whether their kernels compile for it."""

import importlib.util
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

from kernelarc.agents.space import MOVES, Space
from kernelarc.compiler.frontend.graph_breaks.variables import Sampler
from kernelarc.compiler.sites import SITES
from kernelarc.device.offline_triton import compile_only, refills_a_tile_in_use
from kernelarc.device.target import SHARED_MEMORY, described_target
from kernelarc.guard.survey import take_survey
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.model import Problem, Record
from kernelarc.problem.reference import Reference


class MoveReport(Record):
    move: str
    state: str  # "applies", "withdrawn" (not for this card), "no match" (not for this problem) or "failed"
    detail: str = ""
    summary: str = ""


def parse_architecture(text: str) -> int:
    known = {f"sm_{capability}": capability for capability in SHARED_MEMORY}
    if text.removesuffix("a") not in known:
        raise InputError(f"--arch is one of {', '.join(known)}, not {text!r}")
    return known[text.removesuffix("a")]


def report_moves(problem: Problem, capability: int) -> list[MoveReport]:
    """On the smallest timed workload, whose reference runs once on the CPU."""
    sizes = {
        index: sum(math.prod(spec.shape or ()) for spec in workload.inputs)
        for index, workload in enumerate(problem.workloads)
        if workload.timed
    }
    problem = problem.select([min(sizes, key=sizes.__getitem__)])
    target = described_target(capability)
    reference = Reference(problem, target.device)
    survey = take_survey(reference)
    reports = []
    sampler = Sampler(reference.module, survey.inputs.editable)
    space = Space(problem, reference.function, survey.shapes, survey.gated, target, sampler=sampler)
    for name, move in MOVES.items():
        if name == SITES:  # it is made of the others
            continue
        if name not in space.knobs:
            reports.append(MoveReport(move=name, state="no match" if move.runs_on(target) else "withdrawn"))
            continue
        recipe = next(filter(space.is_valid, (space.with_needs({name: prior}) for prior in space.priors[name])), {})
        try:
            detail = _build(space.render(recipe), survey.shapes[0].seen.inputs, capability)
            reports.append(MoveReport(move=name, state="applies", detail=detail))
        except Exception as error:
            reports.append(MoveReport(move=name, state="failed", detail=one_line(error)))
    return [report.model_copy(update={"summary": MOVES[report.move].summary}) for report in reports]


def _build(candidate: Candidate, inputs: list[Any], capability: int) -> str:
    """Imports the candidate. One with Triton kernels is also run, with each launch turned into a compilation."""
    search_path = list(sys.path)
    with tempfile.TemporaryDirectory() as folder, compile_only(capability) as kernels:
        candidate.write(Path(folder))
        spec = importlib.util.spec_from_file_location(f"candidate_{candidate.id}", Path(folder) / candidate.entry)
        assert spec and spec.loader
        try:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            own = [text for path, text in candidate.files.items() if not path.startswith("reference")]
            if any("@triton.jit" in text for text in own):
                module.plan_0(*inputs)
        finally:
            sys.path[:] = search_path
    if too_large := [kernel for kernel in kernels if kernel.metadata.shared > SHARED_MEMORY[capability]]:
        raise ValueError(f"a kernel needs {too_large[0].metadata.shared} bytes of shared memory")
    if any(map(refills_a_tile_in_use, kernels)):
        raise ValueError("a kernel would overwrite a tile while a product reads it")
    return (
        f"{len(kernels)} Triton kernel{'s' if len(kernels) > 1 else ''} compiled for sm_{capability}" if kernels else ""
    )
