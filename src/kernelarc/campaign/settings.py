"""What a user chooses about one run. None means the campaign's own earlier choice, or else the default."""

from dataclasses import dataclass

from kernelarc.problem.candidate import Candidate
from kernelarc.store.records import Objective, Strictness


@dataclass(frozen=True)
class Settings:
    budget: float = 300.0
    candidates: int | None = None
    target: float | None = None  # a speed-up over eager
    device: str | None = None
    objective: Objective | None = None
    precision: Strictness | None = None
    sanitize: bool = False
    seed: int | None = None
    start: Candidate | None = None
    retention: int | None = None  # how many conclusions agents see; None is all
