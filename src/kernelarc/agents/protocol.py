"""What an agent is, and all that it may know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kernelarc.problem.candidate import Candidate
from kernelarc.problem.model import Problem
from kernelarc.problem.recipe import Recipe
from kernelarc.store.records import Attempt, Conclusion, EarlierConclusion, Line, Setup


class Best(NamedTuple):
    candidate: Candidate
    speedup: float  # over eager, in geometric mean, as screened
    attempt: int


@dataclass(frozen=True)
class View:
    """A snapshot of frozen records, with no handle on the campaign or on a sibling."""

    history: tuple[Attempt, ...]  # its own on this line: the latest, and the winners
    attempts: int  # how many it has made on this line
    conclusions: tuple[Conclusion, ...]  # everyone's
    lines: tuple[Line, ...]  # everyone's, live and retired, oldest first
    best: Mapping[str, Best]  # by agent
    tried: frozenset[str]  # the keys of all recipes that have a verdict
    judges: int = 1  # devices to keep busy


class Standing(NamedTuple):
    times: dict[int, float]  # the best on each shape
    holders: dict[int, int]  # and the attempt that has it
    baselines: dict[str, dict[int, float]]


class Archive(Protocol):
    """What an author may look up. Every answer is a copy."""

    problem: Problem
    setup: Setup
    is_site: bool  # of a larger problem
    earlier: Sequence[EarlierConclusion]  # of other campaigns on this structure

    def standing(self) -> Standing: ...

    def attempt(self, number: int) -> Attempt:
        """Raises InputError if there is none."""

    def source(self, number: int) -> Candidate: ...

    def first_verdict(self, recipe: Recipe) -> int | None:
        """The attempt that judged this source as its author wrote it."""


class Proposal(NamedTuple):
    recipe: Recipe
    candidate: Candidate
    hypothesis: str
    parent: int | None = None
    focus: int | None = None  # a shape that screening must not skip


class Paused(Exception):
    """The agent cannot work for now. The message says why."""

    def __init__(self, reason: str, seconds: float = 0.0) -> None:
        super().__init__(reason)
        self.seconds = seconds  # the least that it was told to wait


class Finished(Exception):
    """The agent can do no more in this run. The message says why."""


class Agent(Protocol):
    name: str
    is_author: bool  # it writes source, one slow turn at a time, and does its thinking off this device
    fruitless_drafts: float  # allowed since the campaign's last keep; then it rests until there is another

    def first_line(self) -> Line | None:
        """None if it begins with a draft."""

    def patience(self, line: Line) -> int:
        """How many attempts without a keep make a plateau."""

    def propose(self, line: Line, view: View) -> list[Proposal]:
        """Nothing, once the line is exhausted."""

    def draft(self, view: View) -> Line | None:
        """A line that differs from all before it, if the conclusions suggest one."""
