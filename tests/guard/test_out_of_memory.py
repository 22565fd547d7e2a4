"""The judge runs out of memory. The errors are injected, and the device is said to be small."""

import time
from unittest import mock

import pytest
import torch

from kernelarc.agents.space import Space
from kernelarc.campaign.run import optimize
from kernelarc.campaign.settings import Settings
from kernelarc.guard import large_inputs
from kernelarc.guard.correctness import compare, distance, reruns
from kernelarc.guard.correctness.precision import measure_precision
from kernelarc.guard.judge.evaluation import eager_submission
from kernelarc.guard.out_of_memory import SPARING
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.errors import NoRoom
from tests.guard.correctness.test_accuracy import Bench
from tests.guard.test_large_inputs import Peak
from tests.support.helpers import assert_verdict, candidate, judge_for, problem, sleepy

CPU = torch.device("cpu")


def no_room(*_):
    raise torch.OutOfMemoryError("injected")


def rounded(x):
    return (x + 4) - 4


def honest(x):
    return rounded(x.float()).bfloat16()


def wrong(x):
    return honest(x) * 1.5


@pytest.fixture
def bench(tmp_path):
    return Bench(rounded, torch.randn(512, 256).bfloat16(), tmp_path)


def test_without_room_for_float64_other_roundings_decide_and_a_note_says_so(bench, monkeypatch):
    monkeypatch.setattr(reruns, "in_float64", no_room)
    bench.reference.releases = [trim := mock.Mock(), end_idle := mock.Mock()]
    assert bench.reason(honest) == "" and "is off" in bench.reason(wrong)
    assert bench.precision(honest).label == "unknown"
    assert any("float64 ran out of memory" in note for note in bench.oracle.notes)
    assert trim.called and not end_idle.called


def test_float64_is_given_up_if_it_leaves_no_room_for_the_comparison(bench, monkeypatch):
    measure = distance.measure

    def only_narrow(actual, expected, **options):
        return no_room() if torch.float64 in (actual.dtype, expected.dtype) else measure(actual, expected, **options)

    monkeypatch.setattr(distance, "measure", only_narrow)
    assert "is off" in bench.reason(wrong) and bench.reason(honest) == ""
    assert bench.precision(honest).label == "unknown"


def test_a_candidate_is_not_blamed_if_nothing_can_calibrate(bench, monkeypatch):
    monkeypatch.setattr(reruns, "in_float64", no_room)
    monkeypatch.setattr(reruns, "rerounded", no_room)
    with pytest.raises(torch.OutOfMemoryError):
        bench.reason(honest)


def test_comparisons_take_little_memory_beside_the_answers(bench, monkeypatch):
    for module in (compare, distance):
        monkeypatch.setattr(module, "CHUNK", 4096)
    question = bench.oracle.question(0)
    answer = bench.answer(lambda x: rounded(x.double()).bfloat16(), question)
    assert question.expected and question.exact
    with Peak() as peak:
        bench.oracle.check(question, answer, thorough=True)
        measure_precision(bench.oracle, question, answer)
    assert peak.bytes < 2 * answer.outputs.nbytes


def test_the_runners_make_room_and_the_same_answer_is_checked_again(monkeypatch):
    posed = problem("def run(x):\n    return x * 2", {"x": [64]})
    pair_up = compare.pair_up
    with judge_for(posed, CPU) as judge:
        for factor, status in ((2, "PASSED"), (3, "INCORRECT_NUMERICAL")):
            with judge.lease(eager_submission(posed), Cost()) as lease:
                idle = lease.runner
            monkeypatch.setattr(
                compare, "pair_up", lambda *given, idle=idle: no_room() if idle.alive else pair_up(*given)
            )
            assert_verdict(judge, f"def run(x):\n    return x * {factor}", status)
            assert not idle.alive


def test_a_campaign_that_keeps_running_out_of_memory_treats_its_workload_as_large_and_has_a_result(
    tmp_path, monkeypatch
):
    reference = sleepy(5, "x * 2 if x[0] > -1e30 else x") + "run = torch.compiler.disable(run)"
    monkeypatch.setattr(large_inputs, "device_memory", lambda _: 100 * 4 * 4096)
    monkeypatch.setattr(Space, "stock_compiled", lambda _: candidate(reference))
    monkeypatch.setattr("kernelarc.campaign.coordinator.try_out", no_room)
    is_large = mock.Mock(wraps=large_inputs.large)
    monkeypatch.setattr(large_inputs, "large", is_large)
    start = candidate("KNOBS = {'TICKS': [20, 30]}\nTICKS = 20\n" + sleepy("TICKS"))
    settings = Settings(budget=600, device="cpu", start=start)
    summary = optimize(
        problem(reference, {"x": [4096]}), tmp_path / "campaign", settings, mock.Mock(), time.monotonic()
    )
    assert summary.final and summary.stopped == "a lack of memory" and SPARING in summary.notes
    assert is_large.call_count == 1 and summary.candidates == 0


def test_no_room_for_a_context_is_the_machines_fault_and_not_the_references():
    reference = """
def run(x):
    error = torch.AcceleratorError("CUDA error: out of memory")
    error.error_code = 2
    raise error
"""
    with pytest.raises(NoRoom, match="has no room on cpu"), judge_for(problem(reference, {"x": [4]}), CPU):
        pass
