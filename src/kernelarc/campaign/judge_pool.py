"""The judges of a run, one for each device. A candidate goes to the least busy, and stays until its verdict."""

import concurrent.futures
import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelarc.campaign.ledger import Ledger
from kernelarc.guard.fault import Cancelled
from kernelarc.guard.judge.evaluation import Incumbent, Submission
from kernelarc.guard.judge.judge import Judge
from kernelarc.guard.judge.service import JudgeService
from kernelarc.guard.remote.connect import Connection
from kernelarc.guard.remote.transport import Lost, Transport
from kernelarc.guard.timing.drift import Place
from kernelarc.store.names import HOME

INCUMBENT_FAILED = "a candidate that had passed elsewhere failed there"
_LONGEST_WAIT = 60.0  # for judges to start; later ones join when they are ready


class PooledJudge:
    """One device's judge, as a campaign uses it."""

    def __init__(self, name: str, service: JudgeService) -> None:
        self.name = name
        self.service = service
        self.capacity = service.capacity()
        self.busy = 0
        self.device_seconds = 0.0
        self._numbers = itertools.count()
        self._timing = threading.Lock()
        self._times: dict[Place, float] = {}

    @contextlib.contextmanager
    def evaluation(self, submission: Submission) -> Iterator[int]:
        self.service.begin_evaluation(number := next(self._numbers), submission)
        try:
            yield number
        finally:
            with contextlib.suppress(Lost):  # the verdict may be on record by now
                self.service.end_evaluation(number)
                self.device_seconds = self.service.device_seconds()

    def timed_here(self, incumbents: Mapping[int, Incumbent]) -> dict[int, Incumbent]:
        """Even two cards of one model differ. So an incumbent whose time is from another is timed on this one."""
        return {
            shape: held if held.judge == self.name else held._replace(seconds=self._time(held, shape))
            for shape, held in incumbents.items()
        }

    def _time(self, held: Incumbent, shape: int) -> float:
        with self._timing:
            if (place := (held.submission.candidate.id, shape)) not in self._times:
                if (seconds := self.service.time(held.submission, shape)) is None and self.name != HOME:
                    raise Lost(INCUMBENT_FAILED)
                self._times[place] = seconds or held.seconds
            return self._times[place]


class _Ticket(NamedTuple):
    round: int
    arrival: int
    at_home: bool


class JudgePool:
    def __init__(self, judge: Judge, ledger: Ledger) -> None:
        self.judge = judge
        self._ledger = ledger
        self._home = PooledJudge(HOME, JudgeService(judge))
        self._changed = threading.Condition()
        self._members: list[PooledJudge] = [self._home]
        self._others: dict[PooledJudge, Transport] = {}  # those that have left, too
        self._is_cancelled = self._is_over = False
        self._waiting: list[_Ticket] = []
        self._round = 0
        self._arrivals = itertools.count()

    @property
    def size(self) -> int:
        return len(self._members)

    @property
    def capacity(self) -> int:
        return sum(member.capacity for member in self._members)

    @property
    def device_seconds(self) -> float:
        return self._home.service.device_seconds() + sum(member.device_seconds for member in list(self._others))

    @contextlib.contextmanager
    def joined_by(self, connections: Sequence[Connection]) -> Iterator[None]:
        seconds = max(min(_LONGEST_WAIT, self._ledger.budget.left / 4), 0)
        late = concurrent.futures.wait([connection.service for connection in connections], seconds).not_done
        for connection in connections:
            if connection.service in late:
                self._note(f"the judge {connection.transport.name} has not started yet, and joins when it has")
            connection.service.add_done_callback(functools.partial(self._admit, connection.transport))
        try:
            yield
        finally:
            self._send_others_away()

    def _note(self, text: str) -> None:
        if not self._is_over:
            self._ledger.log("campaign", "note", text)

    def _admit(self, transport: Transport, opened: concurrent.futures.Future[JudgeService | None]) -> None:
        try:
            if not (service := opened.result()):
                return
            if service.terms() != self._home.service.terms():
                raise Lost("it has another clock, or finds other shapes")
            service.set_margin(self.judge.margin)
            member = PooledJudge(transport.name, service)
        except (Lost, OSError) as cause:
            self._note(f"the judge {transport.name} is left out: {cause}")
            return transport.close()
        with self._changed:
            if self._is_over:
                return transport.close()
            self._members = [*self._members, member]
            self._others[member] = transport
            self._changed.notify_all()
        self._note(f"the judge {transport.name} joins")

    @contextlib.contextmanager
    def acquire(self, *, at_home: bool, rank: int = 0) -> Iterator[PooledJudge]:
        """Waits for a judge that has room. If that judge is lost, it is dismissed, and the block ends early.

        Agents take turns, and `rank` is the proposal's position in its batch. So a large batch keeps nobody waiting.
        """

        def free(ticket: _Ticket) -> list[PooledJudge]:
            return [one for one in ([self._home] if ticket.at_home else self._members) if one.busy < one.capacity]

        with self._changed:
            self._waiting.append(own := _Ticket(self._round + rank, next(self._arrivals), at_home))
            self._changed.wait_for(lambda: self._is_cancelled or own is min(filter(free, self._waiting), default=None))
            self._waiting.remove(own)
            self._changed.notify_all()
            if self._is_cancelled:
                raise Cancelled
            self._round = max(self._round, own.round + any(other.round > own.round for other in self._waiting))
            member = min(free(own), key=lambda one: one.busy)
            member.busy += 1
        try:
            yield member
        except Lost as cause:
            self._dismiss(member, cause)
        finally:
            with self._changed:
                member.busy -= 1
                self._changed.notify_all()

    def _dismiss(self, member: PooledJudge, cause: Lost) -> None:
        with self._changed:
            if member not in self._members:
                return
            self._members = [other for other in self._members if other is not member]
        self._note(f"the judge {member.name} is lost, and others take its candidates: {cause}")
        self._others[member].close()

    def cancel(self) -> None:
        """Ends the work in hand, and refuses more until `resume`. The other judges are ended, since one may hang."""
        with self._changed:
            self._is_cancelled = True
            self._changed.notify_all()
        self._home.service.cancel()
        self._send_others_away()

    def _send_others_away(self) -> None:
        with self._changed:
            self._is_over = True
            self._members = [self._home]
        for transport in self._others.values():
            transport.close()

    def resume(self) -> None:
        self._home.service.resume()
        self._is_cancelled = False
