"""A submission to a judge, the rules that apply, and the evidence so far."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kernelarc.guard.calls import Lease
from kernelarc.guard.ipc.client import Limits
from kernelarc.guard.timing.drift import Place
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.model import Problem
from kernelarc.store.records import Constraints, Evidence, Objective, Strictness


class Rules(NamedTuple):
    objective: Objective = "device"
    precision: Strictness = "tolerance"
    limits: Limits = Limits()
    constraints: Constraints = Constraints()
    sparing: bool = False  # of memory: one candidate at a time, and far smaller workloads count as large


class Submission(NamedTuple):
    candidate: Candidate
    trusted: bool  # written by KernelArc's own moves, so it may share a runner


def eager_submission(problem: Problem) -> Submission:
    return Submission(Candidate(files={"solution.py": problem.reference}), trusted=True)


class Incumbent(NamedTuple):
    submission: Submission
    seconds: float
    judge: str = ""  # whose device that time is from


@dataclass
class Evaluation:
    """One submission while it is judged, with the runner that it has leased."""

    submission: Submission
    lease: Lease | None
    cost: Cost
    evidence: Evidence
    lately: dict[Place, float] = field(default_factory=dict)  # incumbents' times, as its screening ended

    def note(self, **facts: object) -> None:
        spent = {"device_seconds": self.cost.device_seconds, "compile_seconds": self.cost.compile_seconds}
        self.evidence = self.evidence.model_copy(update=facts | spent)
