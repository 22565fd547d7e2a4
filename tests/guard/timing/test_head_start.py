"""The host's gaps between launches: where they count, and where they must not."""

import pytest
import torch

from kernelarc.guard.judge.evaluation import Submission
from kernelarc.guard.judge.judge import PAIR
from kernelarc.guard.runner import clocks
from kernelarc.guard.timing import head_start
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.shapes import Traits
from tests.support.helpers import candidate, judge_for, problem

DOUBLING = "def run(x):\n    return x * 2"
# Stands in for a GPU's clock, and notes each head start that it is given.
NOTING = """
import time
from kernelarc.guard.runner import clocks
def noted(self, call, head_start, timed=clocks.WallClock.time):
    with open({log!r}, "a") as log:
        print(head_start, file=log)
    return timed(self, call, head_start)
clocks.WallClock.time = noted
def run(x):
    time.sleep({seconds})
    return x * 2
"""
LATE = """
import time
def run(x):
    y = x * 4
    until = time.perf_counter() + 1.5e-3
    while time.perf_counter() < until:
        continue
    return y / 2
"""


@pytest.mark.parametrize(
    ("operators", "seconds", "expected"),
    [(2, 47e-6, 500e-6), (2, 1e-3, 500e-6), (40, 50e-6, 120e-6), (40, 1e-3, 25e-6), (0, 1e-3, 25e-6)],
)
def test_the_search_counts_the_gaps_of_many_launches_only(operators, seconds, expected):
    assert head_start.in_the_search(Traits(calls=operators), lambda: seconds) == pytest.approx(expected)


def test_a_slow_loop_is_not_run_again_for_its_head_start():
    assert head_start.in_the_search(Traits(calls=10_000), pytest.fail) == head_start.SHORTEST


def test_all_published_times_get_the_head_start_that_the_slowest_host_code_needs(tmp_path, monkeypatch):
    logs = {"quick": tmp_path / "quick", "slow": tmp_path / "slow"}
    quick = Submission(candidate(NOTING.format(log=str(logs["quick"]), seconds=0)), trusted=False)
    slow = Submission(candidate(NOTING.format(log=str(logs["slow"]), seconds=1e-3)), trusted=False)
    with judge_for(problem(DOUBLING, {"x": [8]}), torch.device("cpu")) as judge:
        timed = judge.time
        monkeypatch.setattr(judge, "clock", clocks.CUPTI)
        monkeypatch.setattr(judge, "time", lambda *arguments: timed(*arguments[:4], clocks.WALL))
        with judge.lease(quick, Cost()) as one, judge.lease(slow, Cost()) as other:
            measured = judge.measure({"quick": one, "slow": other}, 0, Cost())
    last = {name: float(log.read_text().split()[-1]) for name, log in logs.items()}
    assert last["quick"] == last["slow"] == min(2 * measured.wall_times["slow"], head_start.LONGEST) >= 2e-3


@pytest.mark.gpu
def test_a_late_launch_counts_in_the_search_and_not_in_a_published_time():
    late = Submission(candidate(LATE), trusted=False)
    doubling = problem(DOUBLING, {"x": [1024]})
    with judge_for(doubling, torch.device("cuda:0")) as judge, judge.lease(late, cost := Cost()) as lease:
        [searched] = judge.time([lease], 0, PAIR, cost)
        published = judge.measure({"late": lease}, 0, cost).times["late"]
    assert 10 * published < searched
