"""SOL scores, and the files of baseline times."""

import json
import random

import pytest

from kernelarc.campaign.scores import read_baselines, sol_score
from kernelarc.problem.errors import InputError
from tests.support.helpers import json_of, kernelarc


def trace(status, milliseconds):
    evaluation = {"status": status, "performance": milliseconds and {"latency_ms": milliseconds}}
    return json.dumps({"definition": "é", "workload": {"uuid": 7}, "evaluation": evaluation})


def test_the_score_is_a_half_at_the_baseline_and_falls_with_time():
    assert [sol_score(ours, 3, 1) for ours in (0.5, 1, 3, 7)] == [1, 1, 0.5, 0.25]
    assert [sol_score(ours, 1, 2) for ours in (2, 3)] == [1, 0]  # a baseline under the floor
    rng = random.Random(0)
    for _ in range(1000):
        baseline, floor, *times = (rng.lognormvariate(0, 2) for _ in range(4))
        assert 0 <= sol_score(max(times), baseline, floor) <= sol_score(min(times), baseline, floor) <= 1


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("b.csv", "definition,uuid,baseline_ms,sol_ms\né,7,1.5,\n", "utf-8"),
        ("b.CSV", '\r\nDefinition; UUID ;baseline_ms;note\r\n"é";7;1,5;a,b\r\n;;;\r\n', "utf-8-sig"),
        ("b.tsv", "uuid\tdefinition\tbaseline_ms\n7\té\t1.5\t\n", "utf-16"),
        ("b.csv", "Times, on H100\n\nDefinition,UUID,Baseline ms,SOL (ms)\né, 7, 1.5,\n", "utf-8"),
        ("b.txt", 'sep=;\n"definition";"uuid";"Baseline [ms]"\né;7;1,500\n', "utf-8"),
        ("b.json", '[{"definition": "é", "uuid": 7, "baseline_ms": 1.5}]', "utf-8"),
        ("b.jsonl", "\n".join([trace("PASSED", 1.5), trace("PASSED", 2), trace("TIMEOUT", None)]), "utf-8"),
    ],
)
def test_files_as_people_save_them(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    [(key, found)] = read_baselines(tmp_path / name).items()
    assert (key, found.baseline_ms, found.sol_ms) == (("é", "7"), 1.5, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no baseline time"),
        ("definition,uuid,ms\na,b,1", "line 1: the header has no column baseline_ms"),
        ("Times\ndefinition,uuid,baseline_ms,SOL (us)\na,b,1,2", "line 2: unknown column 'solus'"),
        ('definition,uuid,baseline_ms\na,b,"1,250"', "line 2: the comma in '1,250'"),
        ("definition,uuid,baseline_ms\n\na,b,nan", "line 3: field baseline_ms"),
        ("definition,uuid,baseline_ms\na,b,1,5", "line 2: it has more cells"),
    ],
)
def test_bad_files_name_the_cause(text, message, tmp_path):
    (tmp_path / "b.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_baselines(tmp_path / "b.csv")


def test_a_campaign_is_scored_on_the_workloads_that_have_a_baseline(campaign, tmp_path):
    ours = json_of("status", campaign)["shapes"][1]["times"]["ours"] * 1e3
    (given := tmp_path / "b.csv").write_text(f"definition,uuid,baseline_ms,sol_ms\nexample,w1,{2 * ours},{ours / 2}")
    summary = json_of("status", campaign, "--baselines", given)
    assert summary["sol_score"] == {"mean": pytest.approx(0.75), "workloads": {"w1": pytest.approx(0.75)}}
    assert any("no time for 1 of the workloads" in note for note in summary["notes"])
    several = kernelarc("optimize", campaign, "nowhere", "--baselines", given, "--candidates", 0, "--device", "cpu")
    assert "SOL score" in several.stdout and several.stdout.count("0.750") == 2
