"""A problem's files are read as they were meant, or refused by a message that names the cause."""

import json
import random

import pytest

from kernelarc.problem.candidate import load_candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.locate import load_problem
from tests.support.helpers import kernelarc, write_problem

SCALED = "def run(x, scale):\n    return x * scale"


def read(folder, workload, reference=SCALED, **definition):
    write_problem(folder, reference, {"x": [4], "scale": 0.5}, **definition)
    (folder / "workload.jsonl").write_text(workload if isinstance(workload, str) else json.dumps(workload))
    return load_problem(str(folder))


@pytest.mark.parametrize(
    ("workload", "definition", "message"),
    [
        ({"tolerance": {"atol": 1e-6}}, {}, "line 1: field tolerance: unknown key 'atol'; did you mean 'max_atol'"),
        ({"tolerance": {"epsilon": 1e-6}}, {}, "unknown key 'epsilon'"),
        ({"tol": {"max_atol": 1e-6}}, {}, "did you mean 'tolerance'"),
        ({"max_atol": 1e-6}, {}, "'max_atol' has no effect here"),
        ({"workload": {}, "tolerance": {"max_atol": 1e-6}}, {}, "'tolerance' has no effect here"),
        ({}, {"tolerance": {"max_atol": 1e-6}}, "definition.json: 'tolerance' has no effect here"),
        ({}, {"checker": "verify"}, "did you mean 'checker_entrypoint'"),
        ({"inputs": {"scael": {"type": "scalar", "value": 2}}}, {}, "did you mean 'scale'"),
        ({"inputs": {"scale": {"type": "random", "value": 2}}}, {}, "a random input has no value"),
        ({"inputs": {"scale": {"type": "scalar", "value": "0,5"}}}, {}, "'0,5' is not a value of type float32"),
        ('{"tolerance": {"max_atol": 1e-6, "max_atol": 1}}', {}, "'max_atol' is given twice"),
    ],
)
def test_what_would_change_a_verdict_is_refused(workload, definition, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, workload, **definition)


def test_no_slip_of_one_letter_drops_a_key(tmp_path):
    rng = random.Random(0)
    for _ in range(100):
        key = rng.choice(["tolerance", "timed", "inputs", "updates", "checker_entrypoint"])
        at = rng.randrange(len(key) - 1)
        swapped = key[:at] + key[at + 1] + key[at] + key[at + 2 :]
        slip = rng.choice([key[:at] + key[at + 1 :], key[:at] + "z" + key[at + 1 :], swapped, key.upper()])
        workload, definition = ({}, {slip: 1}) if key in ("updates", "checker_entrypoint") else ({slip: 1}, {})
        with pytest.raises(InputError, match=f"did you mean '{key}'"):
            read(tmp_path, workload, **definition)


def test_keys_that_change_nothing_are_accepted(tmp_path):
    inputs = {"x": {"type": "random"}, "scale": {"value": 2}, "spare": {"type": "scalar", "value": 1}}
    workload = {"workload": {"inputs": inputs, "_why": "", "owner": "ann"}, "solution": None, "evaluation": None}
    problem = read(tmp_path, workload, hf_id="", tags=[], constraints=[])
    assert problem.workloads[0].inputs[1].value == 2
    assert problem.notes == ("the key 'owner' is not part of the format, and is ignored",)


@pytest.mark.parametrize(
    ("written", "dtype", "meant"),
    [("1", "float32", 1.0), ("0", "int64", 0), ("1e-5", "float32", 1e-5), ("False", "bool", False), (1, "float32", 1)],
)
def test_a_scalar_in_quotes_has_its_inputs_type(written, dtype, meant, tmp_path):
    write_problem(tmp_path, SCALED, {"x": [4], "scale": (1, dtype)})
    (tmp_path / "workload.jsonl").write_text(json.dumps({"inputs": {"scale": {"type": "scalar", "value": written}}}))
    assert repr(load_problem(str(tmp_path)).workloads[0].inputs[1].value) == repr(meant)


def test_a_workload_without_limits_has_the_formats_own(tmp_path):
    written = [{}, {"tolerance": {"allow_negative_inf": True}}]
    assert {load.tolerance.described for load in read(tmp_path, written).workloads} == {"atol 0.01, rtol 0.01 on 99%"}


def sorted_keys(folder, reference, outputs):
    path = write_problem(folder, reference, {"x": [4], "bias": [4]}, outputs=outputs) / "definition.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    return load_problem(str(folder))


def test_sorted_keys_do_not_reorder_a_call(tmp_path):
    problem = sorted_keys(tmp_path, "def run(x, bias):\n    y, mean = x - bias, x\n    return y, mean", ["y", "mean"])
    assert (problem.input_names, list(problem.outputs)) == (["x", "bias"], ["y", "mean"])
    assert "run(x, bias) returns y, mean" in problem.notes[0]
    with pytest.raises(InputError, match="seem to have been sorted"):
        sorted_keys(tmp_path, "def run(x, bias):\n    return x - bias, x", ["y", "mean"])
    with pytest.raises(InputError, match=r"`run` takes \(x, b\)"):
        sorted_keys(tmp_path, "def run(x, b):\n    return x - b", ["y"])


def test_a_misspelt_calling_convention_is_refused(tmp_path):
    spec = {"entry_point": "a.py::run", "destination_passing": False}
    (tmp_path / "s.json").write_text(json.dumps({"spec": spec, "sources": [{"path": "a.py", "content": "run = 1"}]}))
    with pytest.raises(InputError, match="did you mean 'destination_passing_style'"):
        load_candidate(tmp_path / "s.json")


@pytest.mark.parametrize(("line", "message"), [("multi_gpu: true", "a multi_gpu task"), ("test: []", "mean 'tests'")])
def test_a_task_that_cannot_be_judged_as_written_is_refused(line, message, tmp_path):
    (tmp_path / "task.yml").write_text(f"benchmarks: [{{size: 8}}]\ntest_timeout: 9\n{line}\n")
    with pytest.raises(InputError, match=message):
        load_problem(str(tmp_path))


def test_inspect_shows_the_problems_that_it_can_read(tmp_path):
    finished = kernelarc("inspect", "demo", tmp_path, "gemm", "--json")
    first, second, third = map(json.loads, finished.stdout.splitlines())
    assert (finished.returncode, first["name"], third["name"]) == (2, "demo", "gemm")
    assert "is not a problem" in second["refused"]
