"""One proposal's way to a recorded verdict."""

import contextlib
import functools
from collections.abc import Callable

from kernelarc.agents.protocol import Proposal
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.standings import BASELINE
from kernelarc.guard.confirmation import confirm, contested
from kernelarc.guard.judge import Entrant, Hearing, Incumbent, Judge
from kernelarc.guard.profile import take_counters, take_profile
from kernelarc.guard.verdict import DECISIVE, LONG_SECONDS, decide
from kernelarc.moves.sources import is_as_written, source_in
from kernelarc.store.records import Attempt, Evidence

_LONGEST_WAIT = 120.0


def try_out(judge: Judge, ledger: Ledger, agent: str, line: int | None, proposal: Proposal) -> Attempt:
    is_baseline, is_written = agent == BASELINE, is_as_written(proposal.recipe)  # these are timed on every shape
    is_foreign = bool(source_in(proposal.recipe))
    with (
        judge.hear(Entrant(proposal.candidate, trusted=not is_foreign)) as hearing,
        ledger.precedence.entered() as give_way,
    ):
        standing = {shape: incumbent.seconds for shape, incumbent in ledger.incumbents().items()}
        judge.screen(hearing, standing, focus=proposal.focus, whole=is_baseline or is_written)
        if is_written and not hearing.evidence.failure:
            take_profile(judge, hearing)
        give_way(*_claim(ledger, hearing, is_baseline))
        # These duels cost processes or long calls. Side by side, each winner would fight again for the other's place.
        due = _due(ledger, hearing, is_baseline)
        with ledger.duelling if (is_foreign and due) or _is_long(due) else contextlib.nullcontext():
            attempt = _settle(
                judge, ledger, hearing, is_baseline, functools.partial(ledger.record, agent, line, proposal)
            )
    if is_written and attempt.verdict.won and (counters := take_counters(judge, proposal.candidate)):
        evidence = attempt.evidence.model_copy(update={"counters": counters})
        ledger.store.annotate(ledger.setup_id, attempt.model_copy(update={"evidence": evidence}))
    return attempt


def _due(ledger: Ledger, hearing: Hearing, is_baseline: bool) -> dict[int, Incumbent]:
    return contested(hearing, ledger.incumbents(), always=is_baseline)


def _is_long(due: dict[int, Incumbent]) -> bool:
    return any(incumbent.seconds > LONG_SECONDS for incumbent in due.values())


def _claim(ledger: Ledger, hearing: Hearing, is_baseline: bool) -> tuple[float, float]:
    """Its best share of an incumbent's time, and how long its duels can wait."""
    due, screened = _due(ledger, hearing, is_baseline), hearing.evidence.screened
    share = min((screened[shape] / incumbent.seconds for shape, incumbent in due.items()), default=1.0)
    is_dear = share * DECISIVE > 1 and _is_long(due)
    return share, min(_LONGEST_WAIT, ledger.budget.left / 2) if is_dear else 0.0


def _settle(
    judge: Judge, ledger: Ledger, hearing: Hearing, is_baseline: bool, record: Callable[[Evidence], Attempt]
) -> Attempt:
    is_profiled = bool(hearing.evidence.profile)
    while True:
        with ledger.changed:
            due = _due(ledger, hearing, is_baseline)
            if not due and (is_profiled or not decide(hearing.evidence).won):
                return record(hearing.evidence)
        if due:
            confirm(judge, hearing, due, [shape.floor for shape in ledger.setup.shapes])
        else:
            take_profile(judge, hearing)
            is_profiled = True
