"""Confirms a promising candidate: interleaved pairs against each incumbent, then what a winner must also pass."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kernelarc.guard import verdict
from kernelarc.guard.calls import Lease, Rejected
from kernelarc.guard.judge.evaluation import Evaluation, Incumbent, Submission
from kernelarc.guard.judge.judge import FRESH_PAIR, PAIR, Judge
from kernelarc.guard.timing.drift import MOST_DRIFT
from kernelarc.guard.timing.rounds import Effort
from kernelarc.store.records import Duel, Failure


def contested(evaluation: Evaluation, incumbents: Mapping[int, Incumbent], *, always: bool) -> dict[int, Incumbent]:
    """A duel is never repeated. But a win over an incumbent that has since lost its place counts for nothing."""
    if (evidence := evaluation.evidence).failure or not evidence.complete:
        return {}
    duels = verdict.last_duels(evidence)
    won = verdict.decide(evidence).won
    due = {}
    for shape, incumbent in incumbents.items():
        if shape in duels:
            is_due = shape in won and duels[shape].incumbent != incumbent.submission.candidate.id
        elif incumbent.seconds > verdict.LONG_SECONDS:
            is_due = evidence.screened[shape] < incumbent.seconds * (1 - verdict.MAX_MARGIN)
        else:
            is_due = always or evidence.screened[shape] < _worth_a_duel(evaluation, incumbent, shape)
        if is_due:
            due[shape] = incumbent
    return due


def _worth_a_duel(evaluation: Evaluation, incumbent: Incumbent, shape: int) -> float:
    """The incumbent's own time is old. Recipes are so many that a recent one may spare them the duel."""
    widest = incumbent.seconds * (1 + MOST_DRIFT)
    lately = (
        evaluation.lately.get((incumbent.submission.candidate.id, shape)) if evaluation.submission.trusted else None
    )
    return min(max(lately, incumbent.seconds) * (1 + verdict.MAX_MARGIN), widest) if lately else widest


def confirm(judge: Judge, evaluation: Evaluation, incumbents: Mapping[int, Incumbent], floors: Sequence[float]) -> None:
    """`floors` are the roofline's times. Beating one is suspicious even for a recipe."""
    for rival in {
        incumbent.submission.candidate.id: incumbent.submission for incumbent in incumbents.values()
    }.values():
        if not evaluation.evidence.failure:
            _duel(judge, evaluation, rival, [shape for shape, held in incumbents.items() if held.submission == rival])
    evaluation.note(standing=evaluation.evidence.standing | {shape: held.seconds for shape, held in incumbents.items()})
    won = {shape: seconds for shape, seconds in verdict.decide(evaluation.evidence).won.items() if shape in incumbents}
    if not won:
        return
    try:
        with judge.own_lease(evaluation) as lease:
            for shape, seconds in won.items():
                if evaluation.submission.trusted:
                    judge.examine(lease, judge.shapes[shape].workloads + judge.shapes[shape].checked, evaluation.cost)
                if not evaluation.submission.trusted or seconds < floors[shape]:
                    judge.audit(lease, shape, seconds, evaluation.cost)
    except Rejected as rejection:
        evaluation.note(failure=rejection.failure)
    evaluation.note()


def _duel(judge: Judge, evaluation: Evaluation, rival: Submission, shapes: list[int]) -> None:
    pairs: dict[int, list[tuple[float, float]]] = {shape: [] for shape in shapes}
    failures: dict[int, Failure] = {}

    def meet(leases: list[Lease], turns: Iterable[int], effort: Effort) -> None:
        for shape in turns:
            try:
                mine, theirs = judge.time(leases, shape, effort, evaluation.cost)
            except Rejected as rejection:
                if rejection.lease is leases[0]:
                    evaluation.note(failure=rejection.failure)
                else:
                    failures[shape] = rejection.failure
                return
            pairs[shape].append((mine, theirs))
            judge.drift.note((rival.candidate.id, shape), theirs)

    def still_open() -> list[int]:
        unfailed = [shape for shape in qualified if shape not in failures]
        return [shape for shape in unfailed if verdict.is_open(pairs[shape], judge.margin, after_heat=is_fresh)]

    qualified = shapes
    is_fresh = not (evaluation.submission.trusted and rival.trusted)
    if is_fresh:  # new processes cost a second each on a GPU
        with judge.own_lease(evaluation) as mine, judge.lease(rival, evaluation.cost, shapes[0]) as theirs:
            meet([mine, theirs], sorted(shapes * verdict.MIN_PAIRS), PAIR)
        qualified = [shape for shape in shapes if verdict.needs_new_processes(pairs[shape], judge.margin)]
        pairs |= {shape: [] for shape in qualified}  # they were selected for looking good, so they prove nothing
    while not evaluation.evidence.failure and (waiting := still_open()):
        with _opposed(judge, evaluation, rival) as leases:
            meet(leases, waiting, FRESH_PAIR if is_fresh else PAIR)
    duels = [
        Duel(shape=shape, incumbent=rival.candidate.id, pairs=tuple(found), incumbent_failure=failures.get(shape))
        for shape, found in pairs.items()
    ]
    evaluation.note(duels=(*evaluation.evidence.duels, *duels))


@contextlib.contextmanager
def _opposed(judge: Judge, evaluation: Evaluation, rival: Submission) -> Iterator[list[Lease]]:
    """A process adds its own bias. Two recipes share one; otherwise every pair gets new ones."""
    if evaluation.submission.trusted and rival.trusted:
        with judge.own_lease(evaluation) as lease:
            yield [lease, Lease(lease.runner, *rival)]
        return
    with (
        judge.lease(evaluation.submission._replace(trusted=False), evaluation.cost) as mine,
        judge.lease(rival._replace(trusted=False), evaluation.cost) as theirs,
    ):
        yield [mine, theirs]
