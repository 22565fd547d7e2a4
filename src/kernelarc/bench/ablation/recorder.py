"""Times every recipe of a subject's space with the guard."""

import math
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch

from kernelarc.agents.space import MOVES, Space
from kernelarc.bench.ablation.problems import Subject
from kernelarc.bench.ablation.recording import Recording
from kernelarc.device.target import present_target
from kernelarc.guard.judge.evaluation import Rules, Submission, eager_submission
from kernelarc.guard.judge.judge import PUBLISH, Judge, open_judge
from kernelarc.guard.timing.lock import Cost

_FINALISTS = 24
_REPORT_EVERY = 50


def _blank(subject: Subject, space: Space, judge: Judge) -> Recording:
    knobs = {
        move: {
            name: [item for item in listed if item in subject.narrowed[move].get(name, listed)]
            for name, listed in values.items()
        }
        for move, values in space.knobs.items()
        if move in subject.narrowed
    }
    slots: dict[str, list[str]] = {}
    for move in knobs:
        slots.setdefault(MOVES[move].slot or move, []).append(move)
    return Recording(
        problem=subject.problem.name,
        is_held_out=subject.is_held_out,
        device=present_target(judge.device).name,
        versions=judge.versions,
        clock=judge.clock,
        margin=judge.calibrate(eager_submission(subject.problem)),
        slots=list(slots.values()),
        knobs=knobs,
        priors={
            move: [prior for prior in space.priors[move] if all(prior[name] in values[name] for name in values)]
            for move, values in knobs.items()
        },
    )


def _screened(judge: Judge, submission: Submission) -> float:
    with judge.begin_evaluation(submission) as evaluation:
        judge.screen(evaluation, {}, whole=True)
    return math.inf if evaluation.evidence.failure else evaluation.evidence.screened[0]


def _with_best_retimed(
    judge: Judge, seconds: dict[int, float], submission: Callable[[int], Submission]
) -> dict[int, float]:
    """Times the best recipes again, interleaved, because the lowest of many rough times is a lucky one."""
    best = sorted((index for index in seconds if seconds[index] < math.inf), key=seconds.__getitem__)[:_FINALISTS]
    cost = Cost()
    with judge.lease_together({str(index): submission(index) for index in best}, "", cost, 0) as leases:
        final = dict(zip(best, judge.time(list(leases.values()), 0, PUBLISH, cost), strict=True))
    drift = median(final[index] / seconds[index] for index in best)
    return {index: final.get(index, rough * drift) for index, rough in seconds.items()}


def record(subject: Subject, device: torch.device, progress: Callable[[str], None]) -> Recording:
    with open_judge(subject.problem, device, Rules(), preload_inductor=True) as judge:
        function = judge.reference.function
        gated = judge.survey.gated
        space = Space(subject.problem, function, judge.shapes, gated, present_target(device))
        blank = _blank(subject, space, judge)
        seconds = dict[int, float]()

        def submission(index: int) -> Submission:
            return Submission(space.render(blank.recipes[index]), trusted=True)

        def measure(index: int) -> None:
            if space.is_valid(blank.recipes[index]):
                seconds[index] = _screened(judge, submission(index))

        count = len(blank.recipes)
        order = [0, *random.Random(0).sample(range(1, count), count - 1)]  # so that drift favours no move
        with ThreadPoolExecutor(judge.pool.size) as threads:
            for done, _ in enumerate(threads.map(measure, order), 1):
                if done % _REPORT_EVERY == 0:
                    progress(f"{blank.problem}: {done} of {count} recipes, {len(seconds)} of them valid")
        times = sorted(_with_best_retimed(judge, seconds, submission).items())
    microseconds = {index: round(time * 1e6, 2) if time < math.inf else None for index, time in times}
    return blank.model_copy(update={"microseconds": microseconds})
