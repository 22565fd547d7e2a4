"""Eager, `torch.compile` and the user's own kernel, through the same guard as every candidate."""

import contextlib
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from kernelarc.agents.protocol import Proposal
from kernelarc.agents.space import Space
from kernelarc.campaign.judge_pool import JudgePool
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.trial import try_out
from kernelarc.guard.check import unusable_reference
from kernelarc.guard.fault import Cancelled
from kernelarc.guard.judge.evaluation import Submission
from kernelarc.problem.recipe import Recipe
from kernelarc.store.names import BASELINE, EAGER, START, TORCH_COMPILE
from kernelarc.store.records import Evidence, Failure

_LEAST_PATIENCE = 60.0
_PATIENCE_WITHOUT_A_BUDGET = 600.0
_RETRY_SECONDS = 0.1


def judge_given_baselines(judge_pool: JudgePool, ledger: Ledger, space: Space, *, has_start: bool) -> None:
    """Eager, and the user's own kernel."""
    recipes: dict[str, Recipe] = {EAGER: {}}
    if has_start:
        recipes[START] = {START: {}}
    for name, recipe in recipes.items():
        if name not in ledger.standings.baselines:
            try_out(judge_pool, ledger, BASELINE, None, Proposal(recipe, space.render(recipe), name))
            _report(ledger, name)
        if name == EAGER and (failure := ledger.standings.baselines[name].evidence.failure):
            raise unusable_reference(failure)


def _report(ledger: Ledger, name: str) -> None:
    if failure := ledger.standings.baselines[name].evidence.failure:
        ledger.log(BASELINE, "baseline", f"{name} is rejected ({failure.status}): {failure.reason}")
    elif name != EAGER:
        speedups = ledger.standings.speedups()
        ledger.log(BASELINE, "baseline", f"{name} runs at {speedups[EAGER] / speedups[name]:.2f}x eager")


def adapt_space(space: Space, failure: Failure | None) -> None:
    """Draws the search's lesson from the verdict on `torch.compile`."""
    status = failure and failure.status
    if status == "TIMEOUT" and _unrolls(space):
        space.spare_inductor_the_whole()
    if status == "INCORRECT_NUMERICAL":
        space.keep_roundings()
    else:
        space.withdraw("exact_fusion")  # it can only be slower than fusing everything


def _unrolls(space: Space) -> bool:
    """Dynamo unrolls a loop over data, such as a batch's requests, and Inductor may then take many minutes."""
    return any(program.depends_on_data for program in space.programs)


class CompiledBaseline:
    """`torch.compile`, which is judged beside the search where the machine allows, and never waited for without end."""

    def __init__(self, judge_pool: JudgePool, ledger: Ledger, space: Space, *, is_awaited: bool = True) -> None:
        self._is_awaited = is_awaited
        self._judge_pool = judge_pool
        self._ledger = ledger
        self._space = space
        self._now = ledger.budget.now
        self._patience = _PATIENCE_WITHOUT_A_BUDGET
        if math.isfinite(seconds := ledger.budget.seconds):
            self._patience = max(_LEAST_PATIENCE, seconds / 2 if _unrolls(space) else seconds)
        self._setting = f"compile patience {ledger.setup_id}"
        self._deadline = self._now() + self._patience
        self._is_abandoned = False
        self._work: Future[None] | None = None

    @contextlib.contextmanager
    def started(self, *, is_skipped: bool) -> Iterator[None]:
        """What `finish` has not waited for is left to the next run."""
        ledger = self._ledger
        with ThreadPoolExecutor(1) as thread:
            if not self._is_due():
                adapt_space(self._space, ledger.standings.baselines[TORCH_COMPILE].evidence.failure)
            elif is_skipped:
                ledger.log(BASELINE, "baseline", "the budget is too short to compile with torch.compile as well")
            elif self._judge_pool.judge.compiles_in_background:
                ledger.log(BASELINE, "baseline", "compiling with torch.compile, beside the search")
                ledger.awaits_baseline = True
                self._work = thread.submit(self._judge_in_background)
            elif self._is_awaited:
                ledger.log(BASELINE, "baseline", "compiling with torch.compile, apart from the budget")
                self._judge(in_background=False)
            else:
                ledger.log(BASELINE, "baseline", "there is no room to compile with torch.compile beside the search")
            try:
                yield
            finally:
                self._is_abandoned = self._work is not None and not self._work.done()

    def finish(self) -> None:
        """Waits for its verdict, apart from the budget, or else gives it up."""
        if not self._work:
            return
        if not self._work.done() and not self._is_awaited:
            self._is_abandoned = True
            self._ledger.log(BASELINE, "baseline", "torch.compile has not finished within the budget")
        elif not self._work.done():
            left = max(self._deadline - self._now(), 0)
            self._ledger.log(BASELINE, "baseline", f"waiting for torch.compile, which has {left:.0f} s left")
        with self._ledger.budget.aside():
            self._work.result()

    def _is_due(self) -> bool:
        """One that ran out of time gets another try under a larger budget."""
        if not (earlier := self._ledger.standings.baselines.get(TORCH_COMPILE)):
            return True
        is_late = earlier.evidence.failure is not None and earlier.evidence.failure.status == "TIMEOUT"
        had = self._ledger.store.setting(self._setting) or math.inf
        return is_late and math.isfinite(self._ledger.budget.seconds) and self._patience > had

    def _is_over(self) -> bool:
        return self._is_abandoned or self._now() > self._deadline

    def _judge_in_background(self) -> None:
        try:
            self._judge(in_background=True)
        finally:
            with self._ledger.changed:
                self._ledger.awaits_baseline = False
                self._ledger.changed.notify_all()

    def _judge(self, *, in_background: bool) -> None:
        ledger = self._ledger
        proposal = Proposal({TORCH_COMPILE: {}}, self._space.stock_compiled(), TORCH_COMPILE)
        try:
            with self._judge_pool.judge.pool.apart(proposal.candidate.id, self._is_over):
                if failure := self._compile(proposal, in_background):
                    ledger.record(BASELINE, None, proposal, Evidence(failure=failure))
                else:
                    # Screening loads each shape again, from Inductor's cache.
                    extended = max(self._deadline, self._now() + self._patience / 2)
                    self._deadline = extended if in_background else math.inf
                    self._try_out(proposal)
                self._deadline = math.inf
        except Cancelled:
            if self._is_abandoned:
                return
            reason = f"it had not finished after {self._patience:.0f} s, and a larger --budget gives it longer"
            ledger.store.save_setting(self._setting, self._patience)
            ledger.record(BASELINE, None, proposal, Evidence(failure=Failure(status="TIMEOUT", reason=reason)))
        adapt_space(self._space, ledger.standings.baselines[TORCH_COMPILE].evidence.failure)
        _report(ledger, TORCH_COMPILE)

    def _compile(self, proposal: Proposal, in_background: bool) -> Failure | None:
        judge = self._judge_pool.judge
        submission = Submission(proposal.candidate, trusted=True)
        if in_background:
            return judge.compile(submission, judge.pool.size // 2)
        with self._ledger.budget.aside():
            return judge.compile(submission)

    def _try_out(self, proposal: Proposal) -> None:
        """As the search ends, the judges refuse all work for a moment."""
        while not self._is_over():
            with contextlib.suppress(Cancelled):
                try_out(self._judge_pool, self._ledger, BASELINE, None, proposal)
                return
            time.sleep(_RETRY_SECONDS)
        raise Cancelled
