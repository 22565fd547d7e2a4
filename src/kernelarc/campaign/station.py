"""One device's judge, as a campaign uses it."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Mapping

from kernelarc.guard.clerk import Clerk
from kernelarc.guard.drift import Place
from kernelarc.guard.hearing import Entrant, Incumbent
from kernelarc.guard.remote.link import Lost
from kernelarc.store.names import HOME

INCUMBENT_FAILED = "a candidate that had passed elsewhere failed there"


class Station:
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
