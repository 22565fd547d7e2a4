"""The built-in agent. Its proposals are a function of the seed and the verdicts, so it keeps no state."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from kernelarc.agents import drafting, tuner
from kernelarc.agents.protocol import Proposal, View
from kernelarc.agents.sources import binding_in
from kernelarc.agents.space import Space, describe, recipe_key
from kernelarc.agents.strategy import Strategy
from kernelarc.compiler.patterns.binding import BINDING
from kernelarc.guard.verdict import passed_times
from kernelarc.problem.recipe import Recipe
from kernelarc.store.records import Attempt, Line

_DRAFT_PATIENCE = {"exploit": 16, "near-miss": 16, "structural": 32}  # a structural idea may lose for a while
_NEUTRAL = 1.05  # of the time without the move
_OVERTAKEN = 0.85  # of the leader's speed, on the shape where a line comes closest
_LATELY = 32  # conclusions
_STEEPNESS = 4  # at 0.85 of the leader's speed, a batch is halved
_EXPLORING = 0.3  # how often a move other than the line's best is tuned
_WRONG = "INCORRECT_NUMERICAL"


class Idea(NamedTuple):
    recipe: Recipe
    why: str
    parent: int | None = None
    focus: int | None = None


def joined_at_first_priors(moves: Sequence[str], space: Space) -> Recipe:
    """Returns a recipe of each of these moves that applies, and suits those before it."""
    base: Recipe = {}
    for move in moves:
        joined = (base | {move: prior} for prior in space.priors.get(move, [])[:1])
        base = next(filter(space.is_valid, joined), base)
    return base


class BuiltInAgent:
    is_author = False
    fruitless_drafts: float = drafting.FRUITLESS_DRAFTS

    def __init__(self, strategy: Strategy, space: Space, seed: int, *, is_frugal: bool = False) -> None:
        """One that `is_frugal` gives no try to a line that starts far behind the leader."""
        self.name = strategy.name
        self._is_frugal = is_frugal
        self._strategy = strategy
        self._space = space
        self._seed = seed

    @property
    def _moves(self) -> tuple[str, ...]:
        """The verdict on `torch.compile` may withdraw one during the search."""
        return tuple(move for move in self._strategy.moves if move in self._space.knobs)

    def first_line(self) -> Line | None:
        # Without a move of its own, it would only repeat a part of the default plan.
        base = joined_at_first_priors(self._strategy.together if self._moves else (), self._space)
        moves = tuple(dict.fromkeys((*self._moves, *base)))
        return Line(agent=self.name, number=0, label=self._strategy.label, role="structural", base=base, moves=moves)

    def patience(self, line: Line) -> int:
        return _DRAFT_PATIENCE[line.role] if line.number else self._strategy.patience

    def draft(self, view: View) -> Line | None:
        return drafting.draft(self.name, self._moves, self._space, view)

    def propose(self, line: Line, view: View) -> list[Proposal]:
        """Structure first: each move alone, then the moves together. Knobs come last."""
        attempts = sorted(view.history, key=lambda attempt: recipe_key(attempt.recipe))  # verdicts come in any order
        rng = random.Random(f"{self._seed} {self.name} {line.number} {view.attempts}")
        if self._is_overtaken(line, view):
            return []
        for ideas in (
            self._openings(line, 0),
            self._joins(line, attempts, view),
            self._refinements(line, attempts, rng),
        ):
            if chosen := list(itertools.islice(self._plausible(self._untried(ideas, view), view), self._batch(view))):
                return [
                    Proposal(recipe, self._space.render(recipe), f"{why}: {describe(recipe)}", parent, focus)
                    for recipe, why, parent, focus in chosen
                ]
        return []

    def _batch(self, view: View) -> int:
        """A line that has won the lead takes more of the device. While siblings gain, one that trails takes less."""
        usual = view.judges * self._strategy.batch
        share = drafting.share_of_the_lead(view)
        if share == 1 and any(attempt.verdict.won for attempt in view.history):
            return 2 * usual
        recent = view.conclusions[-_LATELY:]
        is_gaining = any(conclusion.kind == "win" and conclusion.agent != self.name for conclusion in recent)
        return max(1, round(usual * share**_STEEPNESS)) if is_gaining else usual

    def _is_overtaken(self, line: Line, view: View) -> bool:
        """A sibling's win leaves this line far behind, and its moves could go on top of that win."""
        if self._is_frugal and drafting.share_at_best(line, view) <= _OVERTAKEN:
            return True
        if drafting.share_of_the_lead(view) > _OVERTAKEN or not (better := self.draft(view)):
            return False
        return drafting.is_on_the_lead(better, view)

    def _untried(self, ideas: Iterator[Idea], view: View) -> Iterator[Idea]:
        seen = set()
        for idea in ideas:
            if (key := recipe_key(idea.recipe)) not in view.tried and key not in seen:
                seen.add(key)
                if self._space.is_valid(idea.recipe):
                    yield idea

    def _plausible(self, ideas: Iterator[Idea], view: View) -> Iterator[Idea]:
        """A binding is a guess. Each gets one try at a time until it proves wrong, and none while another stands."""
        passed = {binding for c in view.conclusions if c.speedups and (binding := binding_in(c.recipe))}
        failures = [(attempt.recipe, attempt.evidence.failure) for attempt in view.history]
        spent = {binding_in(recipe) for recipe, failure in failures if failure and failure.status == _WRONG}
        is_settled = bool(passed - spent)
        for idea in ideas:
            if not (binding := binding_in(idea.recipe)) or binding in passed:
                yield idea
            elif not is_settled and binding not in spent:
                spent.add(binding)
                yield idea

    def _openings(self, line: Line, rank: int) -> Iterator[Idea]:
        parent = line.sources[0] if line.sources else None
        if line.base:
            yield Idea(line.base, "join", parent)
        if not line.number:  # its moves were joined unseen, so any of them may do harm
            for left_out in reversed(line.base if len(line.base) > 1 else {}):
                yield Idea({move: knobs for move, knobs in line.base.items() if move != left_out}, "try")
        for move in line.moves:
            if move not in line.base and rank < len(priors := self._space.priors.get(move, [])):
                yield Idea(self._space.with_needs(line.base | {move: priors[rank]}), "try", parent)

    def _joins(self, line: Line, attempts: Sequence[Attempt], view: View) -> Iterator[Idea]:
        """Adds to the line's best each other move that did no harm."""
        speed = {frozenset(c.recipe): drafting.score(c) for c in sorted(view.conclusions, key=drafting.score)}
        passed = sorted((a for a in attempts if not a.evidence.failure), key=_overall_time)
        without = speed.get(frozenset(line.base), 1.0)
        for move in line.moves:
            partner = next((attempt for attempt in passed if move in attempt.recipe), None)
            if not partner or speed.get(frozenset(partner.recipe), 0) * _NEUTRAL < without:
                continue
            if not any(set(attempt.recipe) == {*passed[0].recipe, move} for attempt in attempts):
                yield Idea(passed[0].recipe | {move: partner.recipe[move]}, "join", passed[0].number)
        if "no_host_sync" in line.moves and "cuda_graph" in line.moves:  # the first makes the second possible
            yield Idea(line.base | {"no_host_sync": {}, "cuda_graph": {}}, "join")

    def _refinements(self, line: Line, attempts: Sequence[Attempt], rng: random.Random) -> Iterator[Idea]:
        for rank in range(1, max((len(self._space.priors.get(move, [])) for move in line.moves), default=0)):
            yield from self._openings(line, rank)
        focus = rng.randrange(self._space.shape_count)
        ranked = sorted(attempts, key=lambda attempt: _time_on(attempt, focus))
        anchors = {
            move: anchor
            for anchor in reversed(ranked)
            for move in line.moves
            if move in anchor.recipe and self._space.knobs.get(move)
        }
        moves = sorted(anchors, key=lambda move: (_time_on(anchors[move], focus), move))
        if rng.random() < _EXPLORING:
            rng.shuffle(moves)
        for move in moves:
            trials = [(attempt.recipe[move], _time_on(attempt, focus)) for attempt in ranked if move in attempt.recipe]
            values = self._space.knobs.get(move, {})
            own = anchors[move].recipe[move]
            settled = {BINDING: [own[BINDING]]} if binding_in({move: own}) else {}
            for knobs in tuner.suggestions({**values, **settled}, trials, rng):
                yield Idea(anchors[move].recipe | {move: knobs}, "tune", anchors[move].number, focus)


def _time_on(attempt: Attempt, shape: int) -> float:
    return passed_times(attempt.evidence).get(shape, math.inf)


def _overall_time(attempt: Attempt) -> tuple[int, float]:
    """An attempt that screening gave up on comes after all that were screened whole."""
    times = passed_times(attempt.evidence)
    return -len(times), geometric_mean(times.values())
