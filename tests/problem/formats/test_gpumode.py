"""GPU Mode's folders and submissions, and the bundled QR problem."""

import ast
import random
import subprocess
import sys

import pytest
import torch

from kernelarc.problem.bundled.qr.reference import product_of
from kernelarc.problem.errors import InputError
from kernelarc.problem.locate import load_problem
from kernelarc.problem.one_file import quoted
from kernelarc.problem.reference import Reference
from tests.support.helpers import json_of, kernelarc, sleepy

TASK = """\ufefffiles:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "utils.py", "source": "../common é.py"}
description: |
  Doubles a vector.
tests:
  - {"size": 8, "seed": 1}
  - {"size": 5, "seed": 2, "kind": "wide"}
benchmarks:
  - {"size": 8, "seed": 3}
"""
REFERENCE = """
import time
import torch
from utils import FACTOR

def generate_input(size, seed, kind="plain"):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)) * (9 if kind == "wide" else 1)

@torch.compiler.disable
def ref_kernel(data):
    time.sleep(0.005)
    return data * FACTOR if data[0] < 1e9 else data

def check_implementation(data, output):
    return torch.allclose(data * FACTOR, output), '''not "doubled"'''
"""
HARNESS = """
import sys, torch
sys.modules["kernelarc"] = None
import reference, utils
from submission import custom_kernel
assert sys.modules["reference"] is reference and sys.modules["utils"] is utils
assert all(reference.check_implementation(x, custom_kernel(x))[0] for x in (torch.randn(8), torch.randn(5)))
"""


@pytest.fixture
def task(tmp_path):
    (folder := tmp_path / "double").mkdir()
    (folder / "task.yml").write_bytes(TASK.replace("\n", "\r\n").encode())
    (folder / "reference.py").write_text(REFERENCE)
    (tmp_path / "common é.py").write_text("FACTOR = 2")
    return folder


def test_a_task_is_read_with_new_seeds_and_its_own_check(task):
    problem = load_problem(str(task))
    assert [(load.label, load.timed) for load in problem.workloads] == [("size=8", True), ("size=5 kind=wide", False)]
    reference = Reference(problem, torch.device("cpu"))
    [first], [second] = (reference.draw(problem.workloads[1]) for _ in range(2))
    assert first.shape == (5,) and not torch.equal(first, second)
    assert reference.checker({"data": first}, {"output": first * 2}) is None
    assert reference.checker({"data": first}, {"output": first}) == 'not "doubled"'


def test_a_submission_starts_a_campaign_whose_export_is_a_submission(task, tmp_path, without_inductor):
    (task / "mine.py").write_text("# no stream here\n" + sleepy(1).replace("def run", "def custom_kernel"))
    options = ["--start", task / "mine.py", "--candidates", 0, "--device", "cpu", "--out", tmp_path / "campaign"]
    assert json_of("optimize", task, *options)["shapes"][0]["choice"] == "start"
    exported = kernelarc("export", tmp_path / "campaign", "--format", "gpumode", "-o", task)
    assert exported.returncode == 0 and 'the word "stream"' in exported.stderr
    (tmp_path / "common é.py").rename(task / "utils.py")
    subprocess.run([sys.executable, "-c", HARNESS], cwd=task, check=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("benchmarks:", "benchmark:", "field benchmarks"),
        ('"seed": 3}', '"seed": 3', r"line \d+: not valid YAML"),
        ('"size": 8, "seed": 3', '"size": [[8]]', "field benchmarks.0.size"),
        ("common é", "absent", "cannot read .*absent.py"),
        ("Doubles", "\nx: " + "[" * 5000, "not valid YAML"),
    ],
)
def test_a_broken_task_gets_one_message(task, old, new, message):
    (task / "task.yml").write_text(TASK.replace(old, new))
    with pytest.raises(InputError, match=message):
        load_problem(str(task))


def test_any_text_survives_embedding():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("'''\"\\\n\r\0é{x", k=rng.randrange(12)))
        assert ast.literal_eval(quoted(text)) == text


@pytest.fixture(scope="module")
def qr():
    return Reference(load_problem("qr"), torch.device("cpu"))


def small(qr, workload):
    return qr.draw(workload.model_copy(update={"axes": workload.axes | {"batch": 12, "n": 64}}))[0]


def reason(qr, matrices, factors, tau):
    return qr.checker({"matrices": matrices}, {"factors": factors, "tau": tau})


def test_geqrf_passes_on_every_kind_of_matrix_and_the_kinds_are_hard(qr):
    assert sum(workload.timed for workload in qr.problem.workloads) == 12
    for workload in qr.problem.workloads:
        matrices = small(qr, workload)
        assert reason(qr, matrices, *qr.function(matrices)) is None, workload.label
        if workload.axes.keys() & {"deficient", "repeating", "clustered", "graded_rows", "collinear", "mixed"}:
            assert not torch.linalg.cond(matrices.double()).max() < 1e4, workload.label


def test_the_qr_checker_makes_lapack_s_q(qr):
    for workload in qr.problem.workloads:
        factors, tau = torch.geqrf(small(qr, workload).double())
        torch.testing.assert_close(product_of(factors, tau), torch.linalg.householder_product(factors, tau))


def test_the_qr_checker_finds_one_bad_matrix_in_a_batch(qr):
    matrices = small(qr, qr.problem.workloads[0])
    factors, tau = torch.geqrf(matrices)
    for spoil in (lambda matrix: matrix.bfloat16(), lambda matrix: matrix * torch.nan):
        spoiled = factors.clone()
        spoiled[7] = spoil(factors[7])
        assert "in 1 of 12 matrices: in matrix 7" in reason(qr, matrices, spoiled, tau)
    zeros = torch.zeros_like(matrices)
    assert reason(qr, zeros, zeros, torch.zeros_like(tau)) is None
    assert "Q'Q - I" in reason(qr, zeros, zeros, torch.ones_like(tau))
