"""Runners: long-lived ones that KernelArc's own recipes share, and a new one for any other candidate."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import torch

from kernelarc.guard.fault import Cancelled, Fault
from kernelarc.guard.ipc.arena import CONTEXT_BYTES, Arena
from kernelarc.guard.ipc.client import MEMORY_BYTES, Limits, RunnerClient
from kernelarc.guard.ipc.launcher import Launcher
from kernelarc.guard.out_of_memory import free_cached_memory
from kernelarc.guard.timing.lock import Cost, DeviceLock
from kernelarc.problem.errors import MachineError

MAX_RUNNERS = 12
_KEPT_LOADED = 24
_LOADS_PER_RUNNER = 300  # compilers' in-memory caches only grow
_COPIES = 6  # of the arena's size, in inputs, outputs and temporaries


class Pool:
    def __init__(
        self,
        launcher: Launcher,
        lock: DeviceLock,
        device: torch.device,
        arena_bytes: int,
        clocks: list[str],
        limits: Limits,
        sharers: int,
        common: Arena | None,
        peak_bytes: int,
        sparing: bool,
    ) -> None:
        """With a `common` arena, runners get none of their own, and candidates are evaluated one at a time.

        So they are if it is `sparing`. `peak_bytes` is the most that one call of the reference takes.
        """
        self._launcher = launcher
        self._lock = lock
        self._device = device
        self._common = common
        self._arena_bytes = arena_bytes
        self._working_bytes = 3 * arena_bytes + peak_bytes
        self._clocks = clocks
        self._limits = limits
        memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else MEMORY_BYTES
        fit = 1 if common or sparing else int(0.7 * memory) // (CONTEXT_BYTES + _COPIES * arena_bytes)
        self.size = max(1, min(MAX_RUNNERS, max(2, len(os.sched_getaffinity(0)) // sharers - 2), fit))
        self._room = int(0.7 * memory) // self.size - CONTEXT_BYTES  # on the device, for an idle runner
        self._arena_home = device
        self._mutex = threading.Lock()
        self._idle: list[RunnerClient] = []
        self._busy: set[RunnerClient] = set()
        self._stop = threading.Event()  # of the work that began since the last `resume`
        self._own_stops: dict[str, Callable[[], bool]] = {}  # by candidate

    @property
    def cancelled(self) -> bool:
        return self._stop.is_set()

    @contextlib.contextmanager
    def apart(self, candidate: str, is_cancelled: Callable[[], bool]) -> Iterator[None]:
        """Meanwhile the work on that candidate outlasts `cancel`, and ends once `is_cancelled` says so."""
        self._own_stops[candidate] = is_cancelled
        try:
            yield
        finally:
            del self._own_stops[candidate]

    def _start(self, cost: Cost) -> RunnerClient:
        home = self._arena_home
        runner = None
        spent = Cost(since=cost.since)
        try:
            arena = self._common.lent() if self._common else Arena(self._arena_bytes, home, self._working_bytes)
            runner = RunnerClient(self._launcher, arena, Limits())
            greeting = {"device": str(self._device), "invitation": runner.arena.invitation, "clock_names": self._clocks}
            with self._lock.turn(spent, compiling=True) as turn:  # making a context launches nothing
                runner.ask({"op": "start", **greeting}, turn, runner.arena.fds)
        except (Fault, RuntimeError, OSError) as error:
            if runner:
                runner.kill()
            if home.type == "cpu" or self._common:
                raise MachineError(f"a runner could not start on {self._device}: {error}") from error
            self._arena_home = torch.device("cpu")  # some containers and virtual GPUs cannot share device memory
            return self._start(cost)
        runner.limits = self._limits  # they are the candidate's, and not for starting up
        cost.queue_seconds += spent.queue_seconds
        return runner

    @contextlib.contextmanager
    def borrow(self, cost: Cost, *, shared: bool, wanted: tuple[str, int] = ("", 0)) -> Iterator[RunnerClient]:
        """A shared runner that has made the `wanted` candidate's first call on that workload is preferred."""
        with self._mutex:
            is_cancelled = self._own_stops.get(wanted[0], self._stop.is_set)
            if is_cancelled():
                raise Cancelled
            self._idle.sort(key=lambda runner: wanted[1] in runner.loaded.get(wanted[0], ()))
            found = self._idle.pop() if shared and self._idle else None
        runner = found or self._start(cost)
        with self._mutex:
            self._busy.add(runner)
            runner.is_cancelled = is_cancelled
            runner.thread = threading.get_ident()
        try:
            yield runner
        finally:
            reusable = shared and runner.loads < _LOADS_PER_RUNNER and self._tidy(runner, cost)
            with self._mutex:
                self._busy.remove(runner)
                if reusable := reusable and not is_cancelled():
                    self._idle.append(runner)
            if not reusable:
                runner.kill()

    def _tidy(self, runner: RunnerClient, cost: Cost) -> bool:
        if runner.spoiled or not runner.alive:
            return False
        oldest = list(runner.loaded)[:-_KEPT_LOADED]
        for name in oldest:
            del runner.loaded[name]
        try:
            with self._lock.turn(cost, compiling=True) as turn:
                return bool(runner.ask({"op": "forget", "names": oldest, "room": self._room}, turn).get("fits"))
        except (Fault, Cancelled):
            return False

    def trim(self) -> None:
        """Frees what the judge has cached, and what those runners have that no other thread may be talking to."""
        idle = self._take_idle()
        with self._mutex:
            own = [runner for runner in self._busy if runner.thread == threading.get_ident()]
        for runner in idle + own:
            runner.trim()
        with self._mutex:
            self._idle += [runner for runner in idle if runner.alive]
        free_cached_memory(self._device)

    def end_idle(self) -> None:
        """Each has a context and an arena, and perhaps CUDA graphs."""
        for runner in self._take_idle():
            runner.kill()
        free_cached_memory(self._device)

    def _take_idle(self) -> list[RunnerClient]:
        with self._mutex:
            idle = self._idle
            self._idle = []
        for runner in idle:
            runner.is_cancelled = self._stop.is_set
        return idle

    def cancel(self) -> None:
        """Ends the work in hand, and refuses more until `resume`."""
        self._stop.set()

    def resume(self) -> None:
        if self.cancelled:
            self._stop = threading.Event()

    def close(self) -> None:
        self.cancel()
        self._launcher.close()
        for runner in self._idle:
            runner.arena.close()
        if self._common:
            self._common.close()
