"""What an agent is, and all that it may know."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kernelarc.problem.candidate import Candidate
from kernelarc.store.records import Attempt, Conclusion, Line, Recipe


class Best(NamedTuple):
    candidate: Candidate
    speedup: float  # over eager, in geometric mean, as screened


@dataclass(frozen=True)
class View:
    """A snapshot of frozen records, with no handle on the campaign or on a sibling."""

    history: tuple[Attempt, ...]  # its own on this line: the latest, and the winners
    attempts: int  # how many it has made on this line
    conclusions: tuple[Conclusion, ...]  # everyone's
    lines: tuple[Line, ...]  # everyone's, live and retired, oldest first
    best: Mapping[str, Best]  # by agent
    tried: frozenset[str]  # the keys of all recipes that have a verdict


class Proposal(NamedTuple):
    recipe: Recipe
    candidate: Candidate
    hypothesis: str
    parent: int | None = None
    focus: int | None = None  # a shape that screening must not skip


class Agent(Protocol):
    name: str

    def first_line(self) -> Line: ...

    def patience(self, line: Line) -> int:
        """How many attempts without a keep make a plateau."""

    def propose(self, line: Line, view: View) -> list[Proposal]:
        """Nothing, once the line is exhausted."""

    def draft(self, view: View) -> Line | None:
        """A line that differs from all before it, if the conclusions suggest one."""
