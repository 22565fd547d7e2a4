"""A reference that loops in Python runs as few times as soundness allows."""

import collections

import pytest
import torch

from kernelarc.guard import verdict
from kernelarc.guard.correctness.oracle import Oracle
from kernelarc.guard.correctness.soundness import require_sound
from kernelarc.guard.judge.evaluation import eager_submission
from kernelarc.guard.survey import take_survey
from kernelarc.guard.timing.flop import count_flop
from kernelarc.problem.errors import InputError
from kernelarc.problem.reference import Reference
from kernelarc.runtime.torch_compat.core import TorchDispatchMode
from tests.support.helpers import assert_verdict, judge_for, problem

CPU = torch.device("cpu")
LOOP = "def run(x, w):\n    return torch.stack([(row @ w).softmax(-1) for row in x.split(1)]) * {}"
INPUTS = {"x": [16, 32], "w": [32, 32]}


@pytest.fixture
def runs(monkeypatch):
    """The judge's runs of the reference, by dispatch mode. Sixteen turns count as a slow loop."""
    monkeypatch.setattr("kernelarc.problem.shapes._MANY_CALLS", 16)
    monkeypatch.setattr("kernelarc.guard.survey.LONG_SECONDS", 0)
    counts = collections.Counter()
    modes = ["plain"]
    call = Reference.call
    enter = TorchDispatchMode.__enter__

    def entered(mode):
        modes.append(type(mode).__name__)
        return enter(mode)

    def counted(*arguments):
        counts[modes[-1]] += 1
        del modes[1:]
        return call(*arguments)

    monkeypatch.setattr(TorchDispatchMode, "__enter__", entered)
    monkeypatch.setattr(Reference, "call", counted)
    return counts


def loop_with_tolerance(source):
    posed = problem(LOOP.format(1), INPUTS)
    [workload] = posed.workloads
    tolerance = workload.tolerance.model_copy(update={"source": source})
    return posed.model_copy(update={"workloads": (workload.model_copy(update={"tolerance": tolerance}),)})


def survey_and_soundness(posed):
    reference = Reference(posed, CPU)
    survey = take_survey(reference)
    require_sound(Oracle(reference, survey.inputs, [survey.observations[0].traits]), survey.inputs, [0])


@pytest.mark.parametrize(("source", "slow_runs"), [("stated", {}), ("none", {"Promoted": 1, "Rerounded": 1})])
def test_only_one_watched_run_and_one_of_each_calibration_come_before_a_candidate(source, slow_runs, runs):
    survey_and_soundness(loop_with_tolerance(source))
    assert runs == {"plain": 4, "_Counting": 1, **slow_runs}


def test_a_constant_loop_is_still_refused(runs):
    with pytest.raises(InputError, match="stays the same"):
        survey_and_soundness(problem(LOOP.format(0), INPUTS))


def test_a_slow_loop_is_not_timed_against_itself_and_its_candidates_are_checked_as_usual(runs):
    posed = loop_with_tolerance("none")
    with judge_for(posed, CPU) as judge:
        before = judge.lock.total.device_seconds
        assert judge.calibrate(eager_submission(posed)) == verdict.MAX_MARGIN
        assert judge.lock.total.device_seconds == before
        assert_verdict(judge, "def run(x, w):\n    return (x @ w).softmax(-1)[:, None]", "PASSED")
        assert_verdict(judge, "def run(x, w):\n    return (x @ w).softmax(-1)[:, None] * 1.002", "INCORRECT_NUMERICAL")


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize(
    "body",
    ["F.linear(x, w)", "F.conv1d(x[None], w[:, :16, None])", "F.scaled_dot_product_attention(*[x[None, None]] * 3)"],
)
def test_the_watched_run_counts_the_flop_that_torch_does(body, mode):
    posed = problem(f"@torch.{mode}()\ndef run(x, w):\n    return {body}", INPUTS)
    reference = Reference(posed, CPU)
    survey = take_survey(reference)
    assert survey.observations[0].flop == count_flop(lambda: reference.function(*survey.inputs.fresh(0))) > 0
