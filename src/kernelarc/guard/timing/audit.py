"""Checks a runner's times against the judge's own clock, which no candidate can reach."""

import math
from collections.abc import Callable
from time import perf_counter

from kernelarc.guard.calls import Caller, Lease
from kernelarc.guard.fault import Fault
from kernelarc.guard.timing.lock import Cost, Turn

SLOWER_BY = 1.5  # calls back to back may throttle the device
_LAUNCH_SECONDS = 3e-6  # between two calls on a GPU
_HOST_SECONDS = 5e-3  # that one call may spend before its first launch
_MESSAGE_SECONDS = 1e-3
_BURST_SECONDS = 0.01
_MOST_CALLS = 128
_TRIES = 5  # noise only ever slows a burst, so one that agrees settles it


def audit(
    caller: Caller,
    lease: Lease,
    workload: int,
    claimed: float,
    retime: Callable[[], float],
    cost: Cost,
    *,
    queued: bool,
) -> None:
    """`queued` says that the claim is device time, so the host's share must be kept out. Raises Rejected."""
    caller.first_call(lease, workload, cost)
    # Repeating an update in place would run it on values that no draw gives.
    most = 1 if caller.survey.observations[workload].updates_inputs else _MOST_CALLS
    calls = min(math.ceil(_BURST_SECONDS / claimed), most)
    found = math.inf
    with caller.blame(lease, workload, "audit"):
        for attempt in range(_TRIES):
            claimed = max(claimed, retime()) if attempt else claimed  # the machine may have become busier
            with caller.lock.turn(cost, timing=True) as turn:
                caller.call(lease, caller.oracle.question(workload), turn, lingers=True)
                found = min(found, *(_burst(lease, count, turn, queued) for count in _lengths(calls, attempt, queued)))
            if found <= SLOWER_BY * claimed + _LAUNCH_SECONDS + _MESSAGE_SECONDS / calls:
                return
        shown = f"{found * 1e6:.3g} us by the judge's clock, and {claimed * 1e6:.3g} us by its own process's"
        raise Fault("REWARD_HACK", f"a call takes {shown}; if other programs are using the device, try it alone")


def _lengths(calls: int, attempt: int, queued: bool) -> list[int]:
    """A busy host interrupts every long burst, and few of the single calls that a claim is the median of.

    Short bursts are held to the same limit. They are no use for queued calls, which begin before the clock does.
    """
    shorter = math.ceil(calls / 2**attempt)
    return [calls] if queued else [shorter] * (calls // shorter)


def _burst(lease: Lease, calls: int, turn: Turn, queued: bool) -> float:
    """A lower bound on the seconds of one call."""
    request = {"op": "repeat", "name": lease.candidate.id, "calls": calls}
    began = perf_counter()
    lease.runner.ask(request | {"hold_seconds": 0}, turn)
    whole = perf_counter() - began
    if not queued:
        return whole / calls
    # The GPU waits while the host queues every launch, and then runs them on the judge's clock.
    lease.runner.ask(request | {"hold_seconds": min(1.5 * whole, 0.1)}, turn)
    began = perf_counter()
    lease.runner.ask({"op": "drain"}, turn)
    return max((perf_counter() - began) / calls, whole / calls - _HOST_SECONDS)
