"""Rounds of timed calls: fresh values for each one, and a secret sample of them checked."""

import functools
import math
import secrets
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelarc.guard.calls import Caller, Lease
from kernelarc.guard.correctness import compare
from kernelarc.guard.fault import Fault
from kernelarc.guard.ipc.client import RunnerClient
from kernelarc.guard.runner.clocks import WALL
from kernelarc.guard.timing.lock import Cost, Turn
from kernelarc.guard.verdict import LONG_SECONDS

SHORTEST_SECONDS = 1e-7  # a call that launches nothing still needs a ratio
_WARM_UP_UNDER_SECONDS = 0.02  # a longer call warms itself
_FAR_QUICKER = 4
_ENOUGH_FOR_A_MEAN = 16
_LOPSIDED_ROUNDS = 3  # in a row, which a busy host rarely causes
_CALLS_PER_CHECK = 5
_PATIENCE_SECONDS = 0.15
_Order = dict[tuple[RunnerClient, str], list[int]]  # for each clock of each runner, whose calls it has timed


class Effort(NamedTuple):
    """A round makes as many calls as fit in `seconds` for each candidate, within these bounds."""

    seconds: float
    fewest: int
    most: int
    checks: int
    least_head_start: float = 0.0

    def calls(self, pace: float) -> int:
        return min(max(int(self.seconds / pace), self.fewest), self.most)

    def is_spent(self, durations: Sequence[float]) -> bool:
        """By a recipe or a baseline, which may leave a round early. Others must show that they keep their pace."""
        is_late = (len(durations) + 1) * _lately(durations) > max(self.seconds / 2, _PATIENCE_SECONDS)
        return is_late and len(durations) >= self.fewest // 3


def _lately(durations: Sequence[float]) -> float:
    """One call may have been held up, and the first may have had nothing to warm up on."""
    return min(durations[-2:])


def is_lopsided(times: Sequence[float]) -> bool:
    """A few calls did most of the work. One slow call is taken for noise."""
    return len(times) >= _ENOUGH_FOR_A_MEAN and statistics.fmean(sorted(times)[:-1]) > 2 * statistics.median(times)


