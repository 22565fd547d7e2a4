from pathlib import Path

import pytest

from kernelarc.problem.candidate import load_candidate
from kernelarc.problem.locate import load_problem
from tests.support.helpers import json_of, load

SPARSEMAX = Path(__file__).parents[1] / "examples" / "sparsemax"


def test_the_sparsemax_solution_compiles_for_every_workload(tmp_path, monkeypatch):
    source = load_candidate(SPARSEMAX / "solution")
    monkeypatch.syspath_prepend(tmp_path / source.id)
    solution = load(source, tmp_path)
    for workload in load_problem(str(SPARSEMAX)).workloads:
        kernel = solution.build(workload.axes["width"], 32, 512, 1)[0]
        assert kernel.build("sm_90a").binary.startswith(b"\x7fELF")


@pytest.mark.gpu
def test_the_sparsemax_solution_passes():
    report = json_of("check", SPARSEMAX, SPARSEMAX / "solution")
    assert report["status"] == "PASSED", report["reason"]
