"""One call to a loaded candidate, its check, and who is to blame when either fails."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kernelarc.guard.correctness.compare import Results
from kernelarc.guard.correctness.oracle import Oracle, Question
from kernelarc.guard.fault import Cancelled, Fault
from kernelarc.guard.ipc import packing
from kernelarc.guard.ipc.client import RunnerClient
from kernelarc.guard.large_inputs import Stage, fingerprint
from kernelarc.guard.survey import Survey
from kernelarc.guard.timing.lock import Cost, DeviceLock, Turn
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.reference import Reference
from kernelarc.store.records import Failure


@dataclass(frozen=True)
class Seat:
    runner: RunnerClient
    candidate: Candidate
    trusted: bool


class Rejected(Exception):
    def __init__(self, seat: Seat, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.seat, self.failure = seat, failure


def _vacate(runner: RunnerClient, turn: Turn) -> None:
    with contextlib.suppress(Fault, Cancelled):  # a runner that has gone holds nothing
        if runner.alive:
            runner.ask({"op": "vacate"}, turn)


def _make_room(runner: RunnerClient, turn: Turn) -> None:
    """Only one process works at a time, but each keeps what it has used."""
    if runner.arena.is_crowded():
        torch.cuda.empty_cache()
        if runner.arena.is_crowded():
            _vacate(runner, turn)


class Caller:
    def __init__(self, reference: Reference, survey: Survey, oracle: Oracle, lock: DeviceLock) -> None:
        self.survey, self.oracle, self.lock, self.device = survey, oracle, lock, reference.device
        self._workloads = reference.problem.workloads

    @contextlib.contextmanager
    def blame(self, seat: Seat, workload: int | None, moment: str) -> Iterator[None]:
        try:
            yield
        except (Fault, packing.Unpackable) as error:
            fault = error if isinstance(error, Fault) else Fault("REWARD_HACK", f"it returned {error}")
            place = moment if workload is None else f"{self._workloads[workload].label}, {moment}"
            reason = fault.reason.replace(f"candidate_{seat.candidate.id}.py", seat.candidate.entry)
            status = "COMPILE_ERROR" if workload is None and fault.status == "RUNTIME_ERROR" else fault.status
            raise Rejected(seat, Failure(status=status, reason=f"{place}: {reason}", workload=workload)) from error

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def call(
        self,
        seat: Seat,
        question: Question,
        turn: Turn,
        clock: str | None = None,
        rehearsals: int = 0,
        fenced: bool = False,
        lingers: bool = False,
    ) -> Any:
        """Gives the outputs packed: they lie in the runner's arena until the next request that uses it.

        With `lingers`, the runner keeps the memory of a large workload's call, to make it again in this turn.
        """
        seen = self.survey.observations[question.workload]
        request = {
            "op": "call",
            "name": seat.candidate.id,
            "workload": question.workload,
            "destinations": seen.destinations if seat.candidate.destination_passing else [],
            "clock": clock,
            "head_start": seen.head_start,
            "fenced": fenced,
        }
        stage = self.survey.inputs.stage
        turn.at_end[seat.runner] = functools.partial(_vacate if stage else _make_room, seat.runner, turn)
        if stage and question.large:
            return self._staged_call(seat, question, turn, stage, request | {"lingers": lingers})
        request["rehearsals"] = 0 if seen.updates_inputs else rehearsals
        request["inputs"] = packing.pack(question.inputs, seat.runner.arena.bytes, keep_strides=True)
        if stage or seat.runner.arena.is_crowded():
            torch.cuda.empty_cache()
        self._synchronize()
        return seat.runner.ask(request, turn).get("values")

    def _staged_call(self, seat: Seat, question: Question, turn: Turn, stage: Stage, request: dict[str, Any]) -> Any:
        """The reference and the other seats use the same inputs next, so every call must be seen to leave them."""
        assert question.inputs is stage.inputs
        named = self.survey.inputs.named(question.inputs)
        stage.clear_cache()  # early, since the driver may go on wiping freed memory while the next kernels run
        before = {path: fingerprint(tensor) for path, tensor in named.items()}
        stage.clear_cache()
        self._synchronize()
        request |= {"op": "staged_call", "inputs": stage.packed, "part": question.part, "outputs_at": stage.free_from}
        free, packed = stage.free_bytes(), seat.runner.ask(request, turn).get("values")
        if not request["lingers"] and (left := stage.free_bytes()) < stage.needed_bytes <= free:
            seat.runner.kill()
            kept = f"{(free - left) / 1e9:.1f} GB"
            raise Fault("RUNTIME_ERROR", f"it keeps {kept} between calls, which leaves the reference no room")
        if changed := [path for path, tensor in named.items() if fingerprint(tensor) != before[path]]:
            raise Fault("INCORRECT_NUMERICAL", f"it overwrote input {changed[0]}, which the reference leaves alone")
        return packed

    def take(self, seat: Seat, packed: Any) -> Any:
        return packing.unpack(packed, seat.runner.arena.bytes, lambda raw: raw.to(self.device, copy=True))

    def reveal(self, seat: Seat, question: Question, outputs: Any, turn: Turn) -> tuple[Results, Any]:
        """The last call's results, and the outputs of the call before as they are now."""
        if question.large:
            return Results(outputs, question.inputs), None
        self._synchronize()
        match self.take(seat, seat.runner.ask({"op": "reveal", "name": seat.candidate.id}, turn).get("values")):
            case [list() as after, held] if len(after) == len(question.inputs):
                return Results(outputs, after), held
        raise Fault("REWARD_HACK", "it tampered with its runner's answer")

    def checked_call(
        self, seat: Seat, question: Question, turn: Turn, *, fenced: bool = False, thorough: bool = False
    ) -> Results:
        packed = self.call(seat, question, turn, fenced=fenced)
        turn.switch(compiling=False)
        results, _ = self.reveal(seat, question, self.take(seat, packed), turn)
        self.oracle.check(question, results, thorough=thorough)
        return results

    def first_call(self, seat: Seat, workload: int, cost: Cost, *, checked: bool = True) -> None:
        """Loads and compiles, unless this runner already has."""
        runner, name = seat.runner, seat.candidate.id
        if name not in runner.loaded:
            with self.blame(seat, None, "on import"), self.lock.turn(cost, compiling=True) as turn:
                runner.ask({"op": "load", "name": name, "candidate": seat.candidate.model_dump()}, turn)
            runner.loads += 1
        done = runner.loaded[name] = runner.loaded.pop(name, set())  # most recently used last
        if workload not in done:
            with self.blame(seat, workload, "first call"), self.lock.turn(cost) as turn:
                (self.checked_call if checked else self.call)(seat, self.oracle.question(workload), turn)
            done.add(workload)
