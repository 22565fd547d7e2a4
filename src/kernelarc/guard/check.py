"""One candidate against the reference, outside any campaign."""

from statistics import geometric_mean

import torch

from kernelarc.gpu.target import present_target
from kernelarc.guard.client import Limits
from kernelarc.guard.judge import Entrant, Judge, open_judge
from kernelarc.guard.rounds import Rejected
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Problem, Record
from kernelarc.store.records import Failure, Objective, Status


class CheckedShape(Record):
    label: str
    times: dict[str, float]
    wall_times: dict[str, float]


class CheckReport(Record):
    status: Status
    reason: str
    speedup: float | None = None
    device: str
    clock: str
    shapes: list[CheckedShape] = []
    device_seconds: float
    screen_seconds: float


def eager_entrant(problem: Problem) -> Entrant:
    return Entrant(Candidate(files={"solution.py": problem.reference}), trusted=True)


def unusable_reference(failure: Failure) -> InputError:
    return InputError(f"the reference fails its own check, so nothing can be judged against it: {failure.reason}")


def check(
    problem: Problem, candidate: Candidate, device: torch.device, objective: Objective, limits: Limits
) -> CheckReport:
    with open_judge(problem, device, objective, limits) as judge:
        judge.launcher.wait_until_ready()
        return check_with(judge, candidate)


def check_with(judge: Judge, candidate: Candidate) -> CheckReport:
    shapes = []
    with judge.hear(Entrant(candidate, trusted=False)) as hearing:
        judge.screen(hearing, {}, whole=True)
        failure, cost = hearing.evidence.failure, hearing.cost
        with judge.seat(eager_entrant(judge.reference.problem), cost) as eager:
            try:
                judge.check_every_workload(eager, cost)
                for index, shape in enumerate([] if failure else judge.shapes):
                    assert hearing.seat
                    measured = judge.measure({"ours": hearing.seat, "eager": eager}, index, cost)
                    shapes.append(CheckedShape(label=shape.label, **measured._asdict()))
            except Rejected as rejection:
                if rejection.seat is eager:
                    raise unusable_reference(rejection.failure) from rejection
                failure, shapes = rejection.failure, []
    ratios = [
        row.times["eager"] / row.times["ours"]
        for row, shape in zip(shapes, judge.shapes, strict=False)
        for _ in shape.workloads
    ]
    return CheckReport(
        status=failure.status if failure else "PASSED",
        reason=failure.reason if failure else "correct on every workload",
        speedup=geometric_mean(ratios) if ratios else None,
        device=present_target(judge.device).name,
        clock=judge.clock,
        shapes=shapes,
        device_seconds=cost.device_seconds,
        screen_seconds=hearing.evidence.screen_seconds,
    )
