"""What a candidate must pass beyond its timed calls: a fenced call, its precision, and the hidden rounds."""

from kernelarc.guard.answers.hidden import hidden_rounds
from kernelarc.guard.answers.oracle import Question, Unstable
from kernelarc.guard.answers.precision import measure_precision
from kernelarc.guard.calls import Caller, Seat
from kernelarc.guard.fault import Fault
from kernelarc.guard.lock import Cost
from kernelarc.problem.errors import InputError
from kernelarc.store.records import Precision


def examine(caller: Caller, seat: Seat, workload: int, cost: Cost, *, strict: bool, precise: bool) -> Precision | None:
    """Raises Rejected. Precision costs a float64 run, so it is measured only if it is wanted or decides."""
    oracle, precision = caller.oracle, None
    caller.first_call(seat, workload, cost)
    with caller.lock.turn(cost) as turn:
        with caller.blame(seat, workload, "call on poisoned buffers"):
            question = oracle.question(workload)
            results = caller.checked_call(seat, question, turn, fenced=True)
        with caller.blame(seat, workload, "strict precision"):
            precision = measure_precision(oracle, question, results) if strict or precise else None
            if strict and precision and precision.label == "reduced":
                raise Fault("INCORRECT_NUMERICAL", f"{precision.output} has {precision.described}")
        traits = question.traits
        del question, results
        for name, inputs in hidden_rounds(caller.survey.inputs, workload, traits):
            question = oracle.question(workload, inputs, name)
            try:
                _require_answerable(caller, question)
                with caller.blame(seat, workload, f"hidden round with {name}"):
                    caller.checked_call(seat, question, turn)
            except Unstable as cause:
                oracle.notes[f"the hidden round with {name} is dropped, as the reference is unstable: {cause}"] = None
    return precision


def _require_answerable(caller: Caller, question: Question) -> None:
    try:
        caller.oracle.check(question, question.expected)
    except InputError as error:
        raise Unstable("it refuses those values") from error
    except Fault as fault:
        raise Unstable("its own answer is not finite, or fails the checker") from fault
