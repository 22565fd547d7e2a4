"""How fast each incumbent has run of late. A card under load runs the same code up to 8% slower than a rested one."""

import threading
import time
from collections import defaultdict, deque

MOST_DRIFT = 0.12
_RECENT_SECONDS = 2.0
_KEPT = 4

Place = tuple[str, int]  # an incumbent's id, and a shape


class Drift:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._seen: defaultdict[Place, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=_KEPT))

    def note(self, place: Place, seconds: float) -> None:
        with self._mutex:
            self._seen[place].append((time.monotonic(), seconds))

    def slowest_lately(self) -> dict[Place, float]:
        since = time.monotonic() - _RECENT_SECONDS
        with self._mutex:
            recent = {place: [took for when, took in seen if when > since] for place, seen in self._seen.items()}
        return {place: max(times) for place, times in recent.items() if times}
