"""The judge: screens a candidate, examines and audits it, and measures what is published.

It owns the seeds, the reference and the statistics, and never imports a candidate.
"""

import contextlib
import functools
import math
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean
from typing import NamedTuple

import torch

from kernelarc.guard import devices, verdict
from kernelarc.guard.calls import Caller, Rejected, Seat
from kernelarc.guard.correctness.oracle import Oracle
from kernelarc.guard.correctness.soundness import require_sound
from kernelarc.guard.ipc.arena import Arena
from kernelarc.guard.ipc.launcher import Launcher
from kernelarc.guard.ipc.pool import Pool
from kernelarc.guard.judge.constraints import Enforcer, weigh
from kernelarc.guard.judge.evaluation import Entrant, Hearing, Rules
from kernelarc.guard.judge.examination import examine
from kernelarc.guard.judge.precompile import with_forerunners
from kernelarc.guard.judge.syntax import inspect_source
from kernelarc.guard.large_inputs import Stage, notes_on_large
from kernelarc.guard.runner import clocks
from kernelarc.guard.survey import take_survey
from kernelarc.guard.timing.audit import audit
from kernelarc.guard.timing.drift import Drift
from kernelarc.guard.timing.lock import Cost, DeviceLock
from kernelarc.guard.timing.rounds import Effort, Rounds
from kernelarc.problem import fp4
from kernelarc.problem.errors import MachineError, one_line
from kernelarc.problem.model import Problem
from kernelarc.problem.reference import Reference
from kernelarc.store.records import Constraints, Evidence, Failure, Precision

SCREEN_TRUSTED = Effort(seconds=0.012, fewest=3, most=11, checks=1)
SCREEN = Effort(seconds=0.06, fewest=8, most=21, checks=3)
PAIR = Effort(seconds=0.015, fewest=5, most=11, checks=1)
FRESH_PAIR = Effort(seconds=0.06, fewest=5, most=21, checks=1)  # its new processes cost far more than its calls
PUBLISH = Effort(seconds=2.0, fewest=9, most=35, checks=5)
BESIDE = Effort(seconds=0.02, fewest=5, most=11, checks=1)
REPRESENTATIVES = 3
_SLOW_COMPILE_SECONDS = 1.0  # on one shape
HOPELESS = 1.3  # times the incumbent on every representative shape: the other shapes are not screened


class Measurement(NamedTuple):
    times: dict[str, float]
    wall_times: dict[str, float]


