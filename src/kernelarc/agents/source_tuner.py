"""Searches the knobs that a source declares: the user's `--start`, and whatever authors write."""

import math
from collections.abc import Sequence

from kernelarc.agents import drafting
from kernelarc.agents.builtin import BuiltInAgent
from kernelarc.agents.protocol import Proposal, View
from kernelarc.agents.space import Space
from kernelarc.agents.strategy import Strategy
from kernelarc.store.names import START, TUNER, is_as_written
from kernelarc.store.records import Conclusion, Line

_AUTHORED_PATIENCE = 8  # each setting costs a process, and a better source may soon follow
_WITHIN_REACH = 0.6  # of the best speed on some shape


class SourceTuner(BuiltInAgent):
    fruitless_drafts = math.inf  # it drafts only when someone has written more

    def __init__(self, strategies: Sequence[Strategy], space: Space, seed: int) -> None:
        [own] = (strategy for strategy in strategies if strategy.name == TUNER)
        super().__init__(own.model_copy(update={"moves": (START,)}), space, seed)

    def first_line(self) -> Line | None:
        return super().first_line() if START in self._space.knobs and self._space.admit(START) else None

    def patience(self, line: Line) -> int:
        return self._strategy.patience if START in line.moves else _AUTHORED_PATIENCE

    def propose(self, line: Line, view: View) -> list[Proposal]:
        newer = [c for c in view.conclusions if c.kind == "win" and c.attempt >= line.born and is_as_written(c.recipe)]
        if line.sources and view.attempts >= self._strategy.batch and any(self._space.admit(*c.recipe) for c in newer):
            return []  # a later winner has knobs too
        self._space.admit(line.moves[0])
        return super().propose(line, view)

    def draft(self, view: View) -> Line | None:
        own = [line for line in view.lines if line.agent == self.name]
        for conclusion in _promising(view):
            [name] = conclusion.recipe
            if not any(name in line.moves for line in own) and self._space.admit(name):
                label = f"the knobs of #{conclusion.attempt}"
                source = (conclusion.attempt,)
                return Line(agent=TUNER, number=len(own), label=label, role="exploit", moves=(name,), sources=source)
        return None


def _promising(view: View) -> list[Conclusion]:
    """Winners first, the latest of them before all."""
    best: dict[int, float] = {}
    for conclusion in view.conclusions:
        best |= {shape: max(speedup, best.get(shape, 0)) for shape, speedup in conclusion.speedups.items()}
    own_bests = {found.attempt for found in view.best.values()}
    chosen = [
        c
        for c in view.conclusions
        if is_as_written(c.recipe)
        and (c.attempt in own_bests or any(ratio >= _WITHIN_REACH * best[shape] for shape, ratio in c.speedups.items()))
    ]
    return sorted(chosen, key=lambda c: (c.attempt if c.kind == "win" else 0, drafting.score(c)), reverse=True)
