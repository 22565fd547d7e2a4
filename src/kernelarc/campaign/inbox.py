"""Judges what outside agents have queued, in whichever process has the campaign's judge."""

import contextlib
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from kernelarc.agents.protocol import Proposal
from kernelarc.agents.sources import source_name
from kernelarc.agents.space import recipe_key
from kernelarc.campaign.judge_pool import JudgePool
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.trial import try_out
from kernelarc.guard.fault import Cancelled
from kernelarc.problem.recipe import Recipe
from kernelarc.store.records import QueuedSubmission, Receipt

_POLL_SECONDS = 0.2
_MOST_AT_ONCE = 1024


class Inbox:
    def __init__(self, judge_pool: JudgePool, ledger: Ledger) -> None:
        self._judge_pool = judge_pool
        self._ledger = ledger

    def serve(self, stop: threading.Event) -> None:
        """What is cut short stays in the queue."""
        taken: dict[int, Future[None]] = {}
        with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
            while not stop.is_set():
                for number in [number for number, work in taken.items() if work.done()]:
                    taken.pop(number).result()
                for number, submission in self._ledger.store.queue().items():
                    if number not in taken and len(taken) < 2 * self._judge_pool.capacity:
                        taken[number] = threads.submit(self._take, number, submission, self._line(submission), stop)
                stop.wait(_POLL_SECONDS)

    def _line(self, submission: QueuedSubmission) -> int:
        """An outside agent's line begins with its first submission on it."""
        ledger = self._ledger
        line = submission.line
        with ledger.changed:
            own = [known for known in ledger.lines if known.agent == line.agent]
            is_here = submission.setup == ledger.setup_id  # attempts are numbered anew on each set-up
            if own and (line.number <= own[-1].number if is_here else line.label == own[-1].label):
                return min(line.number, own[-1].number) if is_here else own[-1].number
            changes = {"number": len(own)} | ({} if is_here else {"sources": (), "role": "structural"})
            return ledger.add_line(line.model_copy(update=changes)).number

    def _take(self, number: int, submission: QueuedSubmission, line: int, stop: threading.Event) -> None:
        ledger = self._ledger
        candidate = self._ledger.store.candidate(submission.candidate)
        recipe: Recipe = {source_name(candidate): {}}
        with ledger.changed:
            ledger.changed.wait_for(lambda: stop.is_set() or recipe_key(recipe) not in ledger.pending)
            if stop.is_set():
                return
            if (earlier := ledger.first_verdict(recipe)) is not None:
                receipt = Receipt(setup=ledger.setup_id, attempt=earlier, is_duplicate=True)
                return ledger.store.save_receipt(number, receipt)
            ledger.pending.add(recipe_key(recipe))
        parent = submission.parent if submission.setup == ledger.setup_id else None
        with contextlib.suppress(Cancelled), ledger.releasing([recipe_key(recipe)]):
            proposal = Proposal(recipe, candidate, submission.hypothesis, parent)
            attempt = try_out(self._judge_pool, ledger, submission.line.agent, line, proposal)
            ledger.store.save_receipt(
                number, Receipt(setup=ledger.setup_id, attempt=attempt.number, is_duplicate=False)
            )
