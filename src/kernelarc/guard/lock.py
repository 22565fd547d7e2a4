"""The device lock, shared by every KernelArc process on the machine."""

import contextlib
import fcntl
import itertools
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass
class Cost:
    device_seconds: float = 0.0
    compile_seconds: float = 0.0
    queue_seconds: float = 0.0


class DeviceLock:
    """Timing is exclusive. On a GPU so is all other device work, while compiling needs no lock.

    On a CPU the compilers run on the very device being timed, so all untimed work holds the lock shared.
    """

    def __init__(self, device: torch.device) -> None:
        self.on_cpu = device.type == "cpu"
        name = "cpu" if self.on_cpu else torch.cuda.get_device_properties(device).uuid
        self._path = f"/tmp/kernelarc-{name}.lock"  # not $TMPDIR: every user and job must find the same file
        self._turnstile = threading.Lock()  # flock alone lets a busy thread starve the others
        self.total = Cost()

    def acquire(self, mode: int) -> int:
        try:
            fd = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            fd = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o644)
        with self._turnstile:
            fcntl.flock(fd, mode)
        return fd

    @contextlib.contextmanager
    def turn(self, cost: Cost, *, timing: bool = False, compiling: bool = False) -> Iterator["Turn"]:
        turn = Turn(self, cost, timing, compiling)
        try:
            yield turn
        finally:
            turn.end()


class Turn:
    def __init__(self, lock: DeviceLock, cost: Cost, timing: bool, compiling: bool) -> None:
        self._lock, self._costs = lock, (cost, lock.total)
        self._mode = fcntl.LOCK_SH if lock.on_cpu and not timing else fcntl.LOCK_EX
        self._fd: int | None = None
        self._since = time.perf_counter()
        self.compiling, self._tuning = compiling, False
        self.switch(compiling)

    def switch(self, compiling: bool, *, tuning: bool = False) -> None:
        """A compiler that is tuning needs the device."""
        self._charge_work()
        self.compiling, self._tuning = compiling, tuning
        if compiling and not (tuning or self._lock.on_cpu):
            self._release()
        elif self._fd is None:
            self._fd = self._lock.acquire(self._mode)
            self._charge("queue_seconds")

    def end(self) -> None:
        self._charge_work()
        self._release()

    def _charge_work(self) -> None:
        self._charge(*["compile_seconds"] * self.compiling, *["device_seconds"] * (self._tuning or not self.compiling))

    def _charge(self, *accounts: str) -> None:
        now = time.perf_counter()
        for cost, account in itertools.product(self._costs, accounts):
            setattr(cost, account, getattr(cost, account) + now - self._since)
        self._since = now

    def _release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
