import contextlib
import itertools
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernelarc.campaign.opening import rules_of
from kernelarc.guard.timing.lock import Cost, DeviceLock
from kernelarc.store.folder import read_campaign
from kernelarc.store.schema import FORMAT_VERSION
from tests.support.helpers import json_of, kernelarc, source, write_problem
from tests.support.processes import descendants, recorded, start, wait_until

CAMPAIGNS = Path(__file__).parents[1] / "support" / "campaigns"
ENDLESS = f"KNOBS = {{'A': {list(range(40))}, 'B': {list(range(40))}}}\ndef run(x):\n    return x * 2"


@pytest.fixture
def command(tmp_path, without_inductor):
    folder = write_problem(tmp_path / "problem", "def run(x):\n    return x + x", {"x": [64]})
    (tmp_path / "mine.py").write_text(source(ENDLESS))
    return ["optimize", folder, "--start", tmp_path / "mine.py", "--device", "cpu", "--out", tmp_path / "campaign"]


def restored(version, tmp_path):
    (folder := tmp_path / "saved").mkdir()
    with contextlib.closing(sqlite3.connect(folder / "campaign.db")) as database:
        database.executescript((CAMPAIGNS / f"format-{version}.sql").read_text())
    return folder


@pytest.fixture
def saved(tmp_path):
    return restored(1, tmp_path)


def test_kills_lose_no_verdict_and_leave_nothing_behind(command, tmp_path):
    rng = random.Random(0)
    campaign = tmp_path / "campaign"
    marker = tmp_path / "scratch"
    before = []
    for ending in (signal.SIGKILL, signal.SIGINT):
        running = start(marker, *command)
        wait_until(lambda known=before: len(recorded(campaign)) > max(len(known), 3))
        if ending == signal.SIGINT:
            running.send_signal(signal.SIGSTOP)  # holds the folder, but cannot finish meanwhile
            second = kernelarc(*command)
            running.send_signal(signal.SIGCONT)
            assert second.returncode == 2 and "is running in" in second.stderr
        time.sleep(rng.random() / 3)
        before = recorded(campaign)
        running.send_signal(ending)
        output, _ = running.communicate()
        assert ending == signal.SIGKILL or (running.returncode == 130 and "Traceback" not in output), output
        wait_until(lambda: not descendants(marker), seconds=30)
        assert not list(marker.glob("kernelarc-*"))
        assert recorded(campaign)[: len(before)] == before
    summary = json_of(*command, "--candidates", 0)
    assert summary["final"] and summary["candidates"] >= len(before) - 3


def test_a_full_disk_keeps_what_was_there(saved):
    size = (saved / "campaign.db").stat().st_size
    fill = (
        "import pathlib, sys; from kernelarc.store.folder import Store\n"
        "Store(pathlib.Path(sys.argv[1])).save_setting('large', 'x' * 10**7)"
    )
    before = json_of("status", saved)
    finished = subprocess.run(
        [sys.executable, "-c", fill, saved],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        capture_output=True,
        text=True,
    )
    assert "every verdict so far is kept" in finished.stderr
    assert json_of("status", saved) == before


def set_version(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (set_version, "upgrade KernelArc"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "is damaged"),
        (lambda path: path.write_bytes(b"something else" * 99), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'"outcome"', b'"outcXme"')), "is damaged"),
    ],
)
def test_a_folder_that_cannot_be_read_gets_one_message_and_is_left_alone(harm, message, saved):
    harm(saved / "campaign.db")
    before = (saved / "campaign.db").read_bytes()
    for finished in (kernelarc("status", saved), kernelarc("optimize", saved)):
        assert finished.returncode == 2 and message in finished.stderr and finished.stderr.count("\n") == 1
    assert (saved / "campaign.db").read_bytes() == before


def test_a_folder_of_format_1_opens_exports_and_resumes(saved, tmp_path, without_inductor):
    untouched = (saved / "campaign.db").read_bytes()
    summary = json_of("status", saved)
    assert (saved / "campaign.db").read_bytes() == untouched  # reading migrates nothing
    assert summary["final"] and summary["candidates"] == 3 and len(summary["agents"]) == 4
    assert kernelarc("export", saved, "-o", tmp_path / "out").returncode == 0
    assert "def run(" in (tmp_path / "out" / "solution.py").read_text()
    assert "# Your working source" in kernelarc("brief", saved, "--agent", "a").stdout
    before = recorded(saved)
    assert json_of("optimize", shutil.move(saved, tmp_path / "moved"), "--device", "cpu", "--candidates", 3)["final"]
    assert recorded(tmp_path / "moved")[: len(before)] == before


def test_a_folder_of_format_2_opens_with_its_sources_and_its_queue(tmp_path):
    summary = json_of("status", saved := restored(2, tmp_path))
    assert summary["final"] and (summary["candidates"], summary["queued"]) == (1, 1)
    assert "time.sleep(2 * 4e-4)" in kernelarc("brief", saved, "--agent", "ann").stdout
    assert kernelarc("export", saved, "-o", tmp_path / "out").returncode == 0
    assert any("time.sleep(2 * 4e-4)" in path.read_text() for path in (tmp_path / "out").glob("*.py"))


TIMES_IN_TURN = """
import sys, time, torch
from kernelarc.guard.timing.lock import Cost, DeviceLock
lock = DeviceLock(torch.device(sys.argv[1]))
print(flush=True)
input()
for _ in range(20):
    with lock.turn(Cost(), timing=True):
        began = time.monotonic()
        time.sleep(0.01)
        print(began, time.monotonic())
    time.sleep(0.002)
"""


def test_the_oldest_work_gets_the_device_first(device):
    lock = DeviceLock(device)
    costs = [Cost() for _ in range(4)]
    served = []

    def time_once(age):
        with lock.turn(costs[age], timing=True):
            served.append(age)

    with ThreadPoolExecutor(4) as threads, lock.turn(Cost(), timing=True):
        for waiting, age in enumerate([2, 3, 0, 1], 1):
            threads.submit(time_once, age)
            while len(lock._turnstile._waiting) < waiting:
                time.sleep(0.001)
    assert served == [0, 1, 2, 3]


def test_two_processes_never_time_at_once(device):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    both = [subprocess.Popen([sys.executable, "-c", TIMES_IN_TURN, str(device)], **pipes) for _ in range(2)]
    for process in both:
        process.stdout.readline()
    for process in both:
        print(file=process.stdin, flush=True)
    turns = sorted(
        tuple(map(float, line.split())) for process in both for line in process.communicate()[0].splitlines()
    )
    assert len(turns) == 40 and all(a[1] <= b[0] for a, b in itertools.pairwise(turns))


def test_a_campaign_remembers_its_constraints_and_reports_peak_memory(campaign):
    flags = ["--max-extra-memory", "2 MiB", "--deterministic"]
    summary = json_of("optimize", campaign, "--device", "cpu", "--candidates", 0, *flags)
    assert summary["setup"]["constraints"] == {"max_extra_bytes": 1 << 21, "deterministic": True}
    assert 16 * 4 <= summary["peak_bytes"]["ours"] < 1000
    with read_campaign(campaign) as store:
        assert rules_of(store).constraints.model_dump() == summary["setup"]["constraints"] and len(store.setups()) == 2
