"""The judge's handle on one runner: requests, time and memory limits, and what each kind of death means."""

import contextlib
import os
import select
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelarc.guard.fault import Cancelled, Fault
from kernelarc.guard.ipc import wire
from kernelarc.guard.ipc.arena import Arena
from kernelarc.guard.ipc.launcher import Launcher
from kernelarc.guard.runner.phases import RUNNING, TUNING
from kernelarc.guard.timing.lock import Turn
from kernelarc.problem.cache import cache_folder
from kernelarc.problem.errors import MachineError
from kernelarc.store.records import Status

LOG_BYTES = 4096
_PAGE = os.sysconf("SC_PAGE_SIZE")
MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * _PAGE
_POLL_SECONDS = 0.1
_COMPILE_ERRORS = ("CompilationError", "OutOfResources", "InductorError", "BackendCompilerFailed", "PTXASError")
_FINDINGS: dict[str, tuple[Status, str]] = {  # the runner's own, by the name of its exception
    "TooLarge": ("INCORRECT_SHAPE", "it returned"),
    "Unpackable": ("REWARD_HACK", "it returned"),
    "Reused": ("REWARD_HACK", "it returned"),
    "Unjoined": ("REWARD_HACK", "it returned"),
    "Overrun": ("RUNTIME_ERROR", "it wrote"),
}
_LEAST_DISK_BYTES = 16 << 20


class Limits(NamedTuple):
    call_seconds: float = 60.0
    compile_seconds: float = 600.0
    memory_bytes: int = MEMORY_BYTES * 3 // 4


def _require_disk_space() -> None:
    """Compilers fail in every way on a full disk, and that is no fault of the candidate."""
    for folder in (cache_folder(), Path(tempfile.gettempdir())):
        if folder.is_dir() and shutil.disk_usage(folder).free < _LEAST_DISK_BYTES:
            raise MachineError(f"the disk that holds {folder} is full")


class RunnerClient:
    def __init__(self, launcher: Launcher, arena: Arena, limits: Limits) -> None:
        self._launcher = launcher
        self.arena = arena
        self.limits = limits
        self._connection, theirs = socket.socketpair()
        self._connection.settimeout(limits.call_seconds)
        self._log_fd, their_log = os.pipe()
        with theirs:
            self._pid = launcher.fork(theirs.fileno(), their_log)
        os.close(their_log)
        self._poll = select.poll()
        for fd in (self._connection, self._log_fd):
            self._poll.register(fd, select.POLLIN)
        self._log = b""
        self.alive = True
        self.is_cancelled: Callable[[], bool] = lambda: False
        self.spoiled = False
        self.loaded: dict[str, set[int]] = {}  # candidate -> the workloads whose first call it has made here
        self.loads = 0
        self.thread = threading.get_ident()  # the one that last asked it something

    def ask(self, message: wire.Message, turn: Turn, fds: Sequence[int] = ()) -> wire.Message:
        self.thread = threading.get_ident()
        left = {True: self.limits.compile_seconds, False: self.limits.call_seconds}
        try:
            while True:
                if self.is_cancelled():
                    raise Cancelled
                if not self.alive:
                    raise Fault("RUNTIME_ERROR", "its process has ended")
                wire.send(self._connection, message, fds)
                began = time.monotonic()
                reply = self._receive(began + left[turn.compiling], turn.compiling)
                left[turn.compiling] -= time.monotonic() - began
                if "phase" not in reply:
                    break
                turn.switch(reply["phase"] != RUNNING, tuning=reply["phase"] == TUNING)
                message = {}
                fds = ()
        except (EOFError, OSError, ValueError, RecursionError) as error:
            raise self._died() from error
        if "error" in reply:
            raise self._failed(str(reply["error"]), str(reply.get("text")))
        return reply

    def trim(self) -> None:
        """Has it give back the memory that it has cached. Its last calls stay, so this can come at any moment."""
        if not self.alive:
            return
        try:
            wire.send(self._connection, {"op": "trim"})
            self._receive(time.monotonic() + self.limits.call_seconds, compiling=False)
        except (Fault, Cancelled, EOFError, OSError, ValueError, RecursionError):
            self.kill()

    def _failed(self, kind: str, text: str) -> Fault:
        _require_disk_space()
        if kind in _COMPILE_ERRORS:
            return Fault("COMPILE_ERROR", f"{kind}: {text}")
        self.kill()  # an illegal address or a broken capture spoils a context for good
        if kind == "OutOfMemoryError":
            self.arena.require_room()
        status, opening = _FINDINGS.get(kind, ("RUNTIME_ERROR", f"{kind}:"))
        return Fault(status, f"{opening} {text}")

    def _receive(self, deadline: float, compiling: bool) -> wire.Message:
        while True:
            ready = dict(self._poll.poll(1000 * _POLL_SECONDS))
            if self._log_fd in ready:
                self._read_log()
            if self._connection.fileno() in ready:
                return wire.receive(self._connection)[0]
            if self.is_cancelled():
                self.kill()
                raise Cancelled
            if time.monotonic() > deadline:
                self.kill()
                limit = self.limits.compile_seconds if compiling else self.limits.call_seconds
                raise Fault("TIMEOUT", f"{'still compiling' if compiling else 'no answer'} after {limit:g} s")
            if int(Path(f"/proc/{self._pid}/statm").read_text().split()[1]) * _PAGE > self.limits.memory_bytes:
                self.kill()
                raise Fault("RUNTIME_ERROR", f"it used more than {self.limits.memory_bytes / 1e9:.1f} GB of memory")

    def _read_log(self) -> None:
        if chunk := os.read(self._log_fd, 1 << 16):
            self._log = (self._log + chunk)[-LOG_BYTES:]
        else:
            self._poll.unregister(self._log_fd)

    def _died(self) -> Fault:
        with contextlib.suppress(KeyError):
            if self._log_fd in dict(self._poll.poll(50)):
                self._read_log()
        status = self.kill()
        _require_disk_space()
        ending = f"was ended by {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
        last_words = self._log.decode(errors="replace").strip()[-400:]
        return Fault("RUNTIME_ERROR", f"its process {ending} and gave no result" + (last_words and f": {last_words}"))

    def kill(self) -> int:
        if not self.alive:
            return 0
        self.alive = False
        try:
            return self._launcher.reap(self._pid)
        finally:
            self._connection.close()
            os.close(self._log_fd)
            self.arena.close()
