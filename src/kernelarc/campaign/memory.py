"""What agents see of the past. Everything stays in the store; these keep the part that can still matter."""

from collections import deque

from kernelarc.agents.drafting import score
from kernelarc.store.names import is_as_written, is_authored
from kernelarc.store.records import Attempt, Conclusion

RECENT = 128


class SharedMemory:
    """With no retention limit: the latest conclusions, and each agent's best of each kind for each set of moves.

    Authors' conclusions are few and dear, so the built-in agents' cannot push them out.
    """

    def __init__(self, retention: int | None) -> None:
        self._keeps_best = retention is None
        self._recent: deque[Conclusion] = deque(maxlen=retention or RECENT)
        self._written: deque[Conclusion] = deque(maxlen=0 if retention else RECENT)
        self._best: dict[tuple[str, str, frozenset[str]], Conclusion] = {}

    def add(self, conclusion: Conclusion) -> None:
        self._recent.append(conclusion)
        if is_as_written(conclusion.recipe):
            self._written.append(conclusion)
        moves = frozenset(() if is_authored(conclusion.recipe) else conclusion.recipe)
        key = (conclusion.agent, conclusion.kind, moves)
        if self._keeps_best and (key not in self._best or score(conclusion) > score(self._best[key])):
            self._best[key] = conclusion

    def conclusions(self) -> tuple[Conclusion, ...]:
        by_attempt = {kept.attempt: kept for kept in (*self._best.values(), *self._written, *self._recent)}
        return tuple(by_attempt[number] for number in sorted(by_attempt))


class LineHistory:
    """One line's latest attempts, and its last winner on each shape."""

    def __init__(self, line: int) -> None:
        self.line = line
        self.count = 0
        self.fruitless = 0
        self._recent: deque[Attempt] = deque(maxlen=RECENT)
        self._winners: dict[int, Attempt] = {}

    def add(self, attempt: Attempt) -> None:
        self.count += 1
        self.fruitless = 0 if attempt.verdict.won else self.fruitless + 1
        self._recent.append(attempt)
        self._winners |= dict.fromkeys(attempt.verdict.won, attempt)

    def attempts(self) -> tuple[Attempt, ...]:
        return tuple({attempt.number: attempt for attempt in (*self._winners.values(), *self._recent)}.values())
