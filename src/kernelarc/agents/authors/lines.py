"""An author's lines of work: which source it works on, and what it turns to after a plateau."""

from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean

from kernelarc.agents.drafting import score
from kernelarc.agents.protocol import View
from kernelarc.agents.strategy import Strategy
from kernelarc.guard.verdict import best_estimates
from kernelarc.store.names import is_authored
from kernelarc.store.records import Attempt, Line, Role

PATIENCE = {"exploit": 4, "near-miss": 4, "structural": 8}  # a structural idea may lose for a while
_REPAIRS = 2  # rejections in a row after which a source is given up


def working_attempt(line: Line, history: Sequence[Attempt]) -> int | None:
    """The attempt whose source the author goes on from. None is the reference."""
    own = sorted(history, key=lambda attempt: attempt.number)
    passed = [attempt for attempt in own if not attempt.evidence.failure]
    rejections = sum(not passed or attempt.number > passed[-1].number for attempt in own)
    if own and (0 < rejections <= _REPAIRS or own[-1].verdict.outcome in ("keep", "lateral")):
        return own[-1].number
    if passed:
        return min(passed, key=lambda attempt: geometric_mean(best_estimates(attempt.evidence).values())).number
    return line.sources[0] if line.sources else None


def next_role(agent: str, view: View) -> tuple[Role, tuple[int, ...]]:
    """The one that other authors have least of, so that all three stay alive; and the attempts to build on."""
    ranked = sorted(view.conclusions, key=lambda c: (is_authored(c.recipe), score(c)), reverse=True)
    revived = {number for line in view.lines if line.playbook and line.role == "near-miss" for number in line.sources}
    near = {c.agent: c.attempt for c in reversed(ranked) if c.kind == "near-miss" and c.attempt not in revived}
    wins = [c for c in view.conclusions if c.kind == "win"]
    options: dict[Role, tuple[int, ...]] = {
        "exploit": (max(wins, key=score).attempt,) if wins else (),
        "near-miss": tuple(c.attempt for c in ranked if c.attempt in near.values())[:2],  # to be combined
        "structural": (),
    }
    authors = [line for line in view.lines if line.playbook]
    live = Counter(line.role for line in {line.agent: line for line in authors}.values() if line.agent != agent)
    own = Counter(line.role for line in authors if line.agent == agent)
    open_roles = [role for role, sources in options.items() if sources or role == "structural"]
    role = min(open_roles, key=lambda role: (live[role], own[role]))
    return role, options[role]


def line_of(agent: str, strategy: Strategy, view: View | None = None) -> Line:
    """An agent's first line starts from the reference. With a view, this is the line after its last."""
    number = sum(line.agent == agent for line in view.lines) if view else 0
    role, sources = next_role(agent, view) if view and number else ("structural", ())
    return Line(
        agent=agent, number=number, label=strategy.label, role=role, moves=(), playbook=strategy.name, sources=sources
    )


def unused(strategies: Sequence[Strategy], lines: Sequence[Line]) -> Strategy | None:
    taken = {line.playbook for line in lines}
    return next((strategy for strategy in strategies if strategy.name not in taken), None)
