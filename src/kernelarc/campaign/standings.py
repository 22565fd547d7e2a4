"""Who holds each shape, replayed from the verdicts."""

from collections import Counter
from collections.abc import Mapping
from statistics import geometric_mean, median

from kernelarc.guard.verdict import best_estimates, last_duels
from kernelarc.store.names import BASELINE
from kernelarc.store.records import Attempt, Setup


class Standings:
    def __init__(self, setup: Setup) -> None:
        self._weights = [len(shape.workloads) for shape in setup.shapes]
        self.holders: dict[int, Attempt] = {}
        self.times: dict[int, float] = {}
        self.timed_by: dict[int, str] = {}  # the judge that each of those times is from
        self.verdicts: Counter[str] = Counter()  # of candidates, by judge
        self.baselines: dict[str, Attempt] = {}
        self.baseline_times: dict[str, dict[int, float]] = {}
        self.candidates = 0
        self.outcomes: Counter[tuple[str, str]] = Counter()  # by agent and outcome
        self.last_keep = 0

    def add(self, attempt: Attempt) -> None:
        self.outcomes[attempt.agent, attempt.verdict.outcome] += 1
        if attempt.agent == BASELINE:
            self.baselines[attempt.hypothesis] = attempt
            if not attempt.evidence.failure:
                self.baseline_times[attempt.hypothesis] = best_estimates(attempt.evidence)
        else:
            self.candidates += 1
            self.verdicts[attempt.evidence.judge] += 1
        for shape, duel in last_duels(attempt.evidence).items():
            holder = self.holders[shape]
            if duel.pairs and duel.incumbent == holder.candidate:  # a newer reading of the incumbent
                self.times[shape] = median(incumbent for _, incumbent in duel.pairs)
                self.timed_by[shape] = attempt.evidence.judge
                if holder.agent == BASELINE:
                    self.baseline_times[holder.hypothesis][shape] = self.times[shape]
        for shape, seconds in attempt.verdict.won.items():
            self.holders[shape] = attempt
            self.times[shape] = seconds
            self.last_keep = attempt.number
            self.timed_by[shape] = attempt.evidence.judge

    def overall(self, ratios: Mapping[int, float]) -> float:
        """The geometric mean over workloads."""
        return geometric_mean([ratio for shape, ratio in ratios.items() for _ in range(self._weights[shape])])

    def speedups(self) -> dict[str, float]:
        """So far. They come from different moments, so only the closing measurement is published."""
        return {
            name: self.overall({shape: seconds / self.times[shape] for shape, seconds in times.items()})
            for name, times in list(self.baseline_times.items())  # the live view reads this from its own thread
            if times.keys() <= self.times.keys()
        }
