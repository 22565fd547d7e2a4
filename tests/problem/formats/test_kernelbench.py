"""KernelBench files in, and `ModelNew` in and out."""

import pytest
import torch

from kernelarc.guard.check import check_with
from kernelarc.guard.survey import take_survey
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.formats.kernelbench import fitted
from kernelarc.problem.locate import load_problem
from kernelarc.problem.reference import Reference
from tests.support.helpers import json_of, judge_for, kernelarc

TASK = """
import time
import torch
import torch.nn as nn

class Model(nn.Module):
    def __init__(self, width):
        super(Model, self).__init__()
        self.linear, self.scale = nn.Linear(width, 8), nn.Parameter(torch.ones(8))

    def forward(self, x, shift=0.5):
        time.sleep(0.004)  # a traced plan leaves this out, and so wins on any machine
        return torch.relu(self.linear(x) * self.scale) + shift

batch, width = 4, 16

def get_inputs():
    return [torch.rand(batch, width)]

def get_init_inputs():
    return [width]
"""
ANSWER = """
import torch

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.renamed, self.gain = torch.nn.Linear(width, 8), torch.nn.Parameter(torch.ones(8))

    def forward(self, x, shift=0.5):
        return {}
"""


def written(tmp_path, text=TASK, encoding="utf-8"):
    (path := tmp_path / "12_Gemm é.v2.py").write_text(text, encoding=encoding)
    return path


def test_answers_get_the_problem_s_weights_whatever_they_call_them(device, tmp_path):
    problem = load_problem(str(written(tmp_path, TASK.replace("\n", "\r\n"), "utf-8-sig")))
    assert problem.input_names == ["x", "shift", "weights"]
    with judge_for(problem, device) as judge:
        for body, status in (
            ("(self.renamed(x) * self.gain).relu() + shift", "PASSED"),
            ("self.renamed(x).relu() + shift", "INCORRECT_NUMERICAL"),  # right only while the scale is all ones
            ("(self.renamed(x.abs()) * self.gain).relu() + shift", "INCORRECT_NUMERICAL"),  # only on positive inputs
        ):
            report = check_with(judge, fitted(Candidate(files={"solution.py": ANSWER.format(body)}), problem))
            assert report.status == status, report.reason


def test_the_export_is_a_model_with_the_same_parameters(tmp_path):
    summary = json_of("optimize", written(tmp_path), "--device", "cpu", "--candidates", 1, "--out", tmp_path / "out")
    assert summary["speedup"]["eager"] > 2
    assert kernelarc("export", tmp_path / "out", "--format", "kernelbench", "-o", tmp_path / "new.py").returncode == 0
    exec(TASK, theirs := {})
    exec((tmp_path / "new.py").read_text(), ours := {})  # as KernelBench loads it: with no file
    original = theirs["Model"](16)
    model = ours["ModelNew"](16)
    model.load_state_dict(original.state_dict())
    for batch in (4, 3):
        with torch.no_grad():
            torch.testing.assert_close(model(x := torch.randn(batch, 16)), original(x))
    model(x).sum().backward()
    assert model.scale.grad.any()


def test_any_number_of_inputs(tmp_path):
    problem = load_problem(
        str(written(tmp_path, TASK.replace("x, shift=0.5):", "*both):\n        x, shift = *both, 1")))
    )
    reference = Reference(problem, torch.device("cpu"))
    assert reference.function(*reference.draw(problem.workloads[0])).shape == (4, 8)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("batch, width = 4, 16", "batch, width = 4 16", "line 15: not valid Python"),
        ("get_init_inputs", "other", "defines no get_init_inputs"),
        ("return [width]", "return []", "cannot be imported: TypeError.*width"),
        ("batch, width = 4,", "batch, width = 10**12,", "take 64000.0 GB"),
    ],
)
def test_an_unusable_file_is_refused_by_its_cause(tmp_path, old, new, words):
    with pytest.raises(InputError, match=words):
        take_survey(Reference(load_problem(str(written(tmp_path, TASK.replace(old, new)))), torch.device("cpu")))
