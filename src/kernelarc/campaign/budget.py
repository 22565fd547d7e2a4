"""The campaign's clock. It adds up over resumes, and stands still while another campaign has the device."""

import contextlib
import threading
import time
from collections.abc import Iterator

from kernelarc.store.records import Spending


class _Stopwatch:
    """Runs while at least one thread is within `running`."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._users = 0
        self._counted = 0.0
        self._since = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    @property
    def seconds(self) -> float:
        return self._count(0)

    def _count(self, arrivals: int) -> float:
        with self._mutex:
            now = time.monotonic()
            if self._users:
                self._counted += now - self._since
            self._since = now
            self._users += arrivals
            return self._counted


class Budget:
    def __init__(self, seconds: float, began: float) -> None:
        self.seconds = seconds
        self._began = began
        self.earlier = Spending()
        self._paused = _Stopwatch()  # for either cause
        self._waited = _Stopwatch()

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Stops the clock for compiling that is no part of the search."""
        return self._paused.running()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Stops the clock while another campaign has the device."""
        with self._paused.running(), self._waited.running():
            yield

    @property
    def waited(self) -> float:
        """The seconds of `waiting` in this run."""
        return self._waited.seconds

    def now(self) -> float:
        """A clock for deadlines, which stands still while another campaign has the device."""
        return time.monotonic() - self.waited

    @property
    def spent(self) -> float:
        return self.earlier.seconds + time.monotonic() - self._began - self._paused.seconds

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def spending(self, device_seconds: float) -> Spending:
        compiling = max(self._paused.seconds - self.waited, 0.0)
        return Spending(
            seconds=self.spent,
            baseline_compile_seconds=self.earlier.baseline_compile_seconds + compiling,
            device_seconds=self.earlier.device_seconds + device_seconds,
        )
