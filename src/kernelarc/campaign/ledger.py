"""The running campaign's state. Each change reaches the store before anyone sees it."""

import copy
import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from types import MappingProxyType

from kernelarc.agents.drafting import score
from kernelarc.agents.protocol import Best, Proposal, View
from kernelarc.campaign.budget import Budget
from kernelarc.campaign.conclusions import conclude
from kernelarc.campaign.standings import BASELINE, EAGER, Standings
from kernelarc.guard.judge import Entrant, Incumbent
from kernelarc.guard.verdict import decide
from kernelarc.moves.space import START, describe, recipe_key
from kernelarc.store.folder import Store
from kernelarc.store.records import Attempt, Conclusion, Event, EventKind, Evidence, Line


class Ledger:
    def __init__(
        self, store: Store, setup_id: int, budget: Budget, retention: int | None, announce: Callable[[Event], None]
    ) -> None:
        self.store, self.setup_id, self.budget = store, setup_id, budget
        self._retention, self._announce = retention, announce
        self.changed = threading.Condition()  # also the ledger's mutex
        self.setup = store.setups()[setup_id]
        self.standings = Standings(self.setup)
        self.lines = store.lines(setup_id)
        self.attempts: list[Attempt] = []
        self.histories: dict[str, list[Attempt]] = defaultdict(list)
        self.tried: set[str] = set()
        self._conclusions: list[Conclusion] = []
        self._best: dict[str, tuple[str, float]] = {}
        self._candidate = functools.lru_cache(maxsize=256)(store.candidate)
        for attempt, conclusion in store.attempts(setup_id):
            self._remember(attempt, conclusion)

    def _remember(self, attempt: Attempt, conclusion: Conclusion | None) -> None:
        self.attempts.append(attempt)
        self.histories[attempt.agent].append(attempt)
        self.tried.add(recipe_key(attempt.recipe))
        self.standings.add(attempt)
        if conclusion:
            self._conclusions.append(conclusion)
            if attempt.evidence.complete and score(conclusion) > self._best.get(attempt.agent, ("", 0.0))[1]:
                self._best[attempt.agent] = (attempt.candidate, score(conclusion))

    def record(self, agent: str, line: int | None, proposal: Proposal, evidence: Evidence) -> Attempt:
        with self.changed:
            attempt = Attempt(
                number=len(self.attempts),
                agent=agent,
                line=line,
                candidate=proposal.candidate.id,
                recipe=proposal.recipe,
                parent=proposal.parent,
                hypothesis=proposal.hypothesis,
                evidence=evidence,
                verdict=decide(evidence),
            )
            conclusion = (
                None if agent == BASELINE else conclude(attempt, self.standings.baseline_times[EAGER], self.setup)
            )
            self.store.add_attempt(self.setup_id, attempt, proposal.candidate, conclusion)
            self._remember(attempt, conclusion)
            if conclusion and attempt.verdict.outcome == "keep":
                best = f"best now {self.standings.speedups()[EAGER]:.2f}x eager"
                self.log(
                    agent, "keep", f"#{attempt.number} {describe(attempt.recipe)}: {attempt.verdict.reason}; {best}"
                )
            self.changed.notify_all()
        return attempt

    def add_line(self, line: Line) -> Line:
        with self.changed:
            line = line.model_copy(update={"born": len(self.attempts)})
            self.store.add_line(self.setup_id, line)
            self.lines.append(line)
            if line.sources:
                kinds = {conclusion.attempt: conclusion for conclusion in self._conclusions}
                cited = " and ".join(f"{kinds[n].agent}'s {kinds[n].kind} #{n}" for n in line.sources)
                self.log(line.agent, "draft", f"{line.label} ({line.role}), using the conclusion of {cited}")
        return line

    def log(self, agent: str, kind: EventKind, text: str) -> None:
        event = Event(seconds=self.budget.spent, agent=agent, kind=kind, text=text)
        self.store.add_event(self.setup_id, event)
        self._announce(event)

    def entrant(self, attempt: Attempt) -> Entrant:
        return Entrant(self._candidate(attempt.candidate), trusted=START not in attempt.recipe)

    def incumbents(self) -> dict[int, Incumbent]:
        with self.changed:
            held = self.standings.holders.items()
            return {shape: Incumbent(self.entrant(holder), self.standings.times[shape]) for shape, holder in held}

    def view(self, agent: str) -> View:
        with self.changed:
            remembered = self._conclusions[-self._retention :] if self._retention else self._conclusions
            best = {
                name: Best(copy.deepcopy(self._candidate(candidate)), speedup)
                for name, (candidate, speedup) in self._best.items()
            }
            history, lines = tuple(self.histories[agent]), tuple(self.lines)
            return View(history, tuple(remembered), lines, MappingProxyType(best), frozenset(self.tried))
