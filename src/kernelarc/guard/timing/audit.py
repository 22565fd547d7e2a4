"""Checks a runner's times against the judge's own clock, which no candidate can reach."""

import math
import statistics
from collections.abc import Callable
from time import perf_counter

from kernelarc.guard.calls import Caller, Lease
from kernelarc.guard.fault import Fault
from kernelarc.guard.timing.lock import Cost, Turn
from kernelarc.guard.timing.rounds import valid_times

SLOWER_BY = 1.5  # calls back to back may throttle the device
_LAUNCH_SECONDS = 3e-6  # between two calls on a GPU
_HOST_SECONDS = 5e-3  # that one call may spend before its first launch
_MESSAGE_SECONDS = 1e-3
_BURST_SECONDS = 0.01
_LONG_BURST_SECONDS = 0.1  # beside which a late message is small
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
    is_repeatable = not caller.survey.observations[workload].updates_inputs
    calls = min(math.ceil(_BURST_SECONDS / claimed), _MOST_CALLS) if is_repeatable else 1
    allowance = _LAUNCH_SECONDS + _MESSAGE_SECONDS / calls
    burst = _queued_burst if queued else _timed_burst
    bursts = 1
    found = math.inf
    with caller.blame(lease, workload, "audit"):
        for attempt in range(_TRIES):
            claimed = max(claimed, retime()) if attempt else claimed  # the machine may have become busier
            for _ in range(bursts):
                with caller.lock.turn(cost, timing=True) as turn:
                    caller.call(lease, caller.oracle.question(workload), turn, lingers=True)
                    seconds = burst(lease, calls, turn)
                found = min(found, seconds)
                if found <= SLOWER_BY * claimed + allowance:
                    return
            # A busy host delays the messages around a burst. Longer bursts dilute that, and more may escape it.
            if seconds * calls * bursts < _LONG_BURST_SECONDS:
                if is_repeatable and not queued:
                    calls *= 2
                else:
                    bursts *= 2
        shown = f"{found * 1e6:.3g} us by the judge's clock, and {claimed * 1e6:.3g} us by its own process's"
        raise Fault("REWARD_HACK", f"a call takes {shown}; if other programs are using the device, try it alone")


def _timed_burst(lease: Lease, calls: int, turn: Turn) -> float:
    """The seconds of the median call, which is what a claim is.

    A busy host stretches a few calls of every burst. The runner's clock only says how to divide the judge's total.
    """
    began = perf_counter()
    reply = lease.runner.ask({"op": "laps", "name": lease.candidate.id, "calls": calls}, turn)
    whole = perf_counter() - began
    laps = valid_times(reply.get("seconds"), calls)
    share = statistics.median(laps) / sum(laps) if all(laps) else 1 / calls
    return whole * share


def _queued_burst(lease: Lease, calls: int, turn: Turn) -> float:
    """A lower bound on the device's seconds for one call."""
    request = {"op": "repeat", "name": lease.candidate.id, "calls": calls}
    began = perf_counter()
    lease.runner.ask(request | {"hold_seconds": 0}, turn)
    whole = perf_counter() - began
    # The GPU waits while the host queues every launch, and then runs them on the judge's clock.
    lease.runner.ask(request | {"hold_seconds": min(1.5 * whole, 0.1)}, turn)
    began = perf_counter()
    lease.runner.ask({"op": "drain"}, turn)
    return max((perf_counter() - began) / calls, whole / calls - _HOST_SECONDS)
