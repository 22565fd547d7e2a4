"""A function's result is loaded often, so its Inductor code is built as libraries where those are as fast."""

import math
from collections.abc import Sequence

from kernelarc.agents.space import Space
from kernelarc.campaign.ledger import Ledger
from kernelarc.guard.calls import Rejected
from kernelarc.guard.judge.evaluation import Submission
from kernelarc.guard.judge.judge import FRESH_PAIR, Judge
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.recipe import Recipe
from kernelarc.store.names import EAGER, TORCH_COMPILE, holds_a_source, source_in

_TRIES = 3  # of a comparison, which on a tie is decided by noise


def _like(ledger: Ledger, space: Space, choice: Recipe, shape: int) -> Recipe:
    """Eager code may hold a shape only because a noisy duel left it there, and would lose it at the close."""
    times = ledger.standings.baseline_times
    is_behind = not choice and times.get(TORCH_COMPILE, {}).get(shape, math.inf) < times[EAGER][shape]
    own = {TORCH_COMPILE: {}} if is_behind else choice
    return choice if (like := space.built_ahead(own, shape)) == own else like


def with_libraries(judge: Judge, ledger: Ledger, space: Space, choices: Sequence[Recipe]) -> list[Recipe]:
    """For each shape, its choice or the like of it that is built ahead. That may be slower by half the margin."""
    likes = [_like(ledger, space, choice, shape) for shape, choice in enumerate(choices)]
    if not (changed := [shape for shape, like in enumerate(likes) if like != choices[shape]]):
        return list(choices)
    is_trusted = not any(holds_a_source(recipe) and not source_in(recipe) for recipe in choices)
    usual, built = (
        Submission(space.gate([{} if source_in(recipe) else recipe for recipe in recipes]), trusted=is_trusted)
        for recipes in (choices, likes)
    )
    ledger.log("campaign", "note", "building the result's Inductor code as libraries, apart from the budget")
    with ledger.budget.aside():
        failure = judge.compile(built)
    kept = list(choices)
    for shape in [] if failure else changed:
        seen = judge.shapes[shape]
        cost = Cost()
        try:
            with judge.lease_together({"usual": usual, "built": built}, "built", cost, shape) as leases:
                judge.examine(leases["built"], seen.workloads + seen.checked, cost)
                pairs = (judge.time(list(leases.values()), shape, FRESH_PAIR, cost) for _ in range(_TRIES))
                if any(new <= old * (1 + judge.margin / 2) for old, new in pairs):
                    kept[shape] = likes[shape]
        except Rejected as rejection:
            failure = rejection.failure
    if failure:
        ledger.log("campaign", "note", f"a library is not used ({failure.reason})")
    return kept
