"""What a user may ask of a result beyond being right: a bound on its memory, and the same bits on every call."""

import functools

from kernelarc.guard.calls import Caller, Lease
from kernelarc.guard.correctness import compare
from kernelarc.guard.correctness.oracle import Question
from kernelarc.guard.fault import Fault
from kernelarc.guard.runner import memory
from kernelarc.guard.timing.lock import Turn
from kernelarc.problem.errors import InputError
from kernelarc.store.records import Constraints

_REPEATS = 4
_SLACK_BYTES = 1 << 16  # allocators round, and calls make scalars


def weigh(caller: Caller, lease: Lease, question: Question, turn: Turn) -> int:
    caller.call(lease, question, turn, lingers=True)
    if type(found := lease.runner.ask({"op": "weigh", "name": lease.candidate.id}, turn).get("bytes")) is not int:
        raise Fault("REWARD_HACK", "it tampered with its runner's answer")
    return found


class Enforcer:
    def __init__(self, caller: Caller, constraints: Constraints) -> None:
        """It runs the reference, so the device must be free."""
        self._caller = caller
        self._constraints = constraints
        self._own_peaks = list[int]()
        for workload in range(len(caller.survey.observations) if constraints != Constraints() else 0):
            question = caller.oracle.question(workload)
            reference, spec, inputs = question.run_arguments
            if constraints.max_extra_bytes is not None:
                work = functools.partial(reference.call, spec, reference.copies(spec, inputs))
                self._own_peaks.append(memory.peak_bytes(work, caller.device))
                del work
            for _ in range(_REPEATS if constraints.deterministic else 0):
                again = caller.oracle.question(workload, inputs, part=question.part)
                if not compare.same_trees(question.expected, again.expected):
                    raise InputError(
                        f"a deterministic result is asked for, but on {spec.label} the reference itself gives other "
                        "bits from call to call: have it call torch.use_deterministic_algorithms(True)"
                    )

    def enforce(self, lease: Lease, workload: int, turn: Turn) -> None:
        """Raises Rejected."""
        caller = self._caller
        question = self._caller.oracle.question(workload)
        if (allowed := self._constraints.max_extra_bytes) is not None:
            with caller.blame(lease, workload, "peak memory"):
                peak = weigh(caller, lease, question, turn)
                own = self._own_peaks[workload]
                if peak > own + allowed + _SLACK_BYTES:
                    amounts = f"{peak / 1e6:,.1f} MB, where the reference takes {own / 1e6:,.1f} MB"
                    raise Fault("RUNTIME_ERROR", f"it takes {amounts} and {allowed / 1e6:,.1f} MB more is allowed")
        if self._constraints.deterministic:
            with caller.blame(lease, workload, "repeated call"):
                first = caller.checked_call(lease, question, turn)
                for _ in range(_REPEATS):
                    if not compare.same_trees(first, caller.checked_call(lease, question, turn)):
                        raise Fault("INCORRECT_NUMERICAL", "it gives other bits for the same inputs: not deterministic")
