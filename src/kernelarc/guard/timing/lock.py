"""The device lock, shared by every KernelArc process on the machine."""

import contextlib
import fcntl
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from kernelarc.problem.errors import MachineError

Waiting = Callable[[], AbstractContextManager[object]]


@dataclass
class Cost:
    device_seconds: float = 0.0
    compile_seconds: float = 0.0
    queue_seconds: float = 0.0
    since: float = field(default_factory=time.monotonic)


class _Turnstile:
    """Lets the oldest work through first. In turns, a dozen candidates would all be judged as late as the last."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[float] = []
        self._is_free = True

    def enter(self, since: float) -> None:
        with self._changed:
            self._waiting.append(since)
            try:
                self._changed.wait_for(lambda: self._is_free and since == min(self._waiting))
                self._is_free = False
            finally:
                self._waiting.remove(since)
                self._changed.notify_all()

    def leave(self) -> None:
        with self._changed:
            self._is_free = True
            self._changed.notify_all()


def _open_for_all_users(path: str) -> int:
    try:
        # Without O_CREAT, which Linux refuses for another user's file in /tmp. NFS locks only what is open for writing.
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    except FileNotFoundError:
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_CREAT, 0o666)
    except PermissionError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    status = os.fstat(fd)
    if status.st_mode & 0o666 != 0o666 and status.st_uid == os.geteuid() and status.st_nlink == 1:
        os.fchmod(fd, 0o666)  # whatever the umask was
    return fd


class DeviceLock:
    """Timing is exclusive. On a GPU so is all other device work, while compiling needs no lock.

    On a CPU the compilers run on the very device being timed, so all untimed work holds the lock shared.
    """

    def __init__(self, device: torch.device, waiting: Waiting = contextlib.nullcontext) -> None:
        """`waiting` is entered for as long as only others, such as another campaign, keep this one from the device."""
        self._waiting = waiting
        self._holders = 0  # threads that have the device through this object
        self._holders_changed = threading.Condition()
        self.on_cpu = device.type == "cpu"
        cpu = "cpu" + re.sub(r"\W", "_", os.environ.get("KERNELARC_CPU_LOCK", ""))[:100]  # for cores that are set apart
        name = cpu if self.on_cpu else torch.cuda.get_device_properties(device).uuid
        self._path = f"/tmp/kernelarc-{name}.lock"  # not $TMPDIR: every user and job must find the same file
        self._turnstile = _Turnstile()  # flock alone lets a busy thread starve the others
        self.total = Cost()
        self.guards_large_inputs = False  # then a turn on the device is exclusive, and lasts through any compiling

    def _open(self) -> int:
        try:
            return _open_for_all_users(self._path)
        except OSError as error:
            raise MachineError(f"cannot open the device's lock, {self._path}: {error.strerror}") from error

    def acquire(self, mode: int, since: float) -> contextlib.ExitStack:
        """Held until the result is closed."""
        with contextlib.ExitStack() as held, contextlib.ExitStack() as entering:
            self._turnstile.enter(since)
            (held if mode == fcntl.LOCK_EX else entering).callback(self._turnstile.leave)
            fd = self._open()
            held.callback(os.close, fd)
            self._lock(fd, mode)
            held.callback(self._unlock, fd)
            return held.pop_all()

    def _lock(self, fd: int, mode: int) -> None:
        """The turnstile lets no other thread in meanwhile."""
        if mode == fcntl.LOCK_EX:
            with self._holders_changed:
                self._holders_changed.wait_for(lambda: not self._holders)
        try:
            fcntl.flock(fd, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            with self._waiting():
                fcntl.flock(fd, mode)
        with self._holders_changed:
            self._holders += 1

    def _unlock(self, fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_UN)
        with self._holders_changed:
            self._holders -= 1
            self._holders_changed.notify_all()

    @contextlib.contextmanager
    def turn(self, cost: Cost, *, timing: bool = False, compiling: bool = False) -> Iterator["Turn"]:
        turn = Turn(self, cost, timing, compiling)
        try:
            yield turn
        finally:
            turn.end()


class Turn:
    def __init__(self, lock: DeviceLock, cost: Cost, timing: bool, compiling: bool) -> None:
        self._lock = lock
        self._costs = (cost, lock.total)
        self._is_unbroken = lock.guards_large_inputs and not compiling
        self._mode = fcntl.LOCK_SH if lock.on_cpu and not (timing or self._is_unbroken) else fcntl.LOCK_EX
        self.at_end: dict[object, Callable[[], None]] = {}  # each is called while the device is still held
        self._held: contextlib.ExitStack | None = None
        self._since = time.perf_counter()
        self.compiling = compiling
        self._tuning = False
        self.switch(compiling)

    def switch(self, compiling: bool, *, tuning: bool = False) -> None:
        """A compiler that is tuning needs the device."""
        self._charge_work()
        self.compiling = compiling
        self._tuning = tuning
        if compiling and not (tuning or self._lock.on_cpu or self._is_unbroken):
            self._release()
        elif self._held is None:
            self._held = self._lock.acquire(self._mode, self._costs[0].since)
            self._charge("queue_seconds")

    def end(self) -> None:
        try:
            for finish in self.at_end.values():
                finish()
        finally:
            self._charge_work()
            self._release()

    def _charge_work(self) -> None:
        accounts = ["compile_seconds"] if self.compiling else []
        if self._tuning or not self.compiling:
            accounts.append("device_seconds")
        self._charge(*accounts)

    def _charge(self, *accounts: str) -> None:
        now = time.perf_counter()
        for cost, account in itertools.product(self._costs, accounts):
            setattr(cost, account, getattr(cost, account) + now - self._since)
        self._since = now

    def _release(self) -> None:
        if self._held is not None:
            self._held.close()
            self._held = None
