"""Outside agents: the commands, the queue, MCP, and a program run once a turn."""

import asyncio
import json
import os
import runpy
import shutil
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelarc.campaign.outside import Desk
from kernelarc.problem.errors import InputError
from kernelarc.store.folder import read_campaign
from tests.support.helpers import COMMAND, candidate, json_of, kernelarc, sleepy
from tests.support.processes import descendants, recorded, start, wait_until

SIZED = "import helper\n" + sleepy("(2 if len(x) == helper.SIZE else 25)")


def written(folder, solution, **others):
    folder.mkdir()
    for name, text in {"mine": solution, **others}.items():
        (folder / f"{name}.py").write_text(text)
    return folder / "mine.py"


def test_queue_here_drain_there_and_export_sources_whose_helpers_share_a_name(campaign, tmp_path):
    for name, size in (("ann", 8), ("fusion", 16)):
        path = written(tmp_path / name, SIZED, helper=f"import mine\nSIZE = {size}")
        queued = json_of("submit", campaign, path, "--agent", name, "--idea", f"[bold]size {size}", "--queue")
        assert queued["status"] == "QUEUED" and queued["speedup"] is None
    with read_campaign(campaign, writes=True) as store:
        Desk(store, "bob").queue(candidate(sleepy(1, "x")), "no doubling")
        Desk(store, "bob").queue(candidate("# the same\n" + sleepy(1, "x")), "again")
        assert Desk(store, "bob").queue(candidate("def run(x:"), "").status == "COMPILE_ERROR"
    assert json_of("status", campaign)["queued"] == 4
    there = shutil.copytree(campaign, tmp_path / "there")
    drained = json_of("drain", there)
    outcomes = [report["outcome"] for report in drained["rulings"]]
    assert outcomes[:2] == ["keep", "keep"] and sorted(outcomes[2:]) == ["duplicate", "reject"]
    assert drained["final"] and (drained["candidates"], drained["queued"]) == (3, 0)
    assert [shape["choice"].split()[-1] for shape in drained["shapes"]] == ["ann", "outside-fusion"]

    kernelarc("brief", there, "--agent", "bob", "-o", tmp_path / "desk")
    brief = (tmp_path / "desk" / "BRIEF.md").read_text()
    assert "ann: [bold]size 8; us by shape" in brief and "rejected, INCORRECT_NUMERICAL" in brief
    assert (tmp_path / "desk" / "solution.py").read_text() in brief
    assert {path.read_text() for path in tmp_path.glob("desk/attempts/*/helper.py")} == {
        f"import mine\nSIZE = {size}" for size in (8, 16)
    }
    (tmp_path / "desk" / "solution.py").write_text("mine")
    assert "edited since" in kernelarc("brief", there, "--agent", "bob", "-o", tmp_path / "desk").stderr

    kernelarc("export", there, "-o", tmp_path / "out")
    solution = runpy.run_path(str(tmp_path / "out" / "solution.py"))
    assert [plan.__globals__["helper"].SIZE for plan in solution["PLANS"].values()] == [8, 16]
    assert torch.equal(solution["run"](torch.ones(5)), torch.full([5], 2.0))


def change_setup(campaign, **fields):
    with sqlite3.connect(campaign / "campaign.db") as database:
        [(body,)] = database.execute("SELECT body FROM setups")
        database.execute("UPDATE setups SET body = ?", [json.dumps(json.loads(body) | fields)])
        database.execute("DELETE FROM settings WHERE name = 'device'")
    database.close()


def test_on_another_device_the_baselines_and_the_winners_are_measured_again(campaign, tmp_path):
    first = json_of("submit", campaign, written(tmp_path / "a", sleepy(2)), "--agent", "ann")
    assert (first["status"], first["outcome"]) == ("PASSED", "keep") and first["speedup"] > 2
    change_setup(campaign, device="another processor")
    second = kernelarc("submit", campaign, written(tmp_path / "b", sleepy(9)), "--agent", "ann", "--device", "cpu")
    assert "revert" in second.stdout and "another processor" not in second.stdout, second.stderr
    with read_campaign(campaign, writes=True) as store:
        assert [attempt.agent for attempt in store.attempts(2)] == ["baseline", "baseline", "ann", "ann"]


