import json
import os
import re
import shutil

import pytest

from kernelarc.campaign.values import parse_duration, parse_indices
from kernelarc.problem.locate import BUNDLED
from tests.support.helpers import json_of, kernelarc, resized, source, write_problem

COMPILING = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimize", "nowhere"], "not a bundled problem"),
        (["optimize", "demo", "--budget", "soon"], "--budget is a time"),
        (["optimize", "demo", "--workloads", "9"], "no workload 9"),
        (["optimize", "demo", "--workloads", "2"], "check-only"),
        (["optimize", "demo", "--device", "cuda:99"], "no cuda:99"),
        (["check", "demo", "missing.py"], "missing.py"),
        (["status", "."], "not a campaign"),
        (["inspect", "demo", "--arch", "sm_1"], "--arch is one of"),
    ],
)
def test_unusable_input_gets_one_line_and_status_2(arguments, message, tmp_path):
    finished = kernelarc(*arguments, cwd=tmp_path)
    assert (finished.returncode, finished.stdout, finished.stderr.count("\n")) == (2, "", 1)
    assert message in finished.stderr and not any(tmp_path.iterdir())


def test_help_loads_nothing_heavy():
    finished = kernelarc("--help", cold=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("| ")[2].strip() for line in finished.stderr.splitlines()}
    assert "optimize" in finished.stdout and "typer" in imported and not imported & {"torch", "numpy", "pydantic"}


def test_values_as_people_type_them():
    assert [parse_duration(text) for text in ("90", "1.5m", "1h 30min", "2 S")] == [90, 90, 5400, 2]
    assert parse_indices("7, 0-2") == [7, 0, 1, 2]


def test_inspect_gives_a_line_per_problem():
    lines = [json.loads(line) for line in kernelarc("inspect", "demo", "projection", "--json").stdout.splitlines()]
    assert [(line["name"], len(line["workloads"])) for line in lines] == [("demo", 3), ("projection", 10)]


@pytest.mark.parametrize("card", ["sm_80", "sm_90", "sm_100"])
def test_hopper_moves_withdraw_elsewhere_and_the_rest_compile(card, tmp_path):
    folder = resized(BUNDLED / "projection", tmp_path / "problem", {"width": 512})
    report = json_of("inspect", folder, "--arch", card, cold=True, env=COMPILING)
    moves = {move["move"]: move for move in report["moves"]}
    assert moves["tma_gemm"]["state"] == ("applies" if card == "sm_90" else "withdrawn")
    assert moves["triton_gemm"]["detail"] == f"1 Triton kernel compiled for {card}"
    assert moves["cublaslt"]["state"] == "applies" and "failed" not in [move["state"] for move in moves.values()]


def test_check_exits_with_the_verdict_and_keeps_its_json_clean(tmp_path):
    noisy = write_problem(tmp_path / "noisy", "def run(x):\n    print('hello')\n    return x + 1", {"x": [8]})
    constant = write_problem(tmp_path / "constant", "def run(x):\n    return x * 0", {"x": [8]})
    (tmp_path / "wrong.py").write_text(source("def run(x):\n    return x * 0"))
    rejected = kernelarc("check", noisy, tmp_path / "wrong.py", "--json", "-o", tmp_path / "traces.jsonl")
    assert (rejected.returncode, json.loads(rejected.stdout)["status"]) == (1, "INCORRECT_NUMERICAL")
    assert json.loads((tmp_path / "traces.jsonl").read_text())["evaluation"]["performance"] is None
    refused = kernelarc("check", constant, tmp_path / "wrong.py", cold=True)
    assert refused.returncode == 2 and "stays the same" in refused.stderr


def test_doctor_judges_a_candidate(device):
    findings = {finding["subject"]: finding["state"] for finding in json_of("doctor", "--device", device)["findings"]}
    assert findings["guard"] == "ok" and findings["GPU"] == ("ok" if device.type == "cuda" else "limited")


BINDING = """
#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>
void triple(const float* x, float* y, int count);
void launch(at::Tensor x, at::Tensor y) { triple(x.data_ptr<float>(), y.data_ptr<float>(), x.numel()); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("launch", &launch); }
"""
KERNELS = {
    "cpu": ("kernel.cpp", "void triple(const float* x, float* y, int n) { while (n--) y[n] = FACTOR * x[n]; }"),
    "cuda": (
        "kernel.cu",
        "__global__ void scale(const float* x, float* y) { y[threadIdx.x] = FACTOR * x[threadIdx.x]; }\n"
        "void triple(const float* x, float* y, int n) { scale<<<1, n>>>(x, y); }",
    ),
}


def test_a_cpp_solution_is_built_even_after_a_build_was_killed_holding_its_lock(device, tmp_path):
    if device.type == "cuda" and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    folder = write_problem(tmp_path, "def run(x):\n    return x * 3", {"x": [100]})
    name, kernel = KERNELS[device.type]
    solution = {
        "spec": {
            "entry_point": "main.cpp::launch",
            "compile_options": {"cflags": ["-DFACTOR=3"], "cuda_cflags": ["-DFACTOR=3"]},
        },
        "sources": [{"path": "main.cpp", "content": BINDING}, {"path": name, "content": kernel}],
    }
    (tmp_path / "solution.json").write_text(json.dumps(solution))
    command = ["check", folder, tmp_path / "solution.json", "--device", device]
    assert "still compiling" in json_of(*command, "--timeout", 2)["reason"]
    report = json_of(*command)
    assert report["status"] == "PASSED", report["reason"]


def test_several_problems_resume_in_one_command_and_a_refusal_stops_no_other(campaign, tmp_path):
    options = ["--device", "cpu", "--candidates", 0, "--out", tmp_path / "all"]
    finished = kernelarc("optimize", tmp_path / "missing", campaign, *options)
    assert finished.returncode == 2 and "does not exist" in finished.stderr and "resuming" in finished.stdout
    assert re.search(r"refused[\s\S]*example +1.00x[\s\S]*mean of 1 +1.00x", finished.stdout), finished.stdout


@pytest.mark.parametrize("name", ["gemm", "projection", "decoder-layer"])
def test_a_benchmark_says_which_gpu_it_needs(name):
    finished = kernelarc("bench", name, "--device", "cpu")
    assert finished.returncode != 0 and "needs a Hopper GPU" in finished.stderr and "Traceback" not in finished.stderr
