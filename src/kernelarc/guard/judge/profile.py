"""Where a call's time goes, for authors and for reports. None of it bears on the verdict."""

import contextlib
from collections.abc import Mapping
from statistics import geometric_mean, median

from pydantic import TypeAdapter, ValidationError

from kernelarc.guard.calls import Lease, Rejected
from kernelarc.guard.fault import Cancelled, Fault
from kernelarc.guard.ipc.wire import Message
from kernelarc.guard.judge.evaluation import Evaluation
from kernelarc.guard.judge.judge import Judge
from kernelarc.guard.runner.breakdown import MAX_ROWS
from kernelarc.guard.runner.clocks import CUPTI
from kernelarc.guard.survey import is_slow_loop
from kernelarc.guard.timing.lock import Cost
from kernelarc.guard.timing.rounds import SHORTEST_SECONDS
from kernelarc.guard.tools import counters
from kernelarc.guard.verdict import LONG_SECONDS
from kernelarc.problem.candidate import Candidate
from kernelarc.store.records import KernelCounters, KernelProfile

_ALL_SHAPES_UP_TO = 5
_STREAMS = 7
_STREAMED_UP_TO = 1 << 30
_ROWS = TypeAdapter(tuple[KernelProfile, ...])


def _shapes(judge: Judge) -> dict[int, int]:
    """Each with its first workload."""
    chosen = range(len(judge.shapes)) if len(judge.shapes) <= _ALL_SHAPES_UP_TO else judge.representatives
    return {shape: judge.shapes[shape].workloads[0] for shape in chosen}


def _profiled(judge: Judge, lease: Lease, workload: int, cost: Cost) -> Message:
    caller = judge.caller
    caller.first_call(lease, workload, cost)
    with judge.lock.turn(cost, timing=True) as turn:
        caller.call(lease, caller.oracle.question(workload), turn, lingers=True)
        return lease.runner.ask({"op": "profile", "name": lease.candidate.id}, turn)


def busy_times(judge: Judge, baselines: Mapping[str, Lease], shape: int, cost: Cost) -> dict[str, float]:
    """Their device times with no gap at all: a head start hides none that follows a wait for the device."""
    if judge.clock != CUPTI or shape not in judge.representatives:
        return {}
    workloads = judge.shapes[shape].workloads
    times = {}
    with contextlib.suppress(Rejected, Fault):
        for name, lease in baselines.items():
            seconds = [_profiled(judge, lease, workload, cost)["busy_seconds"] for workload in workloads]
            times[name] = geometric_mean(max(one, SHORTEST_SECONDS) for one in seconds)
    return times


def take_profile(judge: Judge, evaluation: Evaluation) -> None:
    found = {}
    with contextlib.suppress(Rejected, Fault, Cancelled, ValidationError), judge.own_lease(evaluation) as lease:
        for shape, workload in _shapes(judge).items():
            is_long = evaluation.evidence.screened.get(shape, 0.0) > LONG_SECONDS
            if lease.trusted and is_long and is_slow_loop(judge.shapes[shape].seen):
                continue  # it would cost two more long calls, to show thousands of tiny kernels
            reply = _profiled(judge, lease, workload, evaluation.cost)
            found[shape] = _ROWS.validate_python(reply.get("profile"))[:MAX_ROWS]
    evaluation.note(profile=found)


def streaming_seconds(judge: Judge, shape: int) -> float | None:
    """What the roofline leaves out shows here: the launch, the ramp and the state of the cache."""
    if (moved_bytes := judge.shapes[shape].seen.moved_bytes) > _STREAMED_UP_TO:
        return None
    request = {"op": "stream", "clock": judge.clock, "moved_bytes": moved_bytes, "calls": _STREAMS}
    with judge.pool.borrow(cost := Cost(), shared=True) as runner, judge.lock.turn(cost, timing=True) as turn:
        try:
            return float(median(runner.ask(request, turn)["seconds"]))
        except Fault:
            return None


def take_counters(judge: Judge, candidate: Candidate) -> dict[int, tuple[KernelCounters, ...]]:
    """Takes about ten seconds, most of them away from the device."""
    shapes = _shapes(judge)
    problem = judge.reference.problem
    found = counters.count(problem, candidate, judge.device, list(shapes.values()), lambda: judge.pool.cancelled)
    return dict(zip(shapes, found, strict=False))
