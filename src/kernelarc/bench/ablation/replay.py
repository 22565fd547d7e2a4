"""Lets agents search a recording, which stands in for both the compiler and the guard."""

import math
import time
from pathlib import Path

from kernelarc.agents.protocol import Proposal
from kernelarc.agents.space import Space, recipe_key
from kernelarc.bench.ablation.recording import Recording
from kernelarc.campaign.budget import Budget
from kernelarc.campaign.ledger import Ledger
from kernelarc.guard.verdict import MIN_PAIRS
from kernelarc.problem.candidate import ENTRY, Candidate
from kernelarc.problem.recipe import Recipe
from kernelarc.store.folder import Store
from kernelarc.store.names import BASELINE, EAGER
from kernelarc.store.records import Duel, Evidence, Failure, Setup, ShapeFacts

NEAR = 1.02  # of the best recorded time


class RecordedSpace(Space):
    def __init__(self, recording: Recording) -> None:
        self.knobs = dict(recording.knobs)
        self.priors = recording.priors
        self.recording = recording
        self.programs = []
        self.shape_count = 1
        self._openers = {}
        self.seconds = {
            recipe_key(recording.recipes[index]): (microseconds or math.inf) / 1e6
            for index, microseconds in recording.microseconds.items()
        }
        self.best = min(self.seconds.values())

    def is_valid(self, recipe: Recipe) -> bool:
        return recipe_key(recipe) in self.seconds

    def render(self, recipe: Recipe) -> Candidate:
        return Candidate(files={ENTRY: f"# {recipe_key(recipe)}"})


class Over(Exception):
    """The run has come near the best, or has spent its candidates."""


class Run:
    """One search from the reference. A recipe that it has already tried costs nothing."""

    def __init__(self, space: RecordedSpace, budget: int) -> None:
        self.space = space
        self._budget = budget
        self.tried = {recipe_key({}): space.seconds[recipe_key({})]}

    @property
    def candidates(self) -> int:
        return len(self.tried) - 1

    @property
    def excess(self) -> float:
        """Returns the best time so far, over the best recorded."""
        return min(self.tried.values()) / self.space.best

    def time(self, recipe: Recipe) -> float:
        """Returns the recipe's recorded time, or raises Over if this try ends the run."""
        key = recipe_key(recipe)
        if key not in self.tried:
            self.tried[key] = self.space.seconds[key]
            if self.excess <= NEAR or self.candidates == self._budget:
                raise Over
        return self.tried[key]


def open_ledger(run: Run, folder: Path) -> Ledger:
    recording = run.space.recording
    store = Store(folder, durable=False)
    setup = Setup(
        device=f"a replay of {recording.device}",
        versions=recording.versions,
        clock=recording.clock,
        precision="tolerance",
        shapes=(ShapeFacts(label=recording.problem, workloads=(0,), floor=0),),
        margin=recording.margin,
        bytes_per_second=0,
        flop_per_second={},
    )
    ledger = Ledger(store, store.add_setup(setup), Budget(math.inf, time.monotonic()), None, lambda _: None)
    judge(run, ledger, BASELINE, None, Proposal({}, run.space.render({}), EAGER))
    return ledger


def judge(run: Run, ledger: Ledger, agent: str, line: int | None, proposal: Proposal) -> None:
    """Records a verdict from a duel whose every pair has the two recorded times. Raises Over."""
    evidence = Evidence(failure=Failure(status="RUNTIME_ERROR", reason="it was rejected when it was recorded"))
    seconds = run.time(proposal.recipe)
    if seconds < math.inf:
        times = dict(ledger.standings.times)
        duels = []
        if times:  # the first baseline has no incumbent
            incumbent = ledger.standings.holders[0].candidate
            duels.append(Duel(shape=0, incumbent=incumbent, pairs=((seconds, times[0]),) * MIN_PAIRS))
        margin = ledger.setup.margin
        evidence = Evidence(screened={0: seconds}, standing=times, complete=True, duels=tuple(duels), margin=margin)
    ledger.record(agent, line, proposal, evidence)
