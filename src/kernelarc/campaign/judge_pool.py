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
from kernelarc.guard.judge.evaluation import Entrant, Incumbent
from kernelarc.guard.judge.judge import Judge
from kernelarc.guard.judge.service import Clerk
from kernelarc.guard.remote.connect import Summons
from kernelarc.guard.remote.transport import Link, Lost
from kernelarc.guard.timing.drift import Place
from kernelarc.store.names import HOME

INCUMBENT_FAILED = "a candidate that had passed elsewhere failed there"
_LONGEST_WAIT = 60.0  # for judges to start; later ones join when they are ready


class Station:
    """One device's judge, as a campaign uses it."""

    def __init__(self, name: str, clerk: Clerk) -> None:
        self.name, self.clerk, self.places = name, clerk, clerk.places()
        self.busy, self.device_seconds = 0, 0.0
        self._numbers, self._timing = itertools.count(), threading.Lock()
        self._times: dict[Place, float] = {}

    @contextlib.contextmanager
    def hearing(self, entrant: Entrant) -> Iterator[int]:
        self.clerk.hear(number := next(self._numbers), entrant)
        try:
            yield number
        finally:
            with contextlib.suppress(Lost):  # the verdict may be on record by now
                self.clerk.adjourn(number)
                self.device_seconds = self.clerk.device_seconds()

    def timed_here(self, incumbents: Mapping[int, Incumbent]) -> dict[int, Incumbent]:
        """Even two cards of one model differ. So an incumbent whose time is from another is timed on this one."""
        return {
            shape: held if held.judge == self.name else held._replace(seconds=self._time(held, shape))
            for shape, held in incumbents.items()
        }

    def _time(self, held: Incumbent, shape: int) -> float:
        with self._timing:
            if (place := (held.entrant.candidate.id, shape)) not in self._times:
                if (seconds := self.clerk.time(held.entrant, shape)) is None and self.name != HOME:
                    raise Lost(INCUMBENT_FAILED)
                self._times[place] = seconds or held.seconds
            return self._times[place]


class _Ticket(NamedTuple):
    round: int
    arrival: int
    at_home: bool


class Panel:
    def __init__(self, judge: Judge, ledger: Ledger) -> None:
        self.judge, self._ledger, self._home = judge, ledger, Station(HOME, Clerk(judge))
        self._changed = threading.Condition()
        self._stations: list[Station] = [self._home]
        self._others: dict[Station, Link] = {}  # those that have left, too
        self._is_cancelled = self._is_over = False
        self._waiting: list[_Ticket] = []
        self._round, self._arrivals = 0, itertools.count()

    @property
    def size(self) -> int:
        return len(self._stations)

    @property
    def places(self) -> int:
        return sum(station.places for station in self._stations)

    @property
    def device_seconds(self) -> float:
        return self._home.clerk.device_seconds() + sum(station.device_seconds for station in list(self._others))

    @contextlib.contextmanager
    def joined_by(self, summoned: Sequence[Summons]) -> Iterator[None]:
        seconds = max(min(_LONGEST_WAIT, self._ledger.budget.left / 4), 0)
        late = concurrent.futures.wait([summons.clerk for summons in summoned], seconds).not_done
        for summons in summoned:
            if summons.clerk in late:
                self._note(f"the judge {summons.link.name} has not started yet, and joins when it has")
            summons.clerk.add_done_callback(functools.partial(self._admit, summons.link))
        try:
            yield
        finally:
            self._send_others_away()

    def _note(self, text: str) -> None:
        if not self._is_over:
            self._ledger.log("campaign", "note", text)

    def _admit(self, link: Link, opened: concurrent.futures.Future[Clerk | None]) -> None:
        try:
            if not (clerk := opened.result()):
                return
            if clerk.terms() != self._home.clerk.terms():
                raise Lost("it has another clock, or finds other shapes")
            clerk.set_margin(self.judge.margin)
            station = Station(link.name, clerk)
        except (Lost, OSError) as cause:
            self._note(f"the judge {link.name} is left out: {cause}")
            return link.close()
        with self._changed:
            if self._is_over:
                return link.close()
            self._stations, self._others[station] = [*self._stations, station], link
            self._changed.notify_all()
        self._note(f"the judge {link.name} joins")

    @contextlib.contextmanager
    def place(self, *, at_home: bool, rank: int = 0) -> Iterator[Station]:
        """Waits for one. If that judge is lost, it is dismissed, and the block ends early.

        Places go round the agents, so `rank` is the proposal's in its batch. A large batch then keeps nobody waiting.
        """

        def free(ticket: _Ticket) -> list[Station]:
            return [one for one in ([self._home] if ticket.at_home else self._stations) if one.busy < one.places]

        with self._changed:
            self._waiting.append(own := _Ticket(self._round + rank, next(self._arrivals), at_home))
            self._changed.wait_for(lambda: self._is_cancelled or own is min(filter(free, self._waiting), default=None))
            self._waiting.remove(own)
            self._changed.notify_all()
            if self._is_cancelled:
                raise Cancelled
            self._round = max(self._round, own.round + any(other.round > own.round for other in self._waiting))
            station = min(free(own), key=lambda one: one.busy)
            station.busy += 1
        try:
            yield station
        except Lost as cause:
            self._dismiss(station, cause)
        finally:
            with self._changed:
                station.busy -= 1
                self._changed.notify_all()

    def _dismiss(self, station: Station, cause: Lost) -> None:
        with self._changed:
            if station not in self._stations:
                return
            self._stations = [other for other in self._stations if other is not station]
        self._note(f"the judge {station.name} is lost, and others take its candidates: {cause}")
        self._others[station].close()

    def cancel(self) -> None:
        """Ends the work in hand, and refuses more until `resume`. The other judges are ended, since one may hang."""
        with self._changed:
            self._is_cancelled = True
            self._changed.notify_all()
        self._home.clerk.cancel()
        self._send_others_away()

    def _send_others_away(self) -> None:
        with self._changed:
            self._is_over, self._stations = True, [self._home]
        for link in self._others.values():
            link.close()

    def resume(self) -> None:
        self._home.clerk.resume()
        self._is_cancelled = False
