"""Begins with the recipes that won on problems of like structure, and tunes the best of them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kernelarc.agents.builtin import BuiltInAgent, Idea
from kernelarc.agents.protocol import View
from kernelarc.agents.space import Space, recipe_key
from kernelarc.agents.strategy import Strategy
from kernelarc.problem.recipe import Recipe
from kernelarc.store.names import RECALL
from kernelarc.store.records import Line

_LABEL = "what won on problems of like structure"
_ALIKE = 0.5  # the share of two problems' operators that both have
_MOST_LESSONS = 6


class Lesson(NamedTuple):
    problem: str
    operators: frozenset[str]
    recipe: Recipe
    shapes: int  # that it holds there


def fitted(recipe: Recipe, space: Space) -> Recipe:
    """Without the moves that do not apply here. A knob whose value is not on offer gets its usual one."""
    return {
        move: space.priors[move][0]
        | {name: value for name, value in knobs.items() if value in space.knobs[move].get(name, ())}
        for move, knobs in recipe.items()
        if move in space.knobs
    }


def applicable(lessons: Iterable[Lesson], space: Space) -> list[Lesson]:
    """Those of the most alike problems first, each fitted to this one."""
    own = space.operators

    def likeness(lesson: Lesson) -> float:
        return len(own & lesson.operators) / max(len(own | lesson.operators), 1)

    chosen: dict[str, Lesson] = {}
    for lesson in sorted(lessons, key=lambda lesson: (likeness(lesson), lesson.shapes), reverse=True):
        if len(chosen) == _MOST_LESSONS or likeness(lesson) < _ALIKE:
            break
        if (recipe := fitted(lesson.recipe, space)) and space.is_valid(recipe):
            chosen.setdefault(recipe_key(recipe), lesson._replace(recipe=recipe))
    return list(chosen.values())


class RecallAgent(BuiltInAgent):
    def __init__(self, lessons: Sequence[Lesson], space: Space, seed: int) -> None:
        moves = tuple(dict.fromkeys(move for lesson in lessons for move in lesson.recipe))
        super().__init__(Strategy(name=RECALL, label=_LABEL, moves=moves, batch=3), space, seed)
        self._lessons = lessons

    def draft(self, view: View) -> Line | None:
        return None

    def _openings(self, line: Line, rank: int) -> Iterator[Idea]:
        return (Idea(lesson.recipe, f"won on {lesson.problem}") for lesson in self._lessons if rank == 0)
