"""The built-in agents on a recording, with and without each part of the method.

A campaign's agents race each other. Here they go in rounds, so that a seed fixes the run: all propose from the same
conclusions, and their batches are then judged in a random order.
"""

import contextlib
import dataclasses
import random
import sys
import tempfile
from pathlib import Path

from kernelarc.agents.builtin import BuiltInAgent
from kernelarc.agents.protocol import Proposal, View
from kernelarc.agents.space import recipe_key
from kernelarc.agents.strategy import Strategy, built_in_strategies
from kernelarc.bench.ablation.problems import SUBJECTS
from kernelarc.bench.ablation.replay import Run, judge, open_ledger
from kernelarc.campaign.ledger import Ledger
from kernelarc.store.records import Line


class _NeverDrafts(BuiltInAgent):
    """An agent that stays on its first line until nothing is left to try."""

    def patience(self, line: Line) -> int:
        return sys.maxsize

    def draft(self, view: View) -> Line | None:
        return None


class _Alone(_NeverDrafts):
    """An agent that sees only its own conclusions."""

    def propose(self, line: Line, view: View) -> list[Proposal]:
        own = tuple(conclusion for conclusion in view.conclusions if conclusion.agent == self.name)
        return super().propose(line, dataclasses.replace(view, conclusions=own, best={}, lines=(line,)))


def _strategies() -> list[Strategy]:
    recorded = {move for subject in SUBJECTS for move in subject.narrowed}
    return [strategy for strategy in built_in_strategies() if recorded.intersection(strategy.moves)]


def one_agent(run: Run, seed: int) -> None:
    moves = tuple(move for strategy in _strategies() for move in strategy.moves)
    _search(run, seed, [_NeverDrafts(Strategy(name="all", label="every move", moves=moves, batch=1), run.space, seed)])


def without_sharing(run: Run, seed: int) -> None:
    _search(run, seed, [_Alone(strategy, run.space, seed) for strategy in _strategies()])


def without_drafting(run: Run, seed: int) -> None:
    _search(run, seed, [_NeverDrafts(strategy, run.space, seed) for strategy in _strategies()])


def full_method(run: Run, seed: int) -> None:
    _search(run, seed, [BuiltInAgent(strategy, run.space, seed) for strategy in _strategies()])


def _search(run: Run, seed: int, agents: list[BuiltInAgent]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ledger = open_ledger(run, Path(folder))
        with contextlib.closing(ledger.store):
            _play_rounds(run, ledger, agents, random.Random(seed))


def _play_rounds(run: Run, ledger: Ledger, agents: list[BuiltInAgent], rng: random.Random) -> None:
    lines: dict[str, Line | None] = {}
    for agent in agents:
        first = agent.first_line()
        lines[agent.name] = ledger.add_line(first) if first else None
    while True:
        batch: dict[str, tuple[Line, Proposal]] = {}
        for agent in rng.sample(agents, len(agents)):
            line, proposals = _turn(ledger, agent, lines[agent.name])
            lines[agent.name] = line
            if line:
                batch = {recipe_key(proposal.recipe): (line, proposal) for proposal in proposals} | batch
        if not batch:
            return
        for line, proposal in rng.sample(list(batch.values()), len(batch)):
            judge(run, ledger, line.agent, line.number, proposal)


def _turn(ledger: Ledger, agent: BuiltInAgent, line: Line | None) -> tuple[Line | None, list[Proposal]]:
    """Returns the agent's line and its next proposals, drafting if it must. An agent that rests has neither."""
    while True:
        if line and ledger.history(agent.name, line.number).fruitless < agent.patience(line):
            proposals = agent.propose(line, ledger.view(agent.name, line.number))
            if proposals:
                return line, proposals
        if ledger.fruitless_drafts(agent.name) >= agent.fruitless_drafts:
            return None, []
        drafted = agent.draft(ledger.view(agent.name, None))
        if not drafted:
            return None, []
        line = ledger.add_line(drafted)
