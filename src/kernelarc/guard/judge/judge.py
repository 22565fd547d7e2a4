"""The judge: screens a candidate, examines and audits it, and measures what is published.

It owns the seeds, the reference and the statistics, and never imports a candidate.
"""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean
from typing import NamedTuple

import torch

from kernelarc.guard import devices, verdict
from kernelarc.guard.calls import Caller, Lease, Rejected
from kernelarc.guard.correctness.oracle import Oracle
from kernelarc.guard.correctness.soundness import require_sound
from kernelarc.guard.ipc.arena import Arena
from kernelarc.guard.ipc.launcher import Launcher
from kernelarc.guard.ipc.pool import Pool
from kernelarc.guard.judge.constraints import Enforcer, weigh
from kernelarc.guard.judge.evaluation import Evaluation, Rules, Submission, eager_submission
from kernelarc.guard.judge.examination import examine
from kernelarc.guard.judge.precompile import with_precompilation
from kernelarc.guard.judge.syntax import inspect_source
from kernelarc.guard.large_inputs import LargeInputs, notes_on_large
from kernelarc.guard.out_of_memory import SPARING
from kernelarc.guard.runner import clocks
from kernelarc.guard.survey import is_slow_loop, take_survey
from kernelarc.guard.timing import head_start
from kernelarc.guard.timing.audit import audit
from kernelarc.guard.timing.drift import Drift
from kernelarc.guard.timing.lock import Cost, DeviceLock, Waiting
from kernelarc.guard.timing.rounds import Effort, Rounds
from kernelarc.problem import fp4
from kernelarc.problem.errors import NoRoom, one_line
from kernelarc.problem.model import Problem
from kernelarc.problem.reference import Reference, is_out_of_memory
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
    def __init__(self, reference: Reference, launcher: Launcher, rules: Rules, lock: DeviceLock, sharers: int) -> None:
        self.rules = rules
        self.reference = reference
        self.device = reference.device
        self.launcher = launcher
        self.versions = devices.versions(self.device)
        self._thread_count = torch.get_num_threads()
        self.lock = lock
        with self.lock.turn(Cost()):
            self.survey = take_survey(reference, sparing=rules.sparing)
            self.shapes = self.survey.shapes
            large_inputs = self._share_large_inputs()
            by_size = sorted(range(len(self.shapes)), key=lambda shape: self.shapes[shape].seen.moved_bytes)
            oracle = Oracle(reference, self.survey.inputs, [seen.traits for seen in self.survey.observations])
            try:
                require_sound(oracle, self.survey.inputs, [self.shapes[shape].workloads[0] for shape in by_size])
                self.caller = Caller(reference, self.survey, oracle, self.lock)
                self._enforcer = Enforcer(self.caller, rules.constraints)
            except BaseException:
                if large_inputs:
                    large_inputs.close()
                raise
        self.notes = oracle.notes  # what the checks have found out about the problem
        if fp4.is_emulated(reference.problem.reference, self.device):
            self.notes[fp4.EMULATED] = None
        if rules.sparing:
            self.notes[SPARING] = None
        self.notes |= dict.fromkeys(notes_on_large(reference.problem, self.survey.inputs.large))
        on_device = self.device.type == "cuda" and rules.objective == "device"
        self.clock = (clocks.CUPTI if clocks.has_cupti() else clocks.EVENTS) if on_device else clocks.WALL
        arena_bytes = max(seen.arena_bytes for seen in self.survey.observations)
        peak_bytes = max(seen.peak_bytes for seen in self.survey.observations)
        clock_names = list({self.clock, clocks.WALL})
        self.pool = Pool(
            launcher,
            self.lock,
            self.device,
            arena_bytes,
            clock_names,
            rules.limits,
            sharers,
            large_inputs,
            peak_bytes,
            rules.sparing,
        )
        reference.releases = [self.pool.trim, self.pool.end_idle]
        self.margin = verdict.MAX_MARGIN
        self.drift = Drift()
        self._rounds = Rounds(self.caller)
        for workload, seen in enumerate(self.survey.observations):
            if is_slow_loop(seen):
                self._rounds.expect_long(eager_submission(reference.problem).candidate.id, workload)
        self._free_runners = threading.Semaphore(self.pool.size)
        spread = {by_size[round(step * (len(by_size) - 1) / (REPRESENTATIVES - 1))] for step in range(REPRESENTATIVES)}
        self.representatives = sorted(spread)

    def _share_large_inputs(self) -> Arena | None:
        """If a workload is large. The pool closes it."""
        source = self.survey.inputs
        observations = self.survey.observations
        source.large = {index: seen.large for index, seen in enumerate(observations) if seen.large}
        if not source.large:
            return None
        output_bytes = max(large.output_bytes for large in source.large.values())
        source.large_inputs = LargeInputs(max(seen.arena_bytes for seen in observations), output_bytes, self.device)
        self.lock.guards_large_inputs = True
        return source.large_inputs.arena

    @property
    def compiles_in_background(self) -> bool:
        """Whether one runner can compile while others are timed. On a CPU it would disturb them."""
        return not self.lock.on_cpu and self.pool.size > 1

    def all_threads(self) -> contextlib.AbstractContextManager[None]:
        """As many as a runner has, for measuring the device itself."""
        return _threads(self._thread_count)

    def time(self, leases: Sequence[Lease], shape: int, effort: Effort, cost: Cost, clock: str = "") -> list[float]:
        workloads = self.shapes[shape].workloads
        rounds = [self._rounds.time(leases, workload, effort, clock or self.clock, cost) for workload in workloads]
        return [geometric_mean(times) for times in zip(*rounds, strict=True)]

    @contextlib.contextmanager
    def lease(self, submission: Submission, cost: Cost, shape: int = 0) -> Iterator[Lease]:
        wanted = (submission.candidate.id, self.shapes[shape].workloads[0])
        with self.pool.borrow(cost, shared=submission.trusted, wanted=wanted) as runner:
            yield Lease(runner, *submission)

    def own_lease(self, evaluation: Evaluation) -> contextlib.AbstractContextManager[Lease]:
        """The one that it has, unless a fault has spoiled that."""
        if (lease := evaluation.lease) and lease.runner.alive and not lease.runner.spoiled:
            return contextlib.nullcontext(lease)
        return self.lease(evaluation.submission, evaluation.cost)

    @contextlib.contextmanager
    def lease_together(
        self, submissions: Mapping[str, Submission], slow_to_load: str, cost: Cost, shape: int
    ) -> Iterator[dict[str, Lease]]:
        """Trusted submissions in one runner: if possible, one that has loaded `slow_to_load` for this shape."""
        if not submissions:
            yield {}
            return
        with self.lease(submissions.get(slow_to_load) or next(iter(submissions.values())), cost, shape) as first:
            yield {name: Lease(first.runner, *submission) for name, submission in submissions.items()}

    def compile(self, submission: Submission, runners: int | None = None) -> Failure | None:
        """Makes the first call on every shape, in so many runners at once, or else in all."""
        failures = list[Failure]()

        def first_call(shape: int) -> None:
            if failures:
                return
            with self._free_runners, self.lease(submission, cost := Cost(), shape) as lease:
                try:
                    self.caller.first_call(lease, self.shapes[shape].workloads[0], cost)
                except Rejected as rejection:
                    failures.append(rejection.failure)

        with ThreadPoolExecutor(runners or self.pool.size) as threads:
            list(threads.map(first_call, range(len(self.shapes))))
        return min(failures, key=lambda failure: failure.workload or 0, default=None)

    def calibrate(self, submission: Submission) -> float:
        """Sets the margin from the same code timed against itself in two processes.

        A slow loop's noise says nothing of a kernel's, so it is not measured, and the margin is the widest.
        """
        observed = {shape: self.shapes[shape].seen for shape in self.representatives}
        seconds = {shape: seen.seconds for shape, seen in observed.items() if not is_slow_loop(seen)}
        if not seconds:
            self.margin = verdict.MAX_MARGIN
            return self.margin
        quick = [shape for shape in seconds if seconds[shape] <= max(verdict.LONG_SECONDS, min(seconds.values()))]
        with self.lease(submission, cost := Cost()) as one, self.lease(submission, cost) as other:
            rounds = [self.time([one, other], shape, FRESH_PAIR, cost) for shape in (quick * 6)[:6]]
        self.margin = verdict.margin_from([(a, b) for a, b in rounds])
        return self.margin

    @contextlib.contextmanager
    def begin_evaluation(self, submission: Submission) -> Iterator[Evaluation]:
        evidence = Evidence(failure=inspect_source(submission.candidate), margin=self.margin)
        if evidence.failure:
            yield Evaluation(submission, None, Cost(), evidence)
            return
        with self._free_runners:
            cost = Cost()
            began = time.perf_counter()
            with self.lease(submission, cost) as lease:
                starting = time.perf_counter() - began - cost.queue_seconds
                evidence = evidence.model_copy(update={"screen_seconds": 0.0 if submission.trusted else starting})
                yield Evaluation(submission, lease, cost, evidence)

    def screen(
        self, evaluation: Evaluation, standing: Mapping[int, float], *, focus: int | None = None, whole: bool = False
    ) -> None:
        """Checks and roughly times the representative shapes, then the rest unless it is hopeless."""
        if not (lease := evaluation.lease):
            return
        cost = evaluation.cost
        began = time.perf_counter()
        effort = SCREEN_TRUSTED if evaluation.submission.trusted else SCREEN
        unpaid = cost.compile_seconds + cost.queue_seconds
        first = sorted({*self.representatives, *([] if focus is None else [focus])})
        times: dict[int, float] = {}

        def time_each(shapes: list[int], helpers: int) -> None:
            compile_elsewhere = functools.partial(self._compile_elsewhere, evaluation)
            with with_precompilation(shapes, compile_elsewhere, self._free_runners, helpers) as in_order:
                for shape in in_order:
                    [times[shape]] = self.time([lease], shape, effort, cost)

        try:
            time_each(first[:1], 0)
            is_slow = evaluation.submission.trusted and cost.compile_seconds > _SLOW_COMPILE_SECONDS
            time_each(first[1:], helpers := self.pool.size // 3 * is_slow)
            if whole or any(times[shape] < HOPELESS * standing[shape] for shape in first):
                time_each(sorted(set(range(len(self.shapes))) - set(first)), helpers)
                self.check_every_workload(lease, cost)
                if not evaluation.submission.trusted:  # a recipe is examined only if it wins
                    self.examine(lease, range(len(self.survey.observations)), cost)
                evaluation.note(complete=True)
        except Rejected as rejection:
            evaluation.note(failure=rejection.failure)
        evaluation.lately = self.drift.slowest_lately()
        spent = time.perf_counter() - began - (cost.compile_seconds + cost.queue_seconds - unpaid)
        evaluation.note(
            screened=times, standing=dict(standing), screen_seconds=evaluation.evidence.screen_seconds + spent
        )

    def _compile_elsewhere(self, evaluation: Evaluation, shape: int) -> None:
        with self.lease(evaluation.submission, cost := Cost(since=evaluation.cost.since), shape) as lease:
            self.caller.first_call(lease, self.shapes[shape].workloads[0], cost, checked=False)

    def check_every_workload(self, lease: Lease, cost: Cost) -> None:
        for workload in range(len(self.survey.observations)):
            self.caller.first_call(lease, workload, cost)

    def examine(self, lease: Lease, workloads: Iterable[int], cost: Cost, *, precise: bool = False) -> list[Precision]:
        """Raises Rejected. If `precise`, it gives each workload's precision."""
        strict = self.rules.precision == "strict"
        found = []
        for workload in workloads:
            found.append(examine(self.caller, lease, workload, cost, strict=strict, precise=precise))
            if self.rules.constraints != Constraints():
                with self.lock.turn(cost) as turn:
                    self._enforcer.enforce(lease, workload, turn)
        return [precision for precision in found if precision]

    def audit(self, lease: Lease, shape: int, claimed: float, cost: Cost) -> None:
        """Raises Rejected. Workloads that share a shape may differ in time, so each of those is timed again."""
        workloads = self.shapes[shape].workloads
        for workload in workloads:

            def retime(workload: int = workload) -> float:
                return self._rounds.time([lease], workload, PAIR, self.clock, cost)[0]

            claim = claimed if len(workloads) == 1 else retime()
            audit(self.caller, lease, workload, claim, retime, cost, queued=self.clock != clocks.WALL)

    def weigh(self, lease: Lease, shape: int, cost: Cost) -> int:
        """Its peak memory. Raises Rejected."""
        self.caller.first_call(lease, workload := self.shapes[shape].workloads[0], cost)
        with self.caller.blame(lease, workload, "peak memory"), self.lock.turn(cost) as turn:
            return weigh(self.caller, lease, self.caller.oracle.question(workload), turn)

    def measuring_seconds(self, leases: int) -> float:
        """About how long `measure` takes over all shapes."""
        seconds = 0.0
        for shape in self.shapes:
            efforts = [PUBLISH] if self.clock == clocks.WALL else [BESIDE, _without_gaps(shape.seen.seconds)]
            for workload in shape.workloads:
                seconds += sum(self._rounds.expected_seconds(workload, effort) for effort in efforts)
        return leases * seconds

    def measure(self, leases: Mapping[str, Lease], shape: int, cost: Cost) -> Measurement:
        """For publication: all candidates interleaved. Raises Rejected."""
        workloads = self.shapes[shape].workloads
        traced = {
            name: lease
            for name, lease in leases.items()
            if any(self._rounds.clock_for(lease, workload, self.clock) != clocks.WALL for workload in workloads)
        }
        wall = self.time(list(traced.values()), shape, BESIDE, cost, clocks.WALL) if traced else []
        effort = _without_gaps(max(wall, default=0.0))
        times = dict(zip(leases, self.time(list(leases.values()), shape, effort, cost), strict=True))
        return Measurement(times, times | dict(zip(traced, wall, strict=True)))


def _without_gaps(wall_seconds: float) -> Effort:
    return PUBLISH._replace(least_head_start=head_start.for_publication(wall_seconds))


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
    problem: Problem,
    device: torch.device,
    rules: Rules,
    *,
    preload_inductor: bool = False,
    sharers: int = 1,
    waiting: Waiting = contextlib.nullcontext,
) -> Iterator[Judge]:
    """`sharers` is the number of judges that compile on this machine's CPUs. `waiting` is as for `DeviceLock`."""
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
            judge = Judge(Reference(problem, device), launcher, rules, DeviceLock(device, waiting), sharers)
            stack.callback(judge.pool.close)
            if device.type == "cpu":  # the judge's idle OpenMP threads would spin on the cores being timed
                stack.enter_context(_threads(1))
            yield judge
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise NoRoom(f"the judge has no room on {device}: {one_line(error, 120)}") from error
