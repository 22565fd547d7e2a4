import math

import pytest
import torch

from kernelarc.agents.space import Space
from kernelarc.api.loading import import_anew, unpacked
from kernelarc.compiler.frontend.graph_breaks.variables import Sampler
from kernelarc.compiler.frontend.scalars import Varying
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.device.target import described_target
from kernelarc.guard.survey import take_survey
from kernelarc.problem.locate import load_problem
from kernelarc.problem.reference import Reference
from tests.support.helpers import write_problem

TARGET = described_target(90)


def traced(function, *inputs):
    return trace(function, list(inputs), TARGET, updates=False, varying=False)


def guarded(x):
    top = x.amax()
    scale = top
    if scale == 0:
        scale = torch.tensor(1.0)
    if not top > 4:
        top = top.new_full((), 4.0)
    return x / scale, top + 0


def with_else(x):
    scale = x.amax()
    if scale == 0:  # noqa: SIM108
        scale = torch.tensor(1.0)
    else:
        scale = scale * 2
    return x / scale


def with_two_tests(x):
    scale = x.amax()
    if scale > 0 and scale < 1:
        scale = torch.tensor(1.0)
    return x / scale


def with_an_effect(x):
    scale = x.amax()
    if scale == 0:
        scale = scale.add_(1)
    return x / scale


def with_another_type(x):
    scale = x.amax()
    if scale == 0:
        scale = torch.tensor(1.0, dtype=torch.float64)
    return scale * 2


def written_afterwards(x):
    top = scale = x.amax()
    if scale == 0:
        scale = torch.tensor(1.0)
    scale.mul_(2)
    return x / top


def test_an_if_that_replaces_a_scalar_is_traced_on_both_paths():
    program = traced(guarded, torch.empty(3))
    for x in (torch.zeros(3), torch.tensor([1.0, 2, 3]), torch.tensor([1.0, 9, 3])):
        torch.testing.assert_close(run(program, x), guarded(x), rtol=0, atol=0)


@pytest.mark.parametrize("function", [with_else, with_two_tests, with_an_effect, with_another_type, written_afterwards])
def test_other_branches_stay_untraced(function):
    assert traced(function, torch.empty(3)).graph is None


def test_a_varying_float_keeps_the_roundings_of_a_python_number():
    def function(x, scale):
        assert isinstance(scale, float)
        return x * scale, scale * x, torch.tensor([1 / (scale * 3 + 1)]), torch.tensor(scale, dtype=x.dtype)

    x = torch.randn(64).bfloat16()
    program = traced(function, x, Varying())
    for scale in (0.1, -3.3):
        torch.testing.assert_close(run(program, x, scale), function(x, scale), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, scale: x * math.sqrt(scale),
        lambda x, scale: x * 2 if scale == 1 else x,
        lambda x, scale: x * 2 if scale else x,
        lambda x, scale: x.clamp(max=scale),
        lambda x, scale: x.long() * scale,
        lambda x, scale: x * len(f"{scale}"),
    ],
)
def test_no_trace_keeps_the_value_of_a_varying_float(function):
    assert traced(function, torch.empty(3), Varying()).graph is None


REFERENCE = """
import torch

def generate(axes, device):
    return {{"scale": torch.rand(()).item()}}

def run(x, scale):
    y = (x @ x + torch.arange(8.0)) * torch.tensor(scale)
    {}
    return y
"""


@pytest.mark.parametrize("rest", ["", "y = y[(x[0] > 0).nonzero()].sum(0)"], ids=["whole", "a part"])
def test_a_plan_takes_any_value_of_a_float_that_its_generator_varies(rest, tmp_path):
    inputs = {"x": ["n", "n"], "scale": "custom"}
    problem = load_problem(str(write_problem(tmp_path, REFERENCE.format(rest), inputs, [{"n": 8}])))
    reference = Reference(problem, torch.device("cpu"))
    survey = take_survey(reference)
    sampler = Sampler(reference.module, survey.inputs.editable)
    space = Space(problem, reference.function, survey.shapes, survey.gated, TARGET, sampler=sampler)
    source = space.render({"hoist_constants": {}})
    assert "scale = [torch.full((), scale" in source.files["solution.py"]
    plan = import_anew(unpacked(source.files) / source.entry).run
    x = torch.randn(8, 8)
    for scale in (0.25, 7.0, 3):
        torch.testing.assert_close(plan(x, scale), reference.function(x, scale))
