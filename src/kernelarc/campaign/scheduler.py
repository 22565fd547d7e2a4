"""Shares a campaign's limits: who may propose a candidate, which duel comes first, and how long an agent may think."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from kernelarc.agents.protocol import Agent, Finished

if TYPE_CHECKING:
    from kernelarc.campaign.ledger import Ledger


_UNSCREENED = 0.0
_PROMISING = 0.9
LONGEST_SECONDS = 600.0
AFTER_THE_STOP_SECONDS = 10.0
_TICK_SECONDS = 0.1
Thought = TypeVar("Thought")


class CandidateQuota:
    """Shares a limit of candidates. Built-in agents are so much quicker than authors that they would take all."""

    def __init__(
        self, ledger: "Ledger", agents: Sequence[Agent], limit: int | None, is_at_work: Callable[[Agent], bool]
    ) -> None:
        self._ledger = ledger
        self._limit = limit
        self._is_at_work = is_at_work
        self._authors = [agent for agent in agents if agent.is_author]
        self._before = ledger.standings.candidates, self._written()
        self.writing: set[str] = set()  # each has a place waiting, so that no paid answer is thrown away

    def _written(self) -> int:
        names = {author.name for author in self._authors}
        return sum(count for (name, _), count in self._ledger.standings.outcomes.items() if name in names)

    def free(self, agent: Agent) -> int:
        """While an author is at work, half of this run's places are kept for authors. Needs the ledger's mutex."""
        if self._limit is None:
            return sys.maxsize
        ledger = self._ledger
        earlier, written_earlier = self._before
        left = self._limit - ledger.standings.candidates - sum(key not in ledger.tried for key in ledger.pending)
        at_work = [author for author in self._authors if self._is_at_work(author)]
        kept = len(self.writing)
        if at_work and not agent.is_author:
            kept = max(kept, (self._limit - earlier + 1) // 2 - (self._written() - written_earlier))
        return max(0, left - kept)


class DuelOrder:
    """Where duels are dear, the most promising candidate fights first, and the others' may then not be needed."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._shares: dict[object, float] = {}  # of the incumbent's time, for each candidate before the judge

    @property
    def has_a_likely_winner(self) -> bool:
        with self._changed:
            return any(_UNSCREENED < share < _PROMISING for share in self._shares.values())

    @contextlib.contextmanager
    def entered(self) -> Iterator[Callable[[float, float], None]]:
        """Gives a function that takes the candidate's screened share, and how many seconds it may wait for others."""
        own = object()

        def give_way(share: float, seconds: float) -> None:
            with self._changed:
                self._shares[own] = share
                self._changed.notify_all()
                present = list(self._shares)  # a stream of later ones must not hold it up for ever
                self._changed.wait_for(lambda: all(self._shares.get(key, share) >= share for key in present), seconds)

        with self._changed:
            self._shares[own] = _UNSCREENED
        try:
            yield give_way
        finally:
            with self._changed:
                del self._shares[own]
                self._changed.notify_all()


def in_time(think: Callable[[], Thought], stop: threading.Event) -> Thought:
    """Raises Finished if `think` takes too long. It cannot be cut short, so its thread is then left behind."""
    thought = Future[Thought]()
    began = time.monotonic()

    def work() -> None:
        try:
            thought.set_result(think())
        except BaseException as error:
            thought.set_exception(error)

    (thread := threading.Thread(target=work, daemon=True)).start()
    deadline = began + LONGEST_SECONDS
    while not wait([thought], _TICK_SECONDS).done:
        if stop.is_set():
            deadline = min(deadline, time.monotonic() + AFTER_THE_STOP_SECONDS)
        if time.monotonic() > deadline and (frame := sys._current_frames().get(thread.ident or 0)):
            calls = traceback.extract_stack(frame, limit=4)
            place = " > ".join(f"{Path(call.filename).stem}.{call.name}" for call in calls)
            raise Finished(f"it is still thinking after {time.monotonic() - began:.0f} s, in {place}")
    return thought.result()
