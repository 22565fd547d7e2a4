"""Counts the candidates that each search method, or arm, needs to come near the best time, over many seeds."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from statistics import geometric_mean

import numpy

from kernelarc.bench.ablation import rivals, teams
from kernelarc.bench.ablation.recording import Recording, shipped_recordings
from kernelarc.bench.ablation.replay import NEAR, Over, RecordedSpace, Run
from kernelarc.problem.model import Record

SEEDS = 40
CANDIDATES = 100
FULL_METHOD = "the full method"
ARMS: dict[str, Callable[[Run, int], None]] = {
    FULL_METHOD: teams.full_method,
    "sharing, no drafting": teams.without_drafting,
    "several, no sharing": teams.without_sharing,
    "one agent": teams.one_agent,
    "Optuna, first priors": rivals.plain_optuna,
    "Optuna, all priors": functools.partial(rivals.plain_optuna, all_priors=True),
    "random search": rivals.random_search,
}
_RESAMPLES = 4000


class Estimate(Record):
    """A value with its 95% bootstrap interval over seeds."""

    value: float
    low: float
    high: float


class ArmResult(Record):
    arm: str
    needed: list[int | None]  # by seed; None if it never came near
    median: Estimate  # of those, with one more than the budget in the place of None
    excess: float  # the best time found over the best recorded, in geometric mean over seeds


class ProblemResult(Record):
    problem: str
    is_held_out: bool
    recipes: int
    near_recipes: int
    arms: list[ArmResult]


class AblationReport(Record):
    timings: str
    seeds: int
    candidates: int
    problems: list[ProblemResult]
    full_over: dict[str, Estimate]  # the full method's median over each arm's, in geometric mean over problems


def _medians(needed: Sequence[int | None], candidates: int, rng: numpy.random.Generator) -> numpy.ndarray:
    """Returns the median over the seeds, followed by the median of each bootstrap resample."""
    counts = numpy.array([count or candidates + 1 for count in needed])
    return numpy.median(numpy.vstack([counts, rng.choice(counts, (_RESAMPLES, len(counts)))]), axis=1)


def _estimate(values: numpy.ndarray) -> Estimate:
    low, high = numpy.quantile(values[1:], [0.025, 0.975])
    return Estimate(value=values[0], low=low, high=high)


def _replay(space: RecordedSpace, arm: str, seed: int, candidates: int) -> Run:
    run = Run(space, candidates)
    with contextlib.suppress(Over):
        ARMS[arm](run, seed)
    return run


def compare(
    recordings: Sequence[Recording], seeds: int, candidates: int, progress: Callable[[str], None]
) -> AblationReport:
    rng = numpy.random.default_rng(0)
    problems = []
    logs = {arm: numpy.zeros(1 + _RESAMPLES) for arm in ARMS}
    for recording in recordings:
        space = RecordedSpace(recording)
        arms = []
        for arm in ARMS:
            progress(f"{recording.problem}: {arm}")
            runs = [_replay(space, arm, seed, candidates) for seed in range(seeds)]
            needed = [run.candidates if run.excess <= NEAR else None for run in runs]
            medians = _medians(needed, candidates, rng)
            logs[arm] += numpy.log(medians) / len(recordings)
            excess = geometric_mean(run.excess for run in runs)
            arms.append(ArmResult(arm=arm, needed=needed, median=_estimate(medians), excess=excess))
        problems.append(
            ProblemResult(
                problem=recording.problem,
                is_held_out=recording.is_held_out,
                recipes=sum(seconds < math.inf for seconds in space.seconds.values()),
                near_recipes=sum(seconds / space.best <= NEAR for seconds in space.seconds.values()),
                arms=arms,
            )
        )
    cards = " and ".join(sorted({recording.device for recording in recordings}))
    return AblationReport(
        timings=f"a replay of times recorded on {cards}",
        seeds=seeds,
        candidates=candidates,
        problems=problems,
        full_over={arm: _estimate(numpy.exp(logs[FULL_METHOD] - logs[arm])) for arm in ARMS if arm != FULL_METHOD},
    )


def measure_ablation(progress: Callable[[str], None]) -> AblationReport:
    return compare(shipped_recordings(), SEEDS, CANDIDATES, progress)
