"""The ablation's own machinery. Times here are made up, except in the test of the recorder."""

import contextlib

import pytest
import torch

from kernelarc.bench.ablation.plot import draw
from kernelarc.bench.ablation.problems import SUBJECTS, Subject
from kernelarc.bench.ablation.recorder import record
from kernelarc.bench.ablation.recording import Recording, shipped_recordings
from kernelarc.bench.ablation.replay import Over, RecordedSpace, Run
from kernelarc.bench.ablation.study import ARMS, FULL_METHOD, compare
from tests.support.helpers import problem


def made_up(time):
    """The moves are of three different agents."""
    blank = Recording(
        problem="made up",
        is_held_out=False,
        device="no device",
        versions={},
        clock="script",
        margin=0.01,
        slots=[["cublaslt"], ["in_place"], ["merge_projections"]],
        knobs={"cublaslt": {"algorithm": list(range(6))}, "in_place": {}, "merge_projections": {}},
        priors={"cublaslt": [{"algorithm": 0}], "in_place": [{}], "merge_projections": [{}]},
    )
    return blank.model_copy(update={"microseconds": dict(enumerate(map(time, blank.recipes)))})


def test_only_arms_that_join_moves_reach_a_best_that_needs_several(tmp_path):
    report = compare([made_up(lambda recipe: 100 * 0.8 ** len(recipe))], 3, 27, lambda _: None)
    [found] = report.problems
    assert (found.recipes, found.near_recipes) == (28, 6) and "a replay" in report.timings
    never = {arm.arm for arm in found.arms if arm.needed == [None] * 3}
    assert never == {"sharing, no drafting", "several, no sharing"}
    medians = {arm.arm: arm.median for arm in found.arms}
    assert all(3 < median.low <= median.value <= median.high for median in medians.values())
    assert report.full_over["several, no sharing"].value == pytest.approx(medians[FULL_METHOD].value / 28)
    draw(report, tmp_path / "plot.svg")
    assert "a replay of times recorded on no device" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("arm", ARMS)
def test_an_arm_is_fixed_by_its_seed_and_held_to_its_budget(arm):
    space = RecordedSpace(made_up(lambda recipe: 50 if len(recipe) == 3 else None if "in_place" in recipe else 100))
    runs = [Run(space, 3), Run(space, 3)]
    for run in runs:
        with contextlib.suppress(Over):
            ARMS[arm](run, 7)
    assert list(runs[0].tried) == list(runs[1].tried) and (runs[0].candidates, runs[0].excess) == (3, 2)


def test_every_subject_has_a_recording_and_one_is_held_out():
    held_out = {recording.problem: recording.is_held_out for recording in shipped_recordings()}
    assert held_out == {subject.problem.name: subject.is_held_out for subject in SUBJECTS}
    assert sum(held_out.values()) == 1


def test_the_recorder_times_every_recipe():
    body = "def run(x, weight, skip):\n    return (x @ weight + skip).relu() * 2"
    subject = Subject(problem(body, {"x": [8, 8], "weight": [8, 8], "skip": [8, 8]}), {"addmm": {}, "in_place": {}})
    recording = record(subject, torch.device("cpu"), lambda _: None)
    assert [set(recipe) for recipe in recording.recipes] == [set(), {"in_place"}, {"addmm"}, {"addmm", "in_place"}]
    assert len(recording.microseconds) == 4 and all(recording.microseconds.values())
