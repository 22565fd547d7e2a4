"""A new line after a plateau: what siblings found productive, minus the known traps."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from kernelarc.agents.protocol import View
from kernelarc.agents.space import MOVES, Space, compatible, recipe_key
from kernelarc.problem.recipe import Recipe
from kernelarc.store.records import MAX_LABEL, Conclusion, Line, Role

FRUITLESS_DRAFTS = 3
_RUINOUS = 0.8  # of eager's speed
_SAME_WORDS = 0.6


def score(conclusion: Conclusion) -> float:
    return geometric_mean(conclusion.speedups.values()) if conclusion.speedups else 0.0


def share_of_the_lead(view: View) -> float:
    """The speed of the agent's line over the best that anyone has, on the shape where it comes closest."""
    own = {attempt.number for attempt in view.history}
    measured = [(c.attempt in own, *found) for c in view.conclusions for found in c.speedups.items()]
    lead = {shape: speedup for _, shape, speedup in sorted(measured, key=lambda found: found[2])}
    return max((speedup / lead[shape] for is_own, shape, speedup in measured if is_own), default=1.0)


def share_at_best(line: Line, view: View) -> float:
    """The speed of a line's best, or of what it builds on, over the leader's. A first line builds on the reference."""
    known = {*line.sources, *(attempt.number for attempt in view.history)}
    own = [score(conclusion) for conclusion in view.conclusions if conclusion.attempt in known]
    return max([1.0, *own]) / max([1.0, *map(score, view.conclusions)])


def is_on_the_lead(line: Line, view: View) -> bool:
    return any(idea.attempt in line.sources for idea in _ideas(view.conclusions)[:1])


def known_traps(conclusions: Sequence[Conclusion]) -> set[str]:
    """Moves that were rejected or far slower than eager in every recipe that held them."""
    tried = {move for conclusion in conclusions for move in conclusion.recipe}
    bearable = [c for c in conclusions if max(c.speedups.values(), default=0) >= _RUINOUS]
    return tried.difference(*(conclusion.recipe for conclusion in bearable))


def _ideas(conclusions: Sequence[Conclusion]) -> list[Conclusion]:
    """The best conclusion for each productive set of moves, best first."""
    productive = [c for c in conclusions if c.kind != "trap" and all(move in MOVES for move in c.recipe)]
    ideas: dict[frozenset[str], Conclusion] = {}
    for conclusion in sorted(productive, key=score, reverse=True):
        ideas.setdefault(frozenset(conclusion.recipe), conclusion)
    return list(ideas.values())


def _options(agent: str, own_moves: Sequence[str], space: Space, view: View, on_the_lead: bool) -> Iterator[Line]:
    """Those that build on the best idea, or else all the others. A join may not be valid, which is dear to find out."""
    ideas = _ideas(view.conclusions)
    traps = known_traps(view.conclusions)
    proven = {move for idea in ideas for move in idea.recipe}
    number = sum(line.agent == agent for line in view.lines)

    def line(role: Role, base: Recipe, moves: Sequence[str], how: str, *sources: Conclusion) -> Line:
        label = f"{' + '.join(sources[0].recipe)} {how}"[:MAX_LABEL]
        cited = tuple(source.attempt for source in sources)
        return Line(agent=agent, number=number, label=label, role=role, base=base, moves=tuple(moves), sources=cited)

    for idea in (idea for idea in ideas if idea.agent != agent):
        role: Role = "exploit" if idea.kind == "win" else "near-miss"
        addable = [
            move
            for move in own_moves
            if (idea is ideas[0]) == on_the_lead
            and move not in traps
            and move not in idea.recipe
            and any(space.is_valid(idea.recipe | {move: prior}) for prior in space.priors.get(move, [])[:4])
        ]
        if addable:
            how = f"with {', '.join(addable)}"
            yield line(role if proven.intersection(addable) else "structural", idea.recipe, addable, how, idea)
        for other in (other for other in ideas if (idea is ideas[0] or other is ideas[0]) == on_the_lead):
            joined = other.recipe | idea.recipe
            is_new = len(joined) > max(len(idea.recipe), len(other.recipe)) and recipe_key(joined) not in view.tried
            if is_new and compatible(joined):
                tunable = [move for move in own_moves if move in joined]
                yield line(role, joined, tunable, f"joined to {' + '.join(other.recipe)}", idea, other)


def repeats(line: Line, lines: Sequence[Line]) -> bool:
    """An author's line is known by its words, and any other by its moves."""
    if line.playbook:
        return any(other.playbook and alike(line.label, other.label) for other in lines)
    return any({*line.base, *line.moves} == {*other.base, *other.moves} for other in lines)


def alike(label: str, other: str) -> bool:
    mine, theirs = ({word[:6] for word in re.findall(r"\w{3,}|\d+", text.lower())} for text in (label, other))
    return len(mine & theirs) >= _SAME_WORDS * len(mine | theirs)


def draft(agent: str, own_moves: Sequence[str], space: Space, view: View) -> Line | None:
    """The best option of whichever role the siblings' lines have least of, which keeps all three alive."""
    live = Counter(line.role for line in {line.agent: line for line in view.lines}.values() if line.agent != agent)
    for on_the_lead in (True, False):
        for line in sorted(_options(agent, own_moves, space, view, on_the_lead), key=lambda line: live[line.role]):
            if not repeats(line, view.lines) and space.is_valid(line.base):
                return line
    return None