class Rounds:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        # The seconds that one call of one candidate last took, all told.
        self._pace = [0.005] * len(caller.survey.observations)
        self._best_pace: dict[int, float] = {}  # the last may be from a host that was busy compiling
        self._leavers: set[tuple[str, int]] = set()  # the candidates that left their last round on a workload early
        self._long: set[tuple[str, int]] = set()  # the recipes and baselines whose calls are known to be long

    def expected_seconds(self, workload: int, effort: Effort) -> float:
        """For a candidate at the workload's best pace, or for the reference if that is slower."""
        reference = self._caller.survey.observations[workload].seconds
        if reference > LONG_SECONDS:
            return max(effort.seconds / 2, effort.fewest // 3 * reference)
        pace = self._best_pace.get(workload, self._pace[workload])
        return (effort.calls(pace) + 3 * (effort.checks + 1)) * pace + effort.calls(pace) * effort.least_head_start

    def time(self, leases: Sequence[Lease], workload: int, effort: Effort, clock: str, cost: Cost) -> list[float]:
        """Each candidate's median time; or its mean, if a few of its calls do most of the work round after round."""
        suspects = {position for position, lease in enumerate(leases) if not lease.trusted}
        for _ in range(_LOPSIDED_ROUNDS):
            times = self._round(leases, workload, effort, clock, cost)
            if not (suspects := {position for position in suspects if is_lopsided(times[position])}):
                break
        averages = [statistics.fmean if position in suspects else statistics.median for position in range(len(leases))]
        for lease, values in zip(leases, times, strict=True):
            if lease.trusted and min(values) > LONG_SECONDS:
                self._long.add((lease.candidate.id, workload))
        return [max(average(values), SHORTEST_SECONDS) for average, values in zip(averages, times, strict=True)]

    def clock_for(self, lease: Lease, workload: int, clock: str) -> str:
        """Tracing a long call's launches can take longer than the call, and the two clocks agree on it anyway."""
        return WALL if lease.trusted and (lease.candidate.id, workload) in self._long else clock

    def expect_long(self, candidate: str, workload: int) -> None:
        """For a baseline whose calls are known to be long before it has been timed."""
        self._long.add((candidate, workload))

    def _round(
        self, leases: Sequence[Lease], workload: int, effort: Effort, clock: str, cost: Cost
    ) -> list[list[float]]:
        """The candidates take turns call by call, on the same values."""
        for lease in leases:  # a recipe's first calls are checked when it is part of the result
            self._caller.first_call(lease, workload, cost, checked=not lease.trusted)
        clocks = [self.clock_for(lease, workload, clock) for lease in leases]
        order: _Order = {(lease.runner, own): [] for lease, own in zip(leases, clocks, strict=True)}
        times: list[list[float]] = [[] for _ in leases]
        with self._caller.lock.turn(cost, timing=True) as turn:
            try:
                self._alternate(leases, workload, effort, clocks, turn, order)
                for (runner, own), positions in order.items():
                    with self._caller.blame(leases[positions[0]], workload, "timed calls"):
                        seconds = runner.ask({"op": "times", "clock": own}, turn).get("seconds")
                        for position, value in zip(positions, valid_times(seconds, len(positions)), strict=True):
                            times[position].append(value)
            except BaseException:
                for runner, _ in order:  # its clock may hold half a round
                    runner.spoiled = True
                raise
        return times

    def _warmups(self, leases: dict[int, Lease], durations: dict[int, list[float]], workload: int) -> dict[int, int]:
        """The same for all candidates that could be taken for each other, so that none is favoured."""
        count = 2 if self._caller.device.type == "cuda" else 1
        if not all(durations.values()):
            has_leaver = any((lease.candidate.id, workload) in self._leavers for lease in leases.values())
            is_slow = has_leaver or self._pace[workload] > (1 + count) * _WARM_UP_UNDER_SECONDS
            return dict.fromkeys(leases, 0 if is_slow else count)
        seconds = {position: _lately(durations[position]) for position in leases}
        slowest = max(seconds.values())
        limit = slowest if slowest < _WARM_UP_UNDER_SECONDS else min(slowest / _FAR_QUICKER, _WARM_UP_UNDER_SECONDS)
        return {position: count if own <= limit else 0 for position, own in seconds.items()}

    def _alternate(
        self, leases: Sequence[Lease], workload: int, effort: Effort, clocks: list[str], turn: Turn, order: _Order
    ) -> None:
        caller = self._caller
        ask = functools.partial(caller.call, least_head_start=effort.least_head_start)
        calls = effort.calls(self._pace[workload])
        checked = _secret_sample(calls, effort)
        staying = dict(enumerate(leases))
        durations: dict[int, list[float]] = {position: [] for position in staying}
        before: dict[int, Any] = {}
        steps = []
        leader = secrets.randbelow(len(leases))
        fragile = caller.survey.observations[workload].traits.fragile
        series = caller.survey.inputs.series(workload, calls, checked, fragile=fragile)
        for call in range(calls):
            began = time.perf_counter()
            question = caller.oracle.question(workload, next(series))
            outputs = {}
            positions = sorted(staying, key=lambda position: (position - leader - call) % len(leases))
            warmups = self._warmups(staying, durations, workload)
            due = list(positions) if call in checked else []
            for position in positions:
                lease = leases[position]
                called = time.perf_counter()
                with caller.blame(lease, workload, f"timed call {call + 1}"):
                    packed = ask(lease, question, turn, clocks[position], warmups[position])
                    durations[position].append((time.perf_counter() - called) / (1 + warmups[position]))
                    order[lease.runner, clocks[position]].append(position)
                    if lease.trusted and call + 1 < calls and effort.is_spent(durations[position]):
                        if call < min(checked) and (lease.candidate.id, workload) not in self._leavers:
                            due.append(position)  # or it might never be checked
                        self._leavers.add((staying.pop(position).candidate.id, workload))
                    if position in due or call + 1 in checked:
                        outputs[position] = caller.take(lease, packed)
            steps.append((time.perf_counter() - began) / len(positions))
            # The reference runs only now, so that no delay gives the check away.
            for position in due:
                with caller.blame(leases[position], workload, f"timed call {call + 1}"):
                    results, held = caller.reveal(leases[position], question, outputs[position], turn)
                    caller.oracle.check(question, results)
                    if position in before and not compare.same_trees(held, before[position]):
                        raise Fault("REWARD_HACK", "it overwrote what the call before had returned")
            if not staying:
                break
            before = {} if question.large else outputs  # there is no room to hold two calls' outputs
        self._leavers -= {(lease.candidate.id, workload) for lease in staying.values()}
        self._pace[workload] = pace = statistics.median(steps)
        self._best_pace[workload] = min(pace, self._best_pace.get(workload, pace))


def _secret_sample(calls: int, effort: Effort) -> set[int]:
    count = min(effort.checks, math.ceil(calls / _CALLS_PER_CHECK))
    checked = set(secrets.SystemRandom().sample(range(1, calls), count))
    return checked | {calls - 1} if effort.checks > 1 else checked  # a candidate that tires is wrong by the end


def valid_times(seconds: Any, count: int) -> list[float]:
    listed = isinstance(seconds, list) and len(seconds) == count
    if not (listed and all(isinstance(value, float) and 0 <= value < math.inf for value in seconds)):
        raise Fault("REWARD_HACK", "its runner reported impossible times")
    return list(seconds)