class Judge:
    def __init__(self, reference: Reference, launcher: Launcher, rules: Rules, sharers: int = 1) -> None:
        self.rules = rules
        self.reference, self.device, self.launcher = reference, reference.device, launcher
        self.versions, self._thread_count = devices.versions(self.device), torch.get_num_threads()
        self.lock = DeviceLock(self.device)
        with self.lock.turn(Cost()):
            self.survey = take_survey(reference)
            self.shapes, stage = self.survey.shapes, self._set_stage()
            by_size = sorted(range(len(self.shapes)), key=lambda shape: self.shapes[shape].seen.moved_bytes)
            oracle = Oracle(reference, self.survey.inputs, [seen.traits for seen in self.survey.observations])
            try:
                require_sound(oracle, self.survey.inputs, [self.shapes[shape].workloads[0] for shape in by_size])
                self.caller = Caller(reference, self.survey, oracle, self.lock)
                self._enforcer = Enforcer(self.caller, rules.constraints)
            except BaseException:
                if stage:
                    stage.close()
                raise
        self.notes = oracle.notes  # what the checks have found out about the problem
        if fp4.is_emulated(reference.problem.reference, self.device):
            self.notes[fp4.EMULATED] = None
        self.notes |= dict.fromkeys(notes_on_large(reference.problem, self.survey.inputs.large))
        on_device = self.device.type == "cuda" and rules.objective == "device"
        self.clock = (clocks.CUPTI if clocks.has_cupti() else clocks.EVENTS) if on_device else clocks.WALL
        arena_bytes = max(seen.arena_bytes for seen in self.survey.observations)
        clock_names = list({self.clock, clocks.WALL})
        self.pool = Pool(launcher, self.lock, self.device, arena_bytes, clock_names, rules.limits, sharers, stage)
        self.margin, self.drift = verdict.MAX_MARGIN, Drift()
        self._rounds = Rounds(self.caller)
        self._places = threading.Semaphore(self.pool.size)
        spread = {by_size[round(step * (len(by_size) - 1) / (REPRESENTATIVES - 1))] for step in range(REPRESENTATIVES)}
        self.representatives = sorted(spread)

    def _set_stage(self) -> Arena | None:
        """If a workload is large. The pool closes it."""
        source, observations = self.survey.inputs, self.survey.observations
        source.large = {index: seen.large for index, seen in enumerate(observations) if seen.large}
        if not source.large:
            return None
        output_bytes = max(large.output_bytes for large in source.large.values())
        source.stage = Stage(max(seen.arena_bytes for seen in observations), output_bytes, self.device)
        self.lock.guards_a_stage = True
        return source.stage.arena

    def all_threads(self) -> contextlib.AbstractContextManager[None]:
        """As many as a runner has, for measuring the device itself."""
        return _threads(self._thread_count)

    def time(self, seats: Sequence[Seat], shape: int, effort: Effort, cost: Cost, clock: str = "") -> list[float]:
        workloads = self.shapes[shape].workloads
        rounds = [self._rounds.time(seats, workload, effort, clock or self.clock, cost) for workload in workloads]
        return [geometric_mean(times) for times in zip(*rounds, strict=True)]

    @contextlib.contextmanager
    def seat(self, entrant: Entrant, cost: Cost, shape: int = 0) -> Iterator[Seat]:
        wanted = (entrant.candidate.id, self.shapes[shape].workloads[0])
        with self.pool.lease(cost, shared=entrant.trusted, wanted=wanted) as runner:
            yield Seat(runner, *entrant)

    def own_seat(self, hearing: Hearing) -> contextlib.AbstractContextManager[Seat]:
        """The one that it has, unless a fault has spoiled that."""
        if (seat := hearing.seat) and seat.runner.alive and not seat.runner.spoiled:
            return contextlib.nullcontext(seat)
        return self.seat(hearing.entrant, hearing.cost)

    @contextlib.contextmanager
    def seats_together(
        self, entrants: Mapping[str, Entrant], slow_to_load: str, cost: Cost, shape: int
    ) -> Iterator[dict[str, Seat]]:
        """Trusted entrants in one runner: if possible, one that has loaded `slow_to_load` for this shape."""
        if not entrants:
            yield {}
            return
        with self.seat(entrants.get(slow_to_load) or next(iter(entrants.values())), cost, shape) as first:
            yield {name: Seat(first.runner, *entrant) for name, entrant in entrants.items()}

    def compile(self, entrant: Entrant, seconds: float = math.inf) -> Failure | None:
        """Makes the first call on every shape, in parallel. Each may compile for `seconds`, within the usual limit."""
        limits, failures = self.rules.limits, list[Failure]()

        def first_call(shape: int) -> None:
            if failures:
                return
            with self._places, self.seat(entrant, cost := Cost(), shape) as seat:
                seat.runner.limits = limits._replace(compile_seconds=min(seconds, limits.compile_seconds))
                try:
                    self.caller.first_call(seat, self.shapes[shape].workloads[0], cost)
                except Rejected as rejection:
                    failures.append(rejection.failure)
                finally:
                    seat.runner.limits = limits

        with ThreadPoolExecutor(self.pool.size) as threads:
            list(threads.map(first_call, range(len(self.shapes))))
        return min(failures, key=lambda failure: failure.workload or 0, default=None)

    def calibrate(self, entrant: Entrant) -> float:
        """Sets the margin from the same code timed against itself in two processes."""
        seconds = {shape: self.shapes[shape].seen.seconds for shape in self.representatives}
        quick = [shape for shape in seconds if seconds[shape] <= max(verdict.LONG_SECONDS, min(seconds.values()))]
        with self.seat(entrant, cost := Cost()) as one, self.seat(entrant, cost) as other:
            rounds = [self.time([one, other], shape, FRESH_PAIR, cost) for shape in (quick * 6)[:6]]
        self.margin = verdict.margin_from([(a, b) for a, b in rounds])
        return self.margin

    @contextlib.contextmanager
    def hear(self, entrant: Entrant) -> Iterator[Hearing]:
        evidence = Evidence(failure=inspect_source(entrant.candidate), margin=self.margin)
        if evidence.failure:
            yield Hearing(entrant, None, Cost(), evidence)
            return
        with self._places:
            cost, began = Cost(), time.perf_counter()
            with self.seat(entrant, cost) as seat:
                starting = time.perf_counter() - began - cost.queue_seconds
                evidence = evidence.model_copy(update={"screen_seconds": 0.0 if entrant.trusted else starting})
                yield Hearing(entrant, seat, cost, evidence)

    def screen(
        self, hearing: Hearing, standing: Mapping[int, float], *, focus: int | None = None, whole: bool = False
    ) -> None:
        """Checks and roughly times the representative shapes, then the rest unless it is hopeless."""
        if not (seat := hearing.seat):
            return
        cost, began, effort = hearing.cost, time.perf_counter(), SCREEN_TRUSTED if hearing.entrant.trusted else SCREEN
        unpaid = cost.compile_seconds + cost.queue_seconds
        first = sorted({*self.representatives, *([] if focus is None else [focus])})
        times: dict[int, float] = {}

        def time_each(shapes: list[int], helpers: int) -> None:
            compile_elsewhere = functools.partial(self._compile_elsewhere, hearing)
            with with_forerunners(shapes, compile_elsewhere, self._places, helpers) as in_order:
                for shape in in_order:
                    [times[shape]] = self.time([seat], shape, effort, cost)

        try:
            time_each(first[:1], 0)
            is_slow = hearing.entrant.trusted and cost.compile_seconds > _SLOW_COMPILE_SECONDS
            time_each(first[1:], helpers := self.pool.size // 3 * is_slow)
            if whole or any(times[shape] < HOPELESS * standing[shape] for shape in first):
                time_each(sorted(set(range(len(self.shapes))) - set(first)), helpers)
                self.check_every_workload(seat, cost)
                if not hearing.entrant.trusted:  # a recipe is examined only if it wins
                    self.examine(seat, range(len(self.survey.observations)), cost)
                hearing.note(complete=True)
        except Rejected as rejection:
            hearing.note(failure=rejection.failure)
        hearing.lately = self.drift.slowest_lately()
        spent = time.perf_counter() - began - (cost.compile_seconds + cost.queue_seconds - unpaid)
        hearing.note(screened=times, standing=dict(standing), screen_seconds=hearing.evidence.screen_seconds + spent)

    def _compile_elsewhere(self, hearing: Hearing, shape: int) -> None:
        with self.seat(hearing.entrant, cost := Cost(since=hearing.cost.since), shape) as seat:
            self.caller.first_call(seat, self.shapes[shape].workloads[0], cost, checked=False)

    def check_every_workload(self, seat: Seat, cost: Cost) -> None:
        for workload in range(len(self.survey.observations)):
            self.caller.first_call(seat, workload, cost)

    def examine(self, seat: Seat, workloads: Iterable[int], cost: Cost, *, precise: bool = False) -> list[Precision]:
        """Raises Rejected. If `precise`, it gives each workload's precision."""
        strict = self.rules.precision == "strict"
        found = []
        for workload in workloads:
            found.append(examine(self.caller, seat, workload, cost, strict=strict, precise=precise))
            if self.rules.constraints != Constraints():
                with self.lock.turn(cost) as turn:
                    self._enforcer.enforce(seat, workload, turn)
        return [precision for precision in found if precision]

    def audit(self, seat: Seat, shape: int, claimed: float, cost: Cost) -> None:
        """Raises Rejected. Workloads that share a shape may differ in time, so each of those is timed again."""
        workloads = self.shapes[shape].workloads
        for workload in workloads:

            def retime(workload: int = workload) -> float:
                return self._rounds.time([seat], workload, PAIR, self.clock, cost)[0]

            claim = claimed if len(workloads) == 1 else retime()
            audit(self.caller, seat, workload, claim, retime, cost, queued=self.clock != clocks.WALL)

    def weigh(self, seat: Seat, shape: int, cost: Cost) -> int:
        """Its peak memory. Raises Rejected."""
        self.caller.first_call(seat, workload := self.shapes[shape].workloads[0], cost)
        with self.caller.blame(seat, workload, "peak memory"), self.lock.turn(cost) as turn:
            return weigh(self.caller, seat, self.caller.oracle.question(workload), turn)

    def measuring_seconds(self, seats: int) -> float:
        """About how long `measure` takes over all shapes."""
        efforts = [PUBLISH] if self.clock == clocks.WALL else [PUBLISH, BESIDE]
        workloads = [workload for shape in self.shapes for workload in shape.workloads]
        return seats * sum(self._rounds.expected_seconds(index, effort) for index in workloads for effort in efforts)

    def measure(self, seats: Mapping[str, Seat], shape: int, cost: Cost) -> Measurement:
        """For publication: all seats interleaved. Raises Rejected."""
        order = list(seats.values())
        times = self.time(order, shape, PUBLISH, cost)
        wall = times if self.clock == clocks.WALL else self.time(order, shape, BESIDE, cost, clocks.WALL)
        return Measurement(dict(zip(seats, times, strict=True)), dict(zip(seats, wall, strict=True)))


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def open_judge(
    problem: Problem, device: torch.device, rules: Rules, *, preload_inductor: bool = False, sharers: int = 1
) -> Iterator[Judge]:
    """`sharers` is the number of judges that compile on this machine's CPUs."""
    with contextlib.ExitStack() as stack:
        devices.require_shareable(device)
        # It starts up beside the survey.
        launcher = Launcher(device.type, preload_inductor=preload_inductor, flags=problem.flags)
        stack.callback(launcher.close)
        # A round is many short steps. By default, each could wait 5 ms for another thread's turn at the GIL.
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-4)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        try:
            judge = Judge(Reference(problem, device), launcher, rules, sharers)
            stack.callback(judge.pool.close)
            if device.type == "cpu":  # the judge's idle OpenMP threads would spin on the cores being timed
                stack.enter_context(_threads(1))
            yield judge
        except torch.OutOfMemoryError as error:
            raise MachineError(f"the judge has no room on {device}: {one_line(error, 120)}") from error
