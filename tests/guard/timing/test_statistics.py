"""The pure parts of timing. The noise here is simulated."""

import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from kernelarc.campaign.scheduler import DuelOrder
from kernelarc.guard import verdict
from kernelarc.guard.fault import Cancelled
from kernelarc.guard.judge.confirmation import contested
from kernelarc.guard.judge.evaluation import Evaluation, Incumbent, Submission
from kernelarc.guard.judge.precompile import with_precompilation
from kernelarc.guard.runner import clocks
from kernelarc.guard.runner.clocks import Activity
from kernelarc.guard.timing.drift import Drift
from kernelarc.guard.timing.lock import Cost
from kernelarc.guard.timing.rounds import is_lopsided
from kernelarc.store.records import Duel, Evidence, Failure
from tests.support.helpers import candidate


def duel(rng, gain, seconds, noise=0.007):
    def pair():
        return (1 - gain) * rng.gauss(1, noise) * seconds, rng.gauss(1, noise) * seconds

    if not verdict.needs_new_processes(heat := [pair() for _ in range(verdict.MIN_PAIRS)], margin=0.01):
        return verdict.settle(heat, margin=0.01)
    pairs = []
    while verdict.is_open(pairs, margin=0.01, after_heat=True):
        pairs.append(pair())
    return verdict.settle(pairs, margin=0.01)


@pytest.mark.parametrize("seconds", [1e-4, 1.0])
def test_noise_is_not_kept_and_a_true_gain_is(seconds):
    rng = random.Random(0)
    assert sum(duel(rng, 0, seconds) == "faster" for _ in range(2000)) <= 10
    assert sum(duel(rng, 0.03, seconds) == "faster" for _ in range(2000)) >= 1900


@pytest.mark.parametrize(("times", "needs"), [([1.0] * 4, False), ([0.6] * 4, True), ([0.4] * 4, False), ([0.4], True)])
def test_only_a_close_heat_costs_new_processes(times, needs):
    assert verdict.needs_new_processes([(seconds, 1.0) for seconds in times], margin=0.01) == needs


@pytest.mark.parametrize(
    ("facts", "outcome"),
    [
        ({"screened": {0: 0.5}}, "lateral"),  # screening alone never wins
        ({"screened": {0: 0.5}, "pairs": [(0.5, 1.0)] * 4}, "keep"),
        ({"screened": {0: 0.5}, "pairs": [(0.5, 1.0)] * 4, "complete": False}, "lateral"),
        ({"screened": {0: 0.5}, "pairs": [(0.7, 1.0), (1.3, 1.0)] * 6}, "lateral"),
        ({"screened": {0: 0.5}, "pairs": [(1.2, 1.0)] * 2}, "revert"),
        ({"screened": {0: 0.5}, "failure": Failure(status="TIMEOUT", reason="")}, "reject"),
    ],
)
def test_a_verdict_follows_from_the_evidence(facts, outcome):
    duels = [Duel(shape=0, incumbent="old", pairs=facts["pairs"])] if "pairs" in facts else []
    evidence = Evidence(**{"standing": {0: 1.0}, "complete": True, "margin": 0.01, "duels": duels} | facts)
    assert verdict.decide(evidence).outcome == outcome
    assert verdict.decide(Evidence.model_validate_json(evidence.model_dump_json())) == verdict.decide(evidence)


def test_a_duel_of_long_calls_goes_on_only_for_a_leader():
    level = [(1.02, 1.0), (0.98, 1.0)]
    leading = [(1.0, 1.0), (0.94, 1.0)]
    assert [verdict.settle(pairs, margin=0.01) for pairs in (level, leading)] == ["inconclusive", "open"]
    assert [verdict.settle([(0.4 * slow, slow)] * 2, margin=0.01) for slow in (1, 0.01)] == ["faster", "open"]
    assert verdict.settle([(mine / 100, theirs / 100) for mine, theirs in level], margin=0.01) == "open"


def test_a_dear_duel_waits_for_screening_and_for_a_better_candidate_but_not_for_a_later_one():
    duel_order = DuelOrder()
    with ThreadPoolExecutor() as threads, duel_order.entered() as give_way:
        with duel_order.entered() as better:
            waiting = threads.submit(give_way, 0.9, 60)
            assert not wait([waiting], 0.2).done
            better(0.1, 60)
            assert not wait([waiting], 0.2).done
            later = duel_order.entered()
            later.__enter__()
        assert wait([waiting], 30).done