def test_a_keep_that_was_never_measured_is_warned_of_and_then_measured(campaign, tmp_path):
    path = written(tmp_path / "a", sleepy(2))
    assert kernelarc("submit", campaign, path, "--agent", "ann", "--device", "bogus").returncode == 2
    running = start(tmp_path / "scratch", "submit", campaign, path, "--agent", "ann")
    wait_until(lambda: len(recorded(campaign)) == 3)
    running.kill()
    running.communicate()
    assert "a faster candidate was kept" in kernelarc("export", campaign, "-o", tmp_path / "out").stderr
    assert json_of("submit", campaign, path, "--agent", "ann")["outcome"] == "duplicate"
    summary = json_of("status", campaign)
    assert summary["final"] and (summary["candidates"], summary["queued"]) == (1, 0) and not summary["is_reference"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpus_campaign_is_not_judged_on_a_cpu_by_accident(campaign, tmp_path):
    change_setup(campaign, device="a card", versions={"cuda": "13.0"})
    finished = kernelarc("submit", campaign, written(tmp_path / "a", sleepy(2)), "--agent", "ann")
    assert finished.returncode == 2 and "on a card, and this machine has no GPU" in finished.stderr
    assert json_of("status", campaign)["queued"] == 1


PROGRAM = """
import pathlib, subprocess, sys, time
log, brief = pathlib.Path(sys.argv[1]), sys.stdin.read()
assert brief == pathlib.Path("BRIEF.md").read_text() and not pathlib.Path("left over").exists()
pathlib.Path("left over").touch()
with log.open("a") as turns:
    print(repr(brief), file=turns)
turn, solution = len(log.read_text().splitlines()), pathlib.Path("solution.py")
if turn == 2:
    solution.write_text(solution.read_text().replace("sleep(20 ", "sleep(10 "))
    print("Hypothesis: sleep half as long")
else:
    subprocess.run(["sleep", "600"])
"""


def test_a_program_takes_turns_while_others_submit_beside_it(campaign, tmp_path):
    (tmp_path / "agent.py").write_text(PROGRAM)
    log = tmp_path / "turns"
    marker = tmp_path / "scratch"
    command = f"{sys.executable} {tmp_path / 'agent.py'} {log}"
    running = start(marker, "optimize", campaign, "--agent-command", command, "--agents", 1, "--turn-timeout", "7s")
    try:
        wait_until(lambda: log.exists() and len(log.read_text().splitlines()) >= 3)
        paths = [written(tmp_path / f"{n}", sleepy(1, f"x * {n}")) for n in (2, 3)]
        with ThreadPoolExecutor() as threads:
            right, wrong = threads.map(lambda p: kernelarc("submit", campaign, p, "--agent", p.parent.name), paths)
    finally:
        running.kill()
    assert (right.returncode, wrong.returncode) == (0, 1) and not right.stderr  # it had no judge of its own
    output = running.communicate()[0]
    briefs = log.read_text().splitlines()
    assert "sleep half as long: fastest on 2 of 2 shapes" in output and "ended after 7 s" in briefs[1]
    wait_until(lambda: not descendants(marker) and not list(marker.glob("kernelarc-*")), seconds=30)


def test_an_mcp_client_briefs_submits_and_is_told_of_its_mistakes(campaign):
    mcp = pytest.importorskip("mcp")

    async def work():
        server = mcp.StdioServerParameters(
            command=COMMAND[0], args=[*COMMAND[1:], "mcp", str(campaign)], env=environment
        )
        async with mcp.Client(server) as client:
            assert {tool.name for tool in (await client.list_tools()).tools} == {"brief", "submit", "drain", "status"}
            brief = await client.call_tool("brief", {"agent": "--ann", "strategy": "precision"})
            assert "# Problem: example" in brief.content[0].text
            noisy = "print('{not json')\n" + sleepy(2)
            good = await client.call_tool("submit", {"agent": "--ann", "idea": "less", "files": {"solution.py": noisy}})
            assert (good.structured_content["status"], good.structured_content["outcome"]) == ("PASSED", "keep")
            for files in ({"solution.py": "", "../x.py": ""}, {"solution.py": "KNOBS = 1\nrun = 2"}):
                bad = await client.call_tool("submit", {"agent": "--ann", "idea": "", "files": files})
                assert bad.is_error and any(word in bad.content[0].text for word in ("inside the", "KNOBS must"))
            status = (await client.call_tool("status", {})).structured_content
            assert status["final"] and status["speedup"]["eager"] > 2

    environment = dict(os.environ)
    asyncio.run(work())


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 41])
def test_a_name_must_fit_a_line(name, campaign):
    with read_campaign(campaign, writes=True) as store, pytest.raises(InputError, match="printable"):
        Desk(store, name)
