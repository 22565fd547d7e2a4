"""One proposal's way to a recorded verdict."""

import contextlib
import functools
from collections.abc import Callable

from kernelarc.agents.protocol import Proposal
from kernelarc.campaign.judge_pool import INCUMBENT_FAILED, JudgePool, PooledJudge
from kernelarc.campaign.ledger import Ledger
from kernelarc.guard.judge.confirmation import contested
from kernelarc.guard.judge.evaluation import Evaluation, Incumbent, Submission
from kernelarc.guard.remote.transport import Lost
from kernelarc.guard.verdict import DECISIVE, LONG_SECONDS, decide
from kernelarc.store.names import BASELINE, HOME, holds_a_source, is_as_written
from kernelarc.store.records import Attempt, Evidence

_LONGEST_WAIT = 120.0
_MAYBE_THE_MACHINE = ("RUNTIME_ERROR", "COMPILE_ERROR", "TIMEOUT")


class _Doubted(Exception):
    """A node that is dying, or lacks a compiler, fails candidates that are sound."""


def try_out(
    judge_pool: JudgePool, ledger: Ledger, agent: str, line: int | None, proposal: Proposal, rank: int = 0
) -> Attempt:
    """Only this process records, so a judge that is lost on the way leaves no trace, and the first begins anew."""
    record = functools.partial(ledger.record, agent, line, proposal)
    at_home = agent == BASELINE  # where it has been compiled
    while True:
        with contextlib.suppress(_Doubted), judge_pool.acquire(at_home=at_home, rank=rank) as member:
            return _Trial(member, ledger, proposal, is_baseline=agent == BASELINE).run(record)
        at_home = True  # whatever ended one judge must not go round them all


class _Trial:
    def __init__(self, member: PooledJudge, ledger: Ledger, proposal: Proposal, *, is_baseline: bool) -> None:
        self._member = member
        self._service = member.service
        self._ledger = ledger
        self._proposal = proposal
        self._is_baseline = is_baseline

    def run(self, record: Callable[[Evidence], Attempt]) -> Attempt:
        ledger = self._ledger
        proposal = self._proposal
        is_written = is_as_written(proposal.recipe)
        is_foreign = holds_a_source(proposal.recipe)
        with (
            self._member.evaluation(Submission(proposal.candidate, trusted=not is_foreign)) as number,
            ledger.duel_order.entered() as give_way,
        ):
            standing = {shape: held.seconds for shape, held in self._member.timed_here(ledger.incumbents()).items()}
            evaluation = self._service.screen(number, standing, proposal.focus, self._is_baseline or is_written)
            if is_written and not evaluation.evidence.failure:
                evaluation = self._service.profile(number)
            give_way(*self._claim(evaluation))
            # These duels cost processes or long calls. Side by side, each winner would fight for the other's place.
            due = self._due(evaluation, ledger.incumbents())
            with ledger.duelling if (is_foreign and due) or _is_long(due) else contextlib.nullcontext():
                attempt = self._settle(number, evaluation, record)
        with contextlib.suppress(Lost):
            if is_written and attempt.verdict.won and (counters := self._service.counters(proposal.candidate)):
                evidence = attempt.evidence.model_copy(update={"counters": counters})
                ledger.store.annotate(ledger.setup_id, attempt.model_copy(update={"evidence": evidence}))
        return attempt

    def _due(self, evaluation: Evaluation, incumbents: dict[int, Incumbent]) -> dict[int, Incumbent]:
        return contested(evaluation, self._member.timed_here(incumbents), always=self._is_baseline)

    def _claim(self, evaluation: Evaluation) -> tuple[float, float]:
        """Its best share of an incumbent's time, and how long its duels can wait."""
        due = self._due(evaluation, self._ledger.incumbents())
        screened = evaluation.evidence.screened
        share = min((screened[shape] / incumbent.seconds for shape, incumbent in due.items()), default=1.0)
        is_dear = share * DECISIVE > 1 and _is_long(due)
        return share, min(_LONGEST_WAIT, self._ledger.budget.left / 2) if is_dear else 0.0

    def _settle(self, number: int, evaluation: Evaluation, record: Callable[[Evidence], Attempt]) -> Attempt:
        ledger = self._ledger
        is_profiled = bool(evaluation.evidence.profile)
        while True:
            self._require_sound_machine(evidence := evaluation.evidence)
            if due := self._due(evaluation, incumbents := ledger.incumbents()):
                evaluation = self._service.confirm(number, due, [shape.floor for shape in ledger.setup.shapes])
            elif not is_profiled and decide(evidence).won:
                evaluation = self._service.profile(number)
                is_profiled = True
            else:
                with ledger.changed:
                    if _holders(ledger.incumbents()) == _holders(incumbents):
                        return record(evidence.model_copy(update={"judge": self._member.name}))

    def _require_sound_machine(self, evidence: Evidence) -> None:
        if self._member.name != HOME:
            if any(duel.incumbent_failure for duel in evidence.duels):
                raise Lost(INCUMBENT_FAILED)
            if evidence.failure and evidence.failure.status in _MAYBE_THE_MACHINE:
                raise _Doubted


def _holders(incumbents: dict[int, Incumbent]) -> dict[int, str]:
    return {shape: held.submission.candidate.id for shape, held in incumbents.items()}


def _is_long(due: dict[int, Incumbent]) -> bool:
    return any(incumbent.seconds > LONG_SECONDS for incumbent in due.values())
