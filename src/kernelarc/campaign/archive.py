"""The ledger as authors see it."""

import copy
from collections.abc import Sequence

from kernelarc.agents.protocol import Standing
from kernelarc.campaign.ledger import Ledger
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.recipe import Recipe
from kernelarc.store.records import Attempt, EarlierConclusion


class ReadOnly:
    def __init__(self, ledger: Ledger) -> None:
        problem = ledger.store.problem()
        assert problem
        self._ledger = ledger
        self.problem = problem
        self.setup = ledger.setup.model_copy(deep=True)
        self.is_site = ledger.store.site() is not None
        self.earlier: Sequence[EarlierConclusion] = ledger.store.earlier_conclusions()

    def standing(self) -> Standing:
        with self._ledger.changed:
            standings = self._ledger.standings
            holders = {shape: holder.number for shape, holder in standings.holders.items()}
            return Standing(dict(standings.times), holders, copy.deepcopy(standings.baseline_times))

    def attempt(self, number: int) -> Attempt:
        if not 0 <= number < self._ledger.attempts:
            raise InputError(f"there is no attempt #{number}: the last is #{self._ledger.attempts - 1}")
        return self._ledger.store.attempt(self._ledger.setup_id, number)[0]

    def source(self, number: int) -> Candidate:
        return self._ledger.store.candidate(self.attempt(number).candidate)

    def first_verdict(self, recipe: Recipe) -> int | None:
        return self._ledger.first_verdict(recipe)