def test_work_done_in_one_call_of_fifteen_is_counted_and_one_hiccup_is_not():
    assert is_lopsided([15.0 if call % 15 == 0 else 0.01 for call in range(35)])
    assert not is_lopsided([1.0] * 34 + [500.0])


def marked(at, *work):
    """A copy, the clock's own activities on stream 7, and the work, all in ns."""
    around = [(0, 5, 7), (10, 11, 7, clocks._BEGUN), (20, 500, 7), (501, 1000, 7), (5000, 5001, 7, clocks._RETURNED)]
    around += [(90_000, 90_001, 7, clocks._IDLE), (91_000, 92_000, 7)]
    return [Activity(at + start, at + end, *rest) for start, end, *rest in [*around, *work]]


def test_a_span_runs_from_first_to_last_activity_on_any_stream():
    activities = marked(0, (1100, 1200, 7), (2000, 3100, 7, 64)) + marked(10**6, (15, 4015, 9)) + marked(2 * 10**6)
    assert clocks.spans(activities[::-1]) == [2e-6, 4e-6, 0]


def test_busy_time_leaves_gaps_out_and_counts_overlaps_once():
    [call] = clocks.marked_calls(marked(0, (1100, 1500, 7), (1200, 1300, 9), (1400, 1600, 9), (3000, 3500, 7)))
    assert clocks.busy_seconds(call) == 1e-6


def test_work_that_outlasts_the_return_is_unjoined():
    with pytest.raises(clocks.Unjoined):
        clocks.spans(marked(0, (1100, 80_000, 9)))


@pytest.mark.parametrize(
    ("trusted", "lately", "last_due"),
    [(True, None, 1.1), (True, 0.9, 1.01), (True, 1.06, 1.05), (True, 5, 1.1), (False, 1, 1.1)],
)
def test_a_card_that_has_slowed_down_costs_no_candidate_its_duel(trusted, lately, last_due):
    incumbent = Incumbent(Submission(candidate("run = torch.negative"), True), 1e-3)
    shares = [0.99, 1.01, 1.05, 1.1, 1.2]
    evidence = Evidence(screened={shape: share * 1e-3 for shape, share in enumerate(shares)}, complete=True)
    recent = {(incumbent.submission.candidate.id, shape): lately * 1e-3 for shape in range(5)} if lately else {}
    evaluation = Evaluation(Submission(candidate("run = torch.neg"), trusted), None, Cost(), evidence, recent)
    due = contested(evaluation, dict.fromkeys(range(5), incumbent), always=False)
    assert [shares[shape] for shape in due] == [share for share in shares if share <= last_due]


def test_only_an_incumbents_recent_times_speak_for_the_card(monkeypatch):
    drift = Drift()
    for now, seconds in [(0, 9.0), (10, 3.0), (11, 2.0)]:
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        drift.note(("a", 0), seconds)
    assert drift.slowest_lately() == {("a", 0): 3.0}
    monkeypatch.setattr("time.monotonic", lambda: 20)
    assert drift.slowest_lately() == {}


def test_two_unlucky_pairs_do_not_end_a_duel_that_a_heat_earned():
    pairs = [(0.998e-4, 1e-4), (1.013e-4, 1e-4)]
    assert not verdict.is_open(pairs, 0.012, after_heat=False)
    while verdict.is_open(pairs, 0.012, after_heat=True):
        pairs.append((0.97e-4, 1e-4))
    assert verdict.settle(pairs, 0.012) == "faster"


def test_precompiling_takes_shapes_from_the_far_end_and_is_never_waited_for():
    taken = queue.Queue()
    free_runners = threading.Semaphore(1)

    def first_call(shape):
        taken.put(shape)
        if shape == 3:
            raise Cancelled

    with with_precompilation([0, 1, 2, 3, 4], first_call, free_runners, 1) as shapes:
        assert [taken.get(timeout=9), taken.get(timeout=9)] == [4, 3]
        assert list(shapes) == [0, 1, 2, 3, 4]
    with free_runners, with_precompilation([0, 1, 2], first_call, free_runners, 2) as shapes:  # no runner is spare
        assert list(shapes) == [0, 1, 2]
    with free_runners:
        assert taken.empty()


def test_only_a_screened_gain_makes_a_likely_winner():
    duel_order = DuelOrder()
    seen = []
    for share in (0.95, 0.6):
        with duel_order.entered() as give_way:
            seen.append(duel_order.has_a_likely_winner)
            give_way(share, 0)
            seen.append(duel_order.has_a_likely_winner)
    assert [*seen, duel_order.has_a_likely_winner] == [False, False, False, True, False]
