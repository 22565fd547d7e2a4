"""The running campaign's state. Each change reaches the store before anyone sees it."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from types import MappingProxyType
from typing import TypeVar

from kernelarc.agents.drafting import score
from kernelarc.agents.protocol import Best, Proposal, View
from kernelarc.agents.space import describe, recipe_key
from kernelarc.campaign.budget import Budget
from kernelarc.campaign.conclusions import conclude
from kernelarc.campaign.memory import LineHistory, SharedMemory
from kernelarc.campaign.scheduler import DuelOrder
from kernelarc.campaign.standings import Standings
from kernelarc.guard.judge.evaluation import Incumbent, Submission
from kernelarc.guard.verdict import decide
from kernelarc.problem.recipe import Recipe
from kernelarc.store.folder import Store
from kernelarc.store.names import BASELINE, EAGER, holds_a_source, is_as_written, source_in
from kernelarc.store.records import Attempt, Conclusion, Event, EventKind, Evidence, Line

_Record = TypeVar("_Record", Conclusion, Line)


def _copies(records: Iterable[_Record]) -> tuple[_Record, ...]:
    """A record is frozen, but the dictionaries in it are not. This is several times quicker than `deepcopy`."""
    return tuple(record.model_validate(record.model_dump()) for record in records)


class Ledger:
    def __init__(
        self, store: Store, setup_id: int, budget: Budget, retention: int | None, announce: Callable[[Event], None]
    ) -> None:
        self.store = store
        self.setup_id = setup_id
        self.budget = budget
        self._memory = SharedMemory(retention)
        self._announce = announce
        self.changed = threading.Condition()  # also the ledger's mutex
        self.duelling = threading.Lock()
        self.duel_order = DuelOrder()
        self.setup = store.setups()[setup_id]
        self.standings = Standings(self.setup)
        self.lines = store.lines(setup_id)
        self.attempts = 0
        self.awaits_baseline = False  # `torch.compile` is judged beside the search, and may yet change the space
        self.tried: dict[str, bool] = {}  # by a recipe's key, whether it was correct
        self.pending: set[str] = set()  # the keys of recipes before the judge
        self._written: dict[str, int] = {}  # by a recipe's key, the attempt that judged it as its author wrote it
        self._histories: dict[str, LineHistory] = {}
        self._best: dict[str, tuple[float, str, int]] = {}
        self._candidate = functools.lru_cache(maxsize=64)(store.candidate)
        for attempt, conclusion in zip(store.attempts(setup_id), store.conclusions(setup_id), strict=True):
            self._remember(attempt, conclusion)

    def last_line(self, agent: str) -> Line | None:
        return next((line for line in reversed(self.lines) if line.agent == agent), None)

    def history(self, agent: str, line: int) -> LineHistory:
        """Of the agent's latest line only: earlier ones are retired."""
        with self.changed:
            if agent not in self._histories or self._histories[agent].line < line:
                self._histories[agent] = LineHistory(line)
            return self._histories[agent] if self._histories[agent].line == line else LineHistory(line)

    def fruitless_drafts(self, agent: str, first_line: int = 0) -> int:
        """Those since the campaign's last keep, among the lines from that position on."""
        last_keep = self.standings.last_keep
        return sum(a.agent == agent and a.number > 0 and a.born > last_keep for a in self.lines[first_line:])

    def first_verdict(self, recipe: Recipe) -> int | None:
        return self._written.get(recipe_key(recipe))

    def describe(self, recipe: Recipe) -> str:
        """An author's source goes by its attempt."""
        if not (source := source_in(recipe)) or (number := self.first_verdict({source: {}})) is None:
            return describe(recipe)
        author = self.store.attempt(self.setup_id, number)[0].agent
        return describe(recipe).replace(source, f"#{number} by {author} ", 1).strip()

    @contextlib.contextmanager
    def releasing(self, pending: Iterable[str]) -> Iterator[None]:
        try:
            yield
        finally:
            with self.changed:
                self.pending.difference_update(pending)
                self.changed.notify_all()

    def _remember(self, attempt: Attempt, conclusion: Conclusion | None) -> None:
        self.attempts += 1
        if attempt.line is not None:
            self.history(attempt.agent, attempt.line).add(attempt)
        self.tried[recipe_key(attempt.recipe)] = not attempt.evidence.failure
        if is_as_written(attempt.recipe):
            self._written[recipe_key(attempt.recipe)] = attempt.number
        self.standings.add(attempt)
        if conclusion:
            self._memory.add(conclusion)
            if attempt.evidence.complete and score(conclusion) > self._best.get(attempt.agent, (0.0,))[0]:
                self._best[attempt.agent] = (score(conclusion), attempt.candidate, attempt.number)

    def record(self, agent: str, line: int | None, proposal: Proposal, evidence: Evidence) -> Attempt:
        with self.changed:
            attempt = Attempt(
                number=self.attempts,
                agent=agent,
                line=line,
                candidate=proposal.candidate.id,
                recipe=proposal.recipe,
                parent=proposal.parent,
                hypothesis=proposal.hypothesis,
                evidence=evidence,
                verdict=decide(evidence),
            )
            conclusion = None
            if agent != BASELINE:
                eager = self.standings.baseline_times[EAGER]
                conclusion = conclude(attempt, eager, self.setup, self.describe(attempt.recipe))
            if is_as_written(proposal.recipe):
                self.store.save_source(next(iter(proposal.recipe)), proposal.candidate)
            self.store.add_attempt(self.setup_id, attempt, proposal.candidate, conclusion)
            self._remember(attempt, conclusion)
            if conclusion and attempt.verdict.outcome == "keep":
                best = f"best now {self.standings.speedups()[EAGER]:.2f}x eager"
                self.log(agent, "keep", f"#{attempt.number} {conclusion.label}: {attempt.verdict.reason}; {best}")
            elif conclusion and is_as_written(attempt.recipe):
                verdict = attempt.verdict
                self.log(agent, "verdict", f"#{attempt.number} {conclusion.label}: {verdict.outcome}, {verdict.reason}")
            self.changed.notify_all()
        return attempt

    def add_line(self, line: Line) -> Line:
        with self.changed:
            line = line.model_copy(update={"born": self.attempts})
            self.store.add_line(self.setup_id, line)
            self.lines.append(line)
            sources = filter(None, (self.store.attempt(self.setup_id, number)[1] for number in line.sources))
            cited = " and ".join(f"{source.agent}'s {source.kind} #{source.attempt}" for source in sources)
            if line.number or cited:
                using = cited and f", using the conclusion of {cited}"
                self.log(line.agent, "draft", f"{line.label} ({line.role}){using}")
        return line

    def log(self, agent: str, kind: EventKind, text: str) -> None:
        event = Event(seconds=self.budget.spent, agent=agent, kind=kind, text=text)
        self.store.add_event(self.setup_id, event)
        self._announce(event)

    def submission(self, attempt: Attempt) -> Submission:
        return Submission(self._candidate(attempt.candidate), trusted=not holds_a_source(attempt.recipe))

    def incumbents(self) -> dict[int, Incumbent]:
        with self.changed:
            held = self.standings.holders.items()
            times = self.standings.times
            judges = self.standings.timed_by
            return {shape: Incumbent(self.submission(holder), times[shape], judges[shape]) for shape, holder in held}

    def view(self, agent: str, line: int | None, judges: int = 1) -> View:
        """With no line it has no history, as for drafting."""
        with self.changed:
            best = {
                name: Best(copy.deepcopy(self._candidate(candidate)), speedup, number)
                for name, (speedup, candidate, number) in self._best.items()
            }
            own = LineHistory(0) if line is None else self.history(agent, line)
            shared = _copies(self._memory.conclusions())
            lines = _copies(self.lines)
            return View(own.attempts(), own.count, shared, lines, MappingProxyType(best), frozenset(self.tried), judges)
