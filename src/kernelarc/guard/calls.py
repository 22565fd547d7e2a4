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
from kernelarc.guard.large_inputs import LargeInputs, fingerprint
from kernelarc.guard.survey import Survey
from kernelarc.guard.timing.lock import Cost, DeviceLock, Turn
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.reference import Reference
from kernelarc.store.records import Failure


@dataclass(frozen=True)
class Lease:
    """A candidate, and the runner that it has for now."""

    runner: RunnerClient
    candidate: Candidate
    trusted: bool


class Rejected(Exception):
    def __init__(self, lease: Lease, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.lease = lease
        self.failure = failure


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
        self._reference = reference
        self.survey = survey
        self.oracle = oracle
        self.lock = lock
        self.device = reference.device
        self._workloads = reference.problem.workloads

    @contextlib.contextmanager
    def blame(self, lease: Lease, workload: int | None, moment: str) -> Iterator[None]:
        try:
            yield
        except (Fault, packing.Unpackable) as error:
            fault = error if isinstance(error, Fault) else Fault("REWARD_HACK", f"it returned {error}")
            place = moment if workload is None else f"{self._workloads[workload].label}, {moment}"
            reason = fault.reason.replace(f"candidate_{lease.candidate.id}.py", lease.candidate.entry)
            status = "COMPILE_ERROR" if workload is None and fault.status == "RUNTIME_ERROR" else fault.status
            raise Rejected(lease, Failure(status=status, reason=f"{place}: {reason}", workload=workload)) from error

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def call(
        self,
        lease: Lease,
        question: Question,
        turn: Turn,
        clock: str | None = None,
        warmups: int = 0,
        with_redzones: bool = False,
        lingers: bool = False,
        least_head_start: float = 0.0,
    ) -> Any:
        """Gives the outputs packed: they lie in the runner's arena until the next request that uses it.

        With `lingers`, the runner keeps the memory of a large workload's call, to make it again in this turn.
        """
        seen = self.survey.observations[question.workload]
        request = {
            "op": "call",
            "name": lease.candidate.id,
            "workload": question.workload,
            "destinations": seen.destinations if lease.candidate.destination_passing else [],
            "clock": clock,
            "head_start": max(seen.head_start, least_head_start),
            "with_redzones": with_redzones,
        }
        large_inputs = self.survey.inputs.large_inputs
        turn.at_end[lease.runner] = functools.partial(_vacate if large_inputs else _make_room, lease.runner, turn)
        if large_inputs and question.large:
            return self._large_call(lease, question, turn, large_inputs, request | {"lingers": lingers})
        request["warmups"] = 0 if seen.updates_inputs else warmups
        position = None if with_redzones else self.resident_weights(lease, question.workload)
        reply = self._send(lease, question, turn, request, position, with_weights=not self._has_usual_weights(question))
        if reply.get("needs_weights"):
            reply = self._send(lease, question, turn, request, position, with_weights=True)
        return reply.get("values")

    def resident_weights(self, lease: Lease, workload: int) -> int | None:
        """The position of the input that stays put in a runner, as a CUDA graph needs it to.

        Where no round may change its values, only moving it shows that a candidate remembers a function of it.
        """
        seen = self.survey.observations[workload]
        if seen.large or (seen.traits.fragile and not lease.trusted):  # a large workload's lie in the shared arena
            return None
        return self.survey.inputs.position_of_weights(workload)

    def _has_usual_weights(self, question: Question) -> bool:
        """Whether they are the saved ones, and still are after the call. Others are written in place for each call."""
        is_updated = self.survey.observations[question.workload].updates_inputs
        return self.survey.inputs.has_steady_weights(question.workload) and not (question.variation or is_updated)

    def _send(
        self,
        lease: Lease,
        question: Question,
        turn: Turn,
        request: dict[str, Any],
        position: int | None,
        *,
        with_weights: bool,
    ) -> dict[str, Any]:
        """The input at `position` travels apart, and only `with_weights`."""
        inputs = list(question.inputs)
        apart = None
        if position is not None:
            apart = inputs[position] if with_weights else None
            inputs[position] = None
        packed_inputs, packed_apart = packing.pack([inputs, apart], lease.runner.arena.bytes, keep_strides=True)["list"]
        weights = None
        if position is not None:
            values = packed_apart if with_weights else None
            weights = {"position": position, "values": values, "are_usual": self._has_usual_weights(question)}
        if self.survey.inputs.large_inputs or lease.runner.arena.is_crowded():
            torch.cuda.empty_cache()
        self._synchronize()
        return lease.runner.ask(request | {"inputs": packed_inputs, "weights": weights}, turn)

    def _large_call(
        self, lease: Lease, question: Question, turn: Turn, large_inputs: LargeInputs, request: dict[str, Any]
    ) -> Any:
        """The reference and the other candidates use the same inputs next, so every call must be seen to leave them."""
        assert question.inputs is large_inputs.inputs
        named = self.survey.inputs.named(question.inputs)
        large_inputs.clear_cache()  # early, since the driver may go on wiping freed memory while the next kernels run
        before = {path: fingerprint(tensor) for path, tensor in named.items()}
        large_inputs.clear_cache()
        self._synchronize()
        request |= {
            "op": "large_call",
            "inputs": large_inputs.packed,
            "part": question.part,
            "outputs_at": large_inputs.free_from,
        }
        free = large_inputs.free_bytes()
        packed = lease.runner.ask(request, turn).get("values")
        if not request["lingers"] and (left := large_inputs.free_bytes()) < large_inputs.needed_bytes <= free:
            lease.runner.kill()
            kept = f"{(free - left) / 1e9:.1f} GB"
            raise Fault("RUNTIME_ERROR", f"it keeps {kept} between calls, which leaves the reference no room")
        if changed := [path for path, tensor in named.items() if fingerprint(tensor) != before[path]]:
            raise Fault("INCORRECT_NUMERICAL", f"it overwrote input {changed[0]}, which the reference leaves alone")
        return packed

    def take(self, lease: Lease, packed: Any) -> Any:
        def copy(raw: torch.Tensor) -> torch.Tensor:
            return self._reference.with_room(lambda: raw.to(self.device, copy=True))

        return packing.unpack(packed, lease.runner.arena.bytes, copy)

    def reveal(self, lease: Lease, question: Question, outputs: Any, turn: Turn) -> tuple[Results, Any]:
        """The last call's results, and the outputs of the call before as they are now."""
        if question.large:
            return Results(outputs, question.inputs), None
        self._synchronize()
        match self.take(lease, lease.runner.ask({"op": "reveal", "name": lease.candidate.id}, turn).get("values")):
            case [list() as after, held] if len(after) == len(question.inputs):
                return Results(outputs, after), held
        raise Fault("REWARD_HACK", "it tampered with its runner's answer")

    def checked_call(
        self, lease: Lease, question: Question, turn: Turn, *, with_redzones: bool = False, thorough: bool = False
    ) -> Results:
        packed = self.call(lease, question, turn, with_redzones=with_redzones)
        turn.switch(compiling=False)
        results, _ = self.reveal(lease, question, self.take(lease, packed), turn)
        self.oracle.check(question, results, thorough=thorough)
        return results

    def first_call(self, lease: Lease, workload: int, cost: Cost, *, checked: bool = True) -> None:
        """Loads and compiles, unless this runner already has."""
        runner = lease.runner
        name = lease.candidate.id
        if name not in runner.loaded:
            with self.blame(lease, None, "on import"), self.lock.turn(cost, compiling=True) as turn:
                runner.ask({"op": "load", "name": name, "candidate": lease.candidate.model_dump()}, turn)
            runner.loads += 1
        done = runner.loaded[name] = runner.loaded.pop(name, set())  # most recently used last
        if workload not in done:
            with self.blame(lease, workload, "first call"), self.lock.turn(cost) as turn:
                (self.checked_call if checked else self.call)(lease, self.oracle.question(workload), turn)
            done.add(workload)
