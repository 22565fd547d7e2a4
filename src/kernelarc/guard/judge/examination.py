"""What a candidate must pass beyond its timed calls: a call with red zones, its precision, and the hidden rounds."""

from kernelarc.guard.calls import Caller, Lease
from kernelarc.guard.correctness import aliasing
from kernelarc.guard.correctness.hidden import hidden_rounds
from kernelarc.guard.correctness.oracle import Question
from kernelarc.guard.correctness.precision import measure_precision
from kernelarc.guard.fault import Fault, Unstable
from kernelarc.guard.ipc import packing
from kernelarc.guard.large_inputs import part_of
from kernelarc.guard.runner.output_parts import Part
from kernelarc.guard.runner.sharing import shared_memory
from kernelarc.guard.timing.lock import Cost, Turn
from kernelarc.problem.errors import InputError
from kernelarc.store.records import Precision


def examine(
    caller: Caller, lease: Lease, workload: int, cost: Cost, *, strict: bool, precise: bool
) -> Precision | None:
    """Raises Rejected. Precision costs a float64 run, so it is measured only if it is wanted or decides."""
    oracle = caller.oracle
    precision = None
    caller.first_call(lease, workload, cost)
    with caller.lock.turn(cost) as turn:
        with caller.blame(lease, workload, "call on poisoned buffers"):
            question = oracle.question(workload)
            results = caller.checked_call(lease, question, turn, with_redzones=True, thorough=True)
            _check_aliasing(lease, question, turn)
        with caller.blame(lease, workload, "strict precision"):
            decides = strict and not question.reference.checker
            precision = measure_precision(oracle, question, results) if decides or precise else None
            if strict and precision and precision.label == "reduced":
                raise Fault("INCORRECT_NUMERICAL", f"{precision.output} has {precision.described}")
        traits = question.traits
        for part in _other_parts(question) if precise or not lease.trusted else []:  # a recipe gets them at the close
            with caller.blame(lease, workload, "call on poisoned buffers"):
                caller.checked_call(
                    lease, oracle.question(workload, question.inputs, part=part), turn, with_redzones=True
                )
        del question, results
        # So that the hidden rounds change weights that it has seen.
        if caller.resident_weights(lease, workload) is not None:
            with caller.blame(lease, workload, "call before the hidden rounds"):
                caller.call(lease, oracle.question(workload), turn)
        for name, inputs in hidden_rounds(caller.survey.inputs, workload, traits):
            question = oracle.question(workload, inputs, name)
            try:
                with caller.blame(lease, workload, f"hidden round with {name}"):
                    _hidden_call(caller, lease, question, turn)
            except Unstable as cause:
                oracle.notes[f"the hidden round with {name} is dropped, as the reference is unstable: {cause}"] = None
    return precision


def _check_aliasing(lease: Lease, question: Question, turn: Turn) -> None:
    """A caller who writes to an output must change what it would have changed under the reference."""
    if question.large:  # the reference's outputs are gone, but for a copied part
        return
    problem = question.reference.problem
    names = (list(problem.outputs), problem.input_names)
    reply = lease.runner.ask({"op": "shared_memory", "name": lease.candidate.id, "names": names}, turn)
    found = aliasing.read_pairs(reply.get("pairs"))
    expected = shared_memory(*question.expected, *names)
    aliasing.require_same(problem, found, expected)


def _other_parts(question: Question) -> list[Part]:
    """With these, every element of a large workload's outputs has been compared."""
    parts = [part_of(question.large, first) for first in range(question.large.parts)] if question.large else []
    return [part for part in parts if part != question.part]


def _hidden_call(caller: Caller, lease: Lease, question: Question, turn: Turn) -> None:
    """Where the check needs no reference, one that has answered this round before runs only if the candidate fails."""
    oracle = caller.oracle
    this_round = (question.workload, question.variation)
    if is_asked := not (question.reference.checks_alone and this_round in oracle.answered):
        _require_answerable(caller, lease, question)
        oracle.answered.add(this_round)
    try:
        caller.checked_call(lease, question, turn)
    except Fault:
        if not is_asked:
            _require_answerable(caller, lease, question)
        raise


def _require_answerable(caller: Caller, lease: Lease, question: Question) -> None:
    try:
        caller.oracle.check(question, question.expected)
    except InputError as error:
        raise Unstable("it refuses those values") from error
    except Fault as fault:
        raise Unstable("its own answer is not finite, or fails the checker") from fault
    needed = packing.packed_size(question.inputs) + packing.dense_size(question.expected.outputs)
    if needed > lease.runner.arena.bytes.numel():
        raise Unstable("its outputs grow beyond what a runner can return")
