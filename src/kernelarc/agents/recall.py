"""Begins with the recipes that won on problems of like structure, and tunes the best of them."""

import collections
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kernelarc.agents.builtin import BuiltInAgent, Idea
from kernelarc.agents.protocol import View
from kernelarc.agents.space import Space, compatible, recipe_key
from kernelarc.agents.strategy import Strategy
from kernelarc.compiler.sites import SITES
from kernelarc.problem.recipe import Recipe
from kernelarc.store.names import RECALL
from kernelarc.store.records import Line

_LABEL = "what won on problems of like structure"
_ALIKE = 0.5  # the share of two problems' operators that both have
_MOST_WARM_STARTS = 6


class WarmStart(NamedTuple):
    problem: str
    operators: frozenset[str]
    recipe: Recipe
    shapes: int  # that it holds there


def fitted(recipe: Recipe, space: Space) -> Recipe:
    """Without the moves that do not apply here. A knob whose value is not on offer gets its usual one."""
    if SITES in recipe:  # the sites here are others, so all get the kernel that most had there
        [(commonest, _)] = collections.Counter(recipe[SITES].values()).most_common(1)
        joined = json.loads(str(commonest)) | recipe
        recipe = joined if compatible(joined) else recipe
    return {
        move: space.priors[move][0]
        | {name: value for name, value in knobs.items() if value in space.knobs[move].get(name, ())}
        for move, knobs in recipe.items()
        if move in space.knobs
    }


def applicable(warm_starts: Iterable[WarmStart], space: Space) -> list[WarmStart]:
    """Those of the most alike problems first, each fitted to this one."""
    own = space.operators

    def likeness(warm_start: WarmStart) -> float:
        return len(own & warm_start.operators) / max(len(own | warm_start.operators), 1)

    chosen: dict[str, WarmStart] = {}
    for warm_start in sorted(
        warm_starts, key=lambda warm_start: (likeness(warm_start), warm_start.shapes), reverse=True
    ):
        if len(chosen) == _MOST_WARM_STARTS or likeness(warm_start) < _ALIKE:
            break
        if (recipe := fitted(warm_start.recipe, space)) and space.is_valid(recipe):
            chosen.setdefault(recipe_key(recipe), warm_start._replace(recipe=recipe))
    return list(chosen.values())


class RecallAgent(BuiltInAgent):
    def __init__(self, warm_starts: Sequence[WarmStart], space: Space, seed: int) -> None:
        moves = tuple(dict.fromkeys(move for warm_start in warm_starts for move in warm_start.recipe))
        super().__init__(Strategy(name=RECALL, label=_LABEL, moves=moves, batch=3), space, seed)
        self._warm_starts = warm_starts

    def draft(self, view: View) -> Line | None:
        return None

    def _openings(self, line: Line, rank: int) -> Iterator[Idea]:
        return (
            Idea(warm_start.recipe, f"won on {warm_start.problem}") for warm_start in self._warm_starts if rank == 0
        )
