"""One proposal's way to a recorded verdict."""

from kernelarc.agents.protocol import Proposal
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.standings import BASELINE
from kernelarc.guard.confirmation import confirm, contested
from kernelarc.guard.judge import Entrant, Judge
from kernelarc.moves.space import START
from kernelarc.store.records import Attempt


def try_out(judge: Judge, ledger: Ledger, agent: str, line: int | None, proposal: Proposal) -> Attempt:
    is_baseline = agent == BASELINE  # then every shape is timed, however slow
    floors = [shape.floor for shape in ledger.setup.shapes]
    with judge.hear(Entrant(proposal.candidate, trusted=START not in proposal.recipe)) as hearing:
        standing = {shape: incumbent.seconds for shape, incumbent in ledger.incumbents().items()}
        judge.screen(hearing, standing, focus=proposal.focus, whole=is_baseline)
        while True:
            with ledger.changed:
                if not (due := contested(hearing.evidence, ledger.incumbents(), always=is_baseline)):
                    return ledger.record(agent, line, proposal, hearing.evidence)
            confirm(judge, hearing, due, floors)
