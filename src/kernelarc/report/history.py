"""A campaign's course, replayed from its verdicts. These times are screening's and duels', and so only estimates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelarc.campaign.standings import Standings
from kernelarc.guard.verdict import passed_times
from kernelarc.store.names import BASELINE, EAGER, OURS
from kernelarc.store.records import Attempt, Event, Line, Setup


class Point(NamedTuple):
    candidates: int  # how many the campaign had judged by then
    seconds: float  # in geometric mean over the workloads


@dataclass
class Course:
    """One agent's."""

    best: list[Point] = field(default_factory=list)  # of its own best time on each shape, after each of its attempts
    tried: list[Point] = field(default_factory=list)  # those that were timed on every shape
    keeps: list[Point] = field(default_factory=list)
    drafts: list[Point] = field(default_factory=list)
    plateaus: list[Point] = field(default_factory=list)


class History:
    def __init__(
        self, setup: Setup, attempts: Sequence[Attempt], lines: Sequence[Line], events: Sequence[Event]
    ) -> None:
        self.standings = Standings(setup)
        self._attempts = attempts
        self._shapes = len(setup.shapes)
        self.courses: dict[str, Course] = {}
        self.overall: list[Point] = []  # of the best time on each shape, whoever has it
        self._won: dict[int, float] = {}
        self._own: dict[str, dict[int, float]] = {}
        self._reached: dict[int, Point] = {}  # by attempt, its agent's best after it
        self.by_line: dict[tuple[str, int | None], list[Attempt]] = {}
        for attempt in attempts:
            self._replay(attempt)
        self._mark(lines, events)
        self.levels = {name: self._mean(times) for name, times in self.standings.baseline_times.items()}
        self.roofline = self.standings.overall(
            {index: facts.floor or 1e-12 for index, facts in enumerate(setup.shapes)}
        )

    def _mean(self, times: dict[int, float]) -> float:
        """A shape without a time counts as the reference, which is where a gate would send it."""
        return self.standings.overall(self.standings.baseline_times[EAGER] | times)

    def _replay(self, attempt: Attempt) -> None:
        standings = self.standings
        standings.add(attempt)
        if EAGER not in standings.baseline_times:
            return
        self._won |= attempt.verdict.won  # not `standings.times`, whose later readings would look like gains
        self.overall.append(Point(standings.candidates, self._mean(self._won)))
        if attempt.agent == BASELINE:
            return
        course = self.courses.setdefault(attempt.agent, Course())
        own = self._own.setdefault(attempt.agent, {})
        times = passed_times(attempt.evidence)
        own |= {shape: min(seconds, own.get(shape, seconds)) for shape, seconds in times.items()}
        reached = Point(standings.candidates, min([self._mean(own), *(last.seconds for last in course.best[-1:])]))
        course.best.append(reached)
        self._reached[attempt.number] = reached
        self.by_line.setdefault((attempt.agent, attempt.line), []).append(attempt)
        if len(times) == self._shapes:
            course.tried.append(Point(standings.candidates, self._mean(times)))
        if attempt.verdict.won:
            course.keeps.append(reached)

    def _mark(self, lines: Sequence[Line], events: Sequence[Event]) -> None:
        logged = {(event.agent, event.text.rpartition(": ")[0]) for event in events if event.kind == "plateau"}
        latest = {line.agent: line.number for line in lines}
        for line in lines:
            if not (own := self.by_line.get((line.agent, line.number))):
                continue
            if line.number:
                self.courses[line.agent].drafts.append(self._reached[own[0].number])
            was_left = line.number < latest[line.agent] and not own[-1].verdict.won  # an outside agent logs nothing
            if was_left or (line.agent, line.label) in logged:
                self.courses[line.agent].plateaus.append(self._reached[own[-1].number])

    def times_on(self, shape: int) -> dict[str, float]:
        """By contender, as in a closing measurement."""
        baselines = {name: times[shape] for name, times in self.standings.baseline_times.items()}
        return baselines | {OURS: self.standings.times[shape]}

    def lineage(self, attempt: Attempt) -> list[Attempt]:
        """Its ancestors, oldest first, and itself."""
        chain = [attempt]
        while (parent := chain[-1].parent) is not None and 0 <= parent < chain[-1].number:
            chain.append(self._attempts[parent])
        return chain[::-1]
