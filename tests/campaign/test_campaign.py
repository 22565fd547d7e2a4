"""`kernelarc optimize`, from the command line to an export."""

import json
import re
import shutil
import subprocess
import sys
import time
from unittest import mock

import pytest

from kernelarc.campaign.run import optimize
from kernelarc.campaign.settings import Settings
from kernelarc.guard.judge.judge import PUBLISH
from kernelarc.problem.locate import load_problem
from kernelarc.report.page import render
from kernelarc.store.folder import read_campaign
from kernelarc.store.ownership import own_campaign
from tests.support.helpers import json_of, kernelarc, sleepy, source, write_problem

# The blocked names stand for all that an export may not need.
USES_THE_EXPORT = """
import importlib.abc, runpy, sys
import torch

class Blocker(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name.split(".")[0] in ("kernelarc", "optuna", "pydantic", "rich", "safetensors", "typer", "cupti"):
            raise ImportError(name)

sys.meta_path.insert(0, Blocker())
solution, reference = (runpy.run_path(path) for path in sys.argv[1:3])
for batch, seq in [(1, 512), (2, 100), (1, 1)]:
    inputs = [torch.randn(batch, seq, 128, device=sys.argv[3]), *torch.randn(4, 128, 128, device=sys.argv[3]) / 11]
    assert (solution["signature"](*inputs) in solution["PLANS"]) == (seq == 512)
    torch.testing.assert_close(solution["run"](*inputs), reference["run"](*inputs), atol=1e-4, rtol=1e-4)
"""


