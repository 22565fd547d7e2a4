"""One candidate against the reference, outside any campaign."""

from statistics import geometric_mean

import torch

from kernelarc.device.target import present_target
from kernelarc.guard.calls import Lease, Rejected
from kernelarc.guard.judge.evaluation import Rules, Submission, eager_submission
from kernelarc.guard.judge.judge import Judge, open_judge
from kernelarc.guard.out_of_memory import sparing_if_needed
from kernelarc.guard.timing.lock import Cost
from kernelarc.guard.tools import sanitizer
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Problem, Record
from kernelarc.store.names import EAGER, OURS
from kernelarc.store.records import Failure, Precision, Status


class CheckedShape(Record):
    label: str
    workloads: tuple[int, ...]
    times: dict[str, float]
    wall_times: dict[str, float]


class CheckReport(Record):
    status: Status
    reason: str
    speedup: float | None = None
    precision: Precision | None = None
    sanitized: bool = False
    device: str
    versions: dict[str, str]
    clock: str
    shapes: list[CheckedShape] = []
    precisions: list[Precision] = []  # one a workload
    notes: list[str] = []
    device_seconds: float
    screen_seconds: float


def unusable_reference(failure: Failure) -> InputError:
    return InputError(f"the reference fails its own check, so nothing can be judged against it: {failure.reason}")


def check(
    problem: Problem, candidate: Candidate, device: torch.device, rules: Rules, *, sanitize: bool = False
) -> CheckReport:
    def run(sparing: bool) -> CheckReport:
        with open_judge(problem, device, rules._replace(sparing=sparing)) as judge:
            judge.launcher.wait_until_ready()
            return check_with(judge, candidate, sanitize=sanitize)

    return sparing_if_needed(run, device)


def check_with(judge: Judge, candidate: Candidate, *, sanitize: bool = False) -> CheckReport:
    problem = judge.reference.problem
    notes = []
    sanitized = False
    shapes: list[CheckedShape] = []
    precisions: list[Precision] = []
    with judge.begin_evaluation(Submission(candidate, trusted=False)) as evaluation:
        judge.screen(evaluation, {}, whole=True)
        failure = evaluation.evidence.failure
        cost = evaluation.cost
        with judge.lease(eager_submission(problem), cost) as eager:
            try:
                judge.check_every_workload(eager, cost)
                if evaluation.lease and not failure:
                    shapes, precisions = _measure(judge, evaluation.lease, eager, cost)
            except Rejected as rejection:
                if rejection.lease is eager:
                    raise unusable_reference(rejection.failure) from rejection
                failure = rejection.failure
    if sanitize and not failure:
        try:
            with judge.lock.turn(cost):
                failure = sanitizer.sanitize(problem, candidate, judge.device)
            sanitized = not failure
        except sanitizer.Unavailable as cause:
            notes.append(f"compute-sanitizer did not check it: {cause}")
    if failure:
        shapes = []
        precisions = []
    ratios = [shape.times[EAGER] / shape.times[OURS] for shape in shapes for _ in shape.workloads]
    return CheckReport(
        status=failure.status if failure else "PASSED",
        reason=failure.reason if failure else "correct on every workload",
        speedup=geometric_mean(ratios) if ratios else None,
        precision=Precision.worst(precisions) if precisions else None,
        sanitized=sanitized,
        device=present_target(judge.device).name,
        versions=judge.versions,
        clock=judge.clock,
        shapes=shapes,
        precisions=precisions,
        notes=[*problem.notes, *judge.notes, *notes],
        device_seconds=cost.device_seconds,
        screen_seconds=evaluation.evidence.screen_seconds,
    )


def _measure(judge: Judge, lease: Lease, eager: Lease, cost: Cost) -> tuple[list[CheckedShape], list[Precision]]:
    shapes = []
    for index, shape in enumerate(judge.shapes):
        measured = judge.measure({OURS: lease, EAGER: eager}, index, cost)
        judge.audit(lease, index, measured.times[OURS], cost)
        shapes.append(CheckedShape(label=shape.label, workloads=shape.workloads, **measured._asdict()))
    return shapes, judge.examine(lease, range(len(judge.survey.observations)), cost, precise=True)
