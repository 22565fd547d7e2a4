"""The steps of `kernelarc.optimize` without its search: the plans are those of a given recipe."""

import dataclasses
import tempfile
from pathlib import Path
from typing import NamedTuple

from kernelarc.agents.space import Space
from kernelarc.api.loading import plans_of
from kernelarc.api.search import Result
from kernelarc.capture import sizes
from kernelarc.capture.capture import Capture
from kernelarc.compiler.frontend.graph_breaks.variables import Sampler
from kernelarc.device.target import present_target
from kernelarc.guard.survey import take_survey
from kernelarc.problem.model import Problem, Tolerance
from kernelarc.problem.reference import Reference
from kernelarc.runtime.kernel import Kernel


class Planned(NamedTuple):
    capture: Capture
    reference: Reference
    space: Space

    def result(self, recipe=None):
        source = self.space.render(recipe or {"inductor": {}})
        kernel = Kernel(self.capture.function, plans_of(source), self.capture.interface)
        return Result(kernel, {"eager": 1.0}, Path(), 0, {}, source)

    def kernel(self, recipe=None):
        return self.result(recipe).kernel


def planned_for(capture, problem, target=None, **demands):
    problem = Problem.model_validate_json(problem.model_dump_json()).model_copy(update={"files": problem.files})
    reference = Reference(problem, capture.device)
    survey = take_survey(reference)
    target = target or present_target(capture.device)
    sampler = Sampler(reference.module, survey.inputs.editable)
    space = Space(problem, reference.function, survey.shapes, survey.gated, target, sampler=sampler, **demands)
    return Planned(capture, reference, space)


def plan(
    function, examples, *, trains=False, dynamic=None, axes=None, check=None, make_inputs=None, traced=True, target=None
):
    given = [name for name, value in (("check", check), ("make_inputs", make_inputs)) if value]
    capture = Capture(function, examples, trains, given)
    samples = sizes.plan_samples(capture.examples, sizes.read_ranges(dynamic or {}), axes, bool(make_inputs))
    with tempfile.TemporaryDirectory() as scratch:  # the survey reads every tensor, and the reference holds them
        problem = capture.problem(Path(scratch), Tolerance(), check, make_inputs, samples)
        planned = planned_for(capture, problem, target)
    causes = [program.untraced_because for program in planned.space.programs]
    assert any(causes) != traced, causes
    return planned


def instead_of_searching(monkeypatch, folder, searches):
    """Each campaign ends at once, with the traced function. Its problem and options are added to `searches`."""

    def search(capture, problem, options, *_):
        searches.append((problem, options))
        return dataclasses.replace(planned_for(capture, problem).result(), folder=folder)

    for module in ("search", "model"):
        monkeypatch.setattr(f"kernelarc.api.{module}.search", search)