@pytest.fixture(scope="module")
def demo(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "campaign"
    options = ["--workloads", "1,2", "--device", device, "--budget", "10m", "--candidates", 16]
    return folder, json_of("optimize", "demo", "--out", folder, *options)


def test_all_agents_work_towards_one_measured_result(demo, device):
    _, summary = demo
    assert summary["final"] and 0 < summary["candidates"] <= 16
    for_hopper = (
        {"architecture-native", "instruction-level", "precision", "scheduling"} if device.type == "cuda" else set()
    )
    working = {agent["name"] for agent in summary["agents"] if agent["candidates"]}
    assert working - for_hopper - {"sites"} == {"default", "fusion", "layout", "library", "tile-size"}
    assert set(summary["speedup"]) >= {"eager", "torch_compile"} and all(summary["speedup"].values())
    assert summary["precision"]["label"] == "full"


def test_the_default_plan_comes_first_and_the_result_lists_its_sites(demo):
    folder, summary = demo
    with read_campaign(folder) as store:
        attempts = store.attempts(store.setting("setup"))
        assert next(attempt.agent for attempt in attempts if attempt.agent != "baseline") == "default"
        page = render(store)
    for shape in summary["shapes"]:
        assert shape["sites"] and all(site["floor"] > 0 and site["label"] in page for site in shape["sites"])


def test_status_of_a_copied_folder(demo, tmp_path):
    folder, summary = demo
    copy = shutil.copytree(folder, tmp_path / "moved [bold]")
    assert json_of("status", copy) == summary | {"folder": str(copy)}
    table = kernelarc("status", copy).stdout
    assert re.search(r"shape +eager +torch\.compile .*ours .*roofline", table) and "\x1b" not in table


def test_the_export_stands_alone_and_is_right_on_unseen_shapes(demo, device, tmp_path):
    folder = shutil.copytree(demo[0], tmp_path / "campaign")
    with own_campaign(folder, pytest.fail) as store:  # on a busy host the reference may have won, and it has no plans
        setup = store.setting("setup")
        default = next(attempt.candidate for attempt in store.attempts(setup) if attempt.agent == "default")
        store.save_result(
            setup, store.result(setup).model_copy(update={"candidate": default}), store.candidate(default)
        )
    assert kernelarc("export", folder, "--format", "python", "-o", tmp_path / "out").returncode == 0
    [reference] = (tmp_path / "out").glob("reference_*.py")
    command = [sys.executable, "-c", USES_THE_EXPORT, tmp_path / "out" / "solution.py", reference, str(device)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_the_sol_export_passes_check_which_writes_traces(demo, device, tmp_path):
    assert kernelarc("export", demo[0], "--format", "sol", "-o", tmp_path / "s.json").returncode == 0
    report = json_of("check", "demo", tmp_path / "s.json", "--device", device, "-o", tmp_path / "traces.jsonl")
    traces = [json.loads(line) for line in (tmp_path / "traces.jsonl").read_text().splitlines()]
    assert report["status"] == "PASSED"
    assert [trace["workload"]["axes"]["seq"] for trace in traces] == [256, 512, 37]
    assert traces[1]["solution"].startswith("demo_kernelarc_")
    assert traces[1]["evaluation"]["performance"]["latency_ms"] == report["shapes"][1]["times"]["ours"] * 1e3
    assert 0 <= traces[1]["evaluation"]["correctness"]["max_absolute_error"] < 1e-3


def test_a_spent_budget_starts_nothing_more_and_another_problem_is_turned_away(demo, device):
    folder, summary = demo
    again = json_of("optimize", folder, "--budget", "1s", "--device", device)
    assert (again["candidates"], again["shapes"]) == (summary["candidates"], summary["shapes"])
    refused = kernelarc("optimize", "projection", "--out", folder)
    assert refused.returncode == 2 and "holds the problem demo" in refused.stderr


SLOW = sleepy(50, "x * 2 if x[0] > -1e30 else x") + "run = torch.compiler.disable(run)"
TUNABLE = """
import time
KNOBS = {"SIZE": [0, 8, 16, 32]}
SIZE = 0
def run(x):
    time.sleep(0.002 if SIZE == len(x) else 0.008)
    return x * (3 if SIZE == 32 else 2)
"""


def test_a_start_is_a_baseline_and_its_knobs_are_searched_per_shape(tmp_path, without_inductor):
    folder = write_problem(tmp_path / "problem", SLOW, {"x": ["n"]}, [{"n": 8}, {"n": 16}])
    (tmp_path / "mine.py").write_text(source(TUNABLE))
    options = ["--start", tmp_path / "mine.py", "--device", "cpu", "--out", tmp_path / "campaign"]
    summary = json_of("optimize", folder, *options)
    assert [shape["choice"] for shape in summary["shapes"]] == ["start(SIZE=8)", "start(SIZE=16)"]
    assert summary["speedup"]["start"] > 1 and summary["stopped"] == "a plateau of all agents"
    assert next(agent for agent in summary["agents"] if agent["name"] == "tuner")["outcomes"]["reject"] == 1
    assert any("does not trace" in event["text"] for event in summary["log"])


def test_a_loop_over_data_that_compiles_slowly_is_left_to_the_other_moves(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelarc.campaign.baselines._LEAST_PATIENCE", 0.01)
    folder = write_problem(tmp_path / "problem", "def run(x):\n    return x[x > -9] * 2", {"x": [8]})
    settings = Settings(budget=0.01, is_budget_firm=False, device="cpu")
    summary = optimize(load_problem(str(folder)), tmp_path / "campaign", settings, mock.Mock(), time.monotonic())
    assert any("torch_compile is rejected (TIMEOUT)" in event.text for event in summary.log)
    assert summary.candidates == 0 and summary.final


NESTED = """
def generate(axes, device):
    return {"state": {"cache": torch.zeros(axes["n"], 8), "rest": (torch.randn(8, 8), 2)}}

def run(x, state):
    weight, scale = state["rest"]
    y = x @ weight.T + x
    state["cache"][:4] = y
    return {"root": (y * scale).abs().sqrt(), "parts": [y, y + 1]}

def verify(inputs, outputs, expected):
    torch.testing.assert_close(outputs["root"] ** 2, expected["root"] ** 2, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close([outputs["parts"], outputs["state"]], [expected["parts"], expected["state"]])
"""


def test_nested_values_an_update_a_checker_and_a_check_only_workload_go_through_a_campaign(tmp_path):
    workloads = [{"n": 8}, {"n": 5, "timed": False}]
    extras = {"updates": ["state"], "checker_entrypoint": "verify"}
    folder = write_problem(
        tmp_path / "p", NESTED, {"x": [4, 8], "state": "custom"}, workloads, ("root", "parts"), **extras
    )
    summary = json_of("optimize", folder, "--device", "cpu", "--out", tmp_path / "campaign", "--candidates", 4)
    assert summary["candidates"] == 4 and not any(agent["outcomes"]["reject"] for agent in summary["agents"])
    assert len(summary["shapes"]) == 1 and summary["precision"]["label"] == "unknown"
    (tmp_path / "lazy.py").write_text(source(NESTED.replace('state["cache"][:4] = y', "")))
    assert "checker refused" in json_of("check", folder, tmp_path / "lazy.py", "--device", "cpu")["reason"]


def test_if_nothing_beats_the_reference_it_is_the_result(tmp_path):
    folder = write_problem(tmp_path / "problem", "def run(x):\n    return x.neg()", {"x": [4]})
    finished = kernelarc("optimize", folder, "--device", "cpu", "--sanitize", cold=True, cwd=tmp_path)
    assert "nothing beat the reference" in finished.stdout and "it needs a GPU" in finished.stdout, finished.stderr
    kernelarc("export", tmp_path / "campaigns" / "example", "-o", tmp_path / "out")
    assert (tmp_path / "out" / "solution.py").read_text() == source("def run(x):\n    return x.neg()")


def test_long_calls_are_made_sparingly_and_a_budget_that_they_eat_is_pointed_out(tmp_path, without_inductor):
    noted = f"open({str(tmp_path / 'calls')!r}, 'a').write(f'{{os.getpid()}} ')"
    reference = "import os\n" + sleepy(700, f"({noted}, x * 2)[1]") + "run = torch.compiler.disable(run)"
    stated = [{"tolerance": {"max_atol": 1e-3, "max_rtol": 1e-3}}]  # which has fewer hidden rounds
    folder = write_problem(tmp_path / "problem", reference, {"x": [4]}, stated)
    summary = json_of("optimize", folder, "--device", "cpu", "--out", tmp_path / "campaign", "--budget", "1s")
    assert any("leaves 0 s for the search" in event["text"] for event in summary["log"])
    processes = (tmp_path / "calls").read_text().split()
    assert processes.count(processes[-1]) < PUBLISH.fewest + 5  # the result's: five calls examine and audit it
