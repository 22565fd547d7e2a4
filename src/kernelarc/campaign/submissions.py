"""The report that an outside agent gets on its submission."""

from typing import Literal

from kernelarc.campaign.standings import Standings
from kernelarc.guard.verdict import passed_times
from kernelarc.problem.model import Record
from kernelarc.store.folder import Store
from kernelarc.store.records import Outcome, Status


class ShapeReport(Record):
    label: str
    seconds: float
    best_before: float
    floor: float
    won: bool


class SubmissionReport(Record):
    status: Status | Literal["QUEUED"]
    reason: str
    speedup: float | None = None  # over eager: an estimate, as only a closing measurement is published
    outcome: Outcome | Literal["duplicate"] | None = None
    agent: str
    submission: int | None = None
    attempt: int | None = None
    device: str | None = None
    shapes: list[ShapeReport] = []
    device_seconds: float = 0.0
    site: str | None = None
    whole: str | None = None  # what a site's new kernel has done for the whole problem

    @property
    def is_kept(self) -> bool:
        return any(shape.won for shape in self.shapes)

    @property
    def is_rejected(self) -> bool:
        return self.status not in ("PASSED", "QUEUED")


def report_on(store: Store, setup_id: int, number: int, *, is_duplicate: bool) -> SubmissionReport:
    attempt, conclusion = store.attempt(setup_id, number)
    setup = store.setups()[setup_id]
    verdict = attempt.verdict
    evidence = attempt.evidence
    times = passed_times(evidence)
    return SubmissionReport(
        status=verdict.status,
        reason=(f"a duplicate of #{number}, so it was not timed again: " if is_duplicate else "") + verdict.reason,
        speedup=Standings(setup).overall(conclusion.speedups) if conclusion and conclusion.speedups else None,
        outcome="duplicate" if is_duplicate else verdict.outcome,
        agent=attempt.agent,
        attempt=number,
        site=site.name if (site := store.site()) else None,
        device=setup.device,
        shapes=[
            ShapeReport(
                label=setup.shapes[shape].label,
                seconds=seconds,
                best_before=evidence.standing[shape],
                floor=setup.shapes[shape].floor,
                won=shape in verdict.won,
            )
            for shape, seconds in sorted(times.items())
        ],
        device_seconds=0.0 if is_duplicate else evidence.device_seconds,
    )
