"""Calls to loaded candidates: fresh values for each one, and a secret sample of them checked."""

import contextlib
import math
import secrets
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelarc.guard import compare, packing
from kernelarc.guard.client import Fault, RunnerClient
from kernelarc.guard.lock import Cost, DeviceLock, Turn
from kernelarc.guard.survey import Survey
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.reference import Reference
from kernelarc.store.records import Failure

SHORTEST_SECONDS = 1e-7  # a call that launches nothing still needs a ratio
_REHEARSE_UNDER_SECONDS = 0.05  # a longer call warms itself


class Effort(NamedTuple):
    """A round makes as many calls as fit in `seconds` for each candidate, within these bounds."""

    seconds: float
    fewest: int
    most: int
    checks: int


@dataclass(frozen=True)
class Seat:
    runner: RunnerClient
    candidate: Candidate


class Rejected(Exception):
    def __init__(self, seat: Seat, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.seat, self.failure = seat, failure


class Rounds:
    def __init__(self, reference: Reference, survey: Survey, lock: DeviceLock) -> None:
        self._reference, self._survey, self._lock = reference, survey, lock
        self._workloads = reference.problem.workloads
        self._pace = [0.005] * len(self._workloads)  # seconds that one call of one candidate last took, all told

    @contextlib.contextmanager
    def _blame(self, seat: Seat, workload: int | None, moment: str) -> Iterator[None]:
        try:
            yield
        except (Fault, packing.Unpackable) as error:
            fault = error if isinstance(error, Fault) else Fault("REWARD_HACK", f"it returned {error}")
            place = moment if workload is None else f"{self._workloads[workload].label}, {moment}"
            reason = fault.reason.replace(f"candidate_{seat.candidate.id}.py", seat.candidate.entry)
            status = "COMPILE_ERROR" if workload is None and fault.status == "RUNTIME_ERROR" else fault.status
            raise Rejected(seat, Failure(status=status, reason=f"{place}: {reason}", workload=workload)) from error

    def _draw(self, workload: int) -> list[Any]:
        seed = secrets.randbits(63)
        torch.default_generator.manual_seed(seed)
        if self._reference.device.type == "cuda":
            torch.cuda.default_generators[self._reference.device.index].manual_seed(seed)
        return self._reference.draw(self._workloads[workload])

    def _synchronize(self) -> None:
        if self._reference.device.type == "cuda":
            torch.cuda.synchronize(self._reference.device)

    def _call(self, seat: Seat, workload: int, inputs: list[Any], turn: Turn, clock: str | None) -> Any:
        seen = self._survey.observations[workload]
        request = {
            "op": "call",
            "name": seat.candidate.id,
            "workload": workload,
            "inputs": packing.pack(inputs, seat.runner.arena.bytes, keep_strides=True),
            "destinations": seen.destinations if seat.candidate.destination_passing else [],
            "clock": clock,
            "rehearse": bool(clock) and not seen.updates_inputs and self._pace[workload] < _REHEARSE_UNDER_SECONDS,
        }
        self._synchronize()
        return seat.runner.ask(request, turn).get("values")

    def _take(self, seat: Seat, packed: Any) -> Any:
        return packing.unpack(packed, seat.runner.arena.bytes, lambda raw: raw.to(self._reference.device, copy=True))

    def _check(
        self, seat: Seat, workload: int, inputs: list[Any], outputs: Any, expected: compare.Results, turn: Turn
    ) -> Any:
        """Gives the outputs of the call before, as they are now."""
        self._synchronize()
        revealed = self._take(seat, seat.runner.ask({"op": "reveal", "name": seat.candidate.id}, turn).get("values"))
        match revealed:
            case [list() as after, held] if len(after) == len(inputs):
                tolerance = self._workloads[workload].tolerance
                compare.check_results(self._reference, tolerance, inputs, compare.Results(outputs, after), expected)
                return held
        raise Fault("REWARD_HACK", "it tampered with its runner's answer")

    def _expected(self, workload: int, inputs: list[Any]) -> compare.Results:
        return compare.Results(*self._reference.run(self._workloads[workload], inputs))

    def expected_seconds(self, workload: int, effort: Effort) -> float:
        return (self._calls(workload, effort) + 3 * (effort.checks + 1)) * self._pace[workload]

    def _calls(self, workload: int, effort: Effort) -> int:
        return min(max(int(effort.seconds / self._pace[workload]), effort.fewest), effort.most)

    def first_call(self, seat: Seat, workload: int, cost: Cost) -> None:
        """Loads, compiles and checks, unless this runner already has."""
        runner, name = seat.runner, seat.candidate.id
        if name not in runner.loaded:
            with self._blame(seat, None, "on import"), self._lock.turn(cost, compiling=True) as turn:
                runner.ask({"op": "load", "name": name, "candidate": seat.candidate.model_dump()}, turn)
            runner.loads += 1
        done = runner.loaded[name] = runner.loaded.pop(name, set())  # most recently used last
        if workload in done:
            return
        with self._blame(seat, workload, "first call"), self._lock.turn(cost) as turn:
            inputs = self._draw(workload)
            packed = self._call(seat, workload, inputs, turn, clock=None)
            turn.switch(compiling=False)
            outputs = self._take(seat, packed)
            self._check(seat, workload, inputs, outputs, self._expected(workload, inputs), turn)
        done.add(workload)

    def time(self, seats: Sequence[Seat], workload: int, effort: Effort, clock: str, cost: Cost) -> list[float]:
        """Each seat's median time. The seats take turns call by call, on the same values."""
        for seat in seats:
            self.first_call(seat, workload, cost)
        calls = self._calls(workload, effort)
        checked = set(secrets.SystemRandom().sample(range(1, calls), min(effort.checks, calls - 1)))
        if effort.checks > 1:
            checked.add(calls - 1)  # a candidate that tires is wrong by the end
        order: dict[RunnerClient, list[int]] = {seat.runner: [] for seat in seats}
        with self._lock.turn(cost, timing=True) as turn:
            try:
                self._alternate(seats, workload, calls, checked, clock, turn, order)
            except Rejected:
                for runner in order:  # its clock holds half a round
                    runner.spoiled = True
                raise
            times: list[list[float]] = [[] for _ in seats]
            for runner, positions in order.items():
                with self._blame(seats[positions[0]], workload, "reading the clock"):
                    seconds = runner.ask({"op": "times", "clock": clock}, turn).get("seconds")
                    for position, value in zip(positions, _valid_times(seconds, len(positions)), strict=True):
                        times[position].append(value)
        return [max(statistics.median(values), SHORTEST_SECONDS) for values in times]

    def _alternate(
        self, seats: Sequence[Seat], workload: int, calls: int, checked: set[int], clock: str, turn: Turn,
        order: dict[RunnerClient, list[int]],
    ) -> None:  # fmt: skip
        before: dict[int, Any] = {}
        steps, leader = [], secrets.randbelow(len(seats))
        for call in range(calls):
            began, inputs, outputs = time.perf_counter(), self._draw(workload), {}
            positions = [(leader + call + offset) % len(seats) for offset in range(len(seats))]
            for position in positions:
                seat = seats[position]
                with self._blame(seat, workload, f"timed call {call + 1}"):
                    packed = self._call(seat, workload, inputs, turn, clock)
                    order[seat.runner].append(position)
                    if call in checked or call + 1 in checked:
                        outputs[position] = self._take(seat, packed)
            steps.append((time.perf_counter() - began) / len(seats))
            if call in checked:
                expected = self._expected(workload, inputs)  # only now, so that no delay gives the check away
                for position, seat in enumerate(seats):
                    with self._blame(seat, workload, f"timed call {call + 1}"):
                        held = self._check(seat, workload, inputs, outputs[position], expected, turn)
                        if not compare.same_trees(held, before[position]):
                            raise Fault("REWARD_HACK", "it overwrote what the call before had returned")
            before = outputs
        self._pace[workload] = statistics.median(steps)


def _valid_times(seconds: Any, count: int) -> list[float]:
    listed = isinstance(seconds, list) and len(seconds) == count
    if not (listed and all(isinstance(value, float) and 0 <= value < math.inf for value in seconds)):
        raise Fault("REWARD_HACK", "its runner reported impossible times")
    return list(seconds)
