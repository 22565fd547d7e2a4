"""Where duels are dear, the most promising candidate fights first, and the others' may then not be needed."""

import contextlib
import threading
from collections.abc import Callable, Iterator

_UNSCREENED, _PROMISING = 0.0, 0.9


class Precedence:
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
