"""One proposal's way to a recorded verdict."""

from collections.abc import Mapping

from kernelarc.agents.protocol import Proposal
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.standings import BASELINE
from kernelarc.guard import verdict
from kernelarc.guard.judge import Entrant, Incumbent, Judge
from kernelarc.moves.space import START
from kernelarc.store.records import Attempt, Evidence


def try_out(judge: Judge, ledger: Ledger, agent: str, line: int | None, proposal: Proposal) -> Attempt:
    is_baseline = agent == BASELINE  # then every shape is timed, however slow
    with judge.hear(Entrant(proposal.candidate, trusted=START not in proposal.recipe)) as hearing:
        standing = {shape: incumbent.seconds for shape, incumbent in ledger.incumbents().items()}
        judge.screen(hearing, standing, focus=proposal.focus, whole=is_baseline)
        while True:
            with ledger.changed:
                if not (due := _contested(hearing.evidence, ledger.incumbents(), is_baseline)):
                    return ledger.record(agent, line, proposal, hearing.evidence)
            judge.confirm(hearing, due)


def _contested(evidence: Evidence, incumbents: Mapping[int, Incumbent], always: bool) -> dict[int, Incumbent]:
    """A duel is never repeated. But a win over an incumbent that has since lost its place counts for nothing."""
    if evidence.failure or not evidence.complete:
        return {}
    duels, won, due = verdict.last_duels(evidence), verdict.decide(evidence).won, {}
    for shape, incumbent in incumbents.items():
        if shape in duels:
            is_due = shape in won and duels[shape].incumbent != incumbent.entrant.candidate.id
        else:
            is_due = always or verdict.is_promising(evidence.screened[shape], incumbent.seconds, evidence.margin)
        if is_due:
            due[shape] = incumbent
    return due
