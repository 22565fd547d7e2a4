"""The campaign's clock. It adds up over resumes, and stands still while baselines compile."""

import contextlib
import time
from collections.abc import Iterator

from kernelarc.store.records import Spending


class Budget:
    def __init__(self, seconds: float, began: float) -> None:
        self.seconds = seconds
        self._began = began
        self.earlier = Spending()
        self._aside = 0.0
        self._aside_since: float | None = None

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        self._aside_since = time.monotonic()
        try:
            yield
        finally:
            self._aside = self._set_aside()
            self._aside_since = None

    def _set_aside(self) -> float:
        since = self._aside_since
        return self._aside + (0.0 if since is None else time.monotonic() - since)

    @property
    def spent(self) -> float:
        return self.earlier.seconds + time.monotonic() - self._began - self._set_aside()

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def spending(self, device_seconds: float) -> Spending:
        return Spending(
            seconds=self.spent,
            baseline_compile_seconds=self.earlier.baseline_compile_seconds + self._set_aside(),
            device_seconds=self.earlier.device_seconds + device_seconds,
        )
