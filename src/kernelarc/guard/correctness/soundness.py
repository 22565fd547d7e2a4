"""Refuses a problem on which no check could tell a kernel from a cheat."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernelarc.guard.correctness import compare, distance
from kernelarc.guard.correctness.compare import Results
from kernelarc.guard.correctness.hidden import hidden_rounds
from kernelarc.guard.correctness.inputs import Inputs, reseed
from kernelarc.guard.correctness.oracle import ATOL_WORTH, Oracle, Question
from kernelarc.guard.correctness.traits import is_wide_float
from kernelarc.guard.fault import Fault, Unstable
from kernelarc.problem.errors import InputError
from kernelarc.problem.examples import distinct_part
from kernelarc.runtime.torch_compat.core import pytree

CACHEABLE = "fresh values barely change the answer, so a kernel that remembered it could look fast: it is cacheable"


def require_sound(oracle: Oracle, source: Inputs, workloads: Sequence[int]) -> None:
    """`workloads` are looked at in turn, until one has an answer that depends on its inputs."""
    for workload in workloads:
        question = oracle.question(workload)
        _require_repeatable(oracle, question)
        if not all(_survives(oracle, question, oracle.question(workload, part=question.part)) for _ in range(3)):
            return
        for name, inputs in _other_inputs(source, question):
            if not _survives(oracle, question, oracle.question(workload, inputs, name, question.part)):
                oracle.notes[CACHEABLE] = None
                return
    raise InputError(
        f"the answer of {source.problem.name} stays the same when every input changes, "
        "so no check could tell a kernel from a constant"
    )


def _require_repeatable(oracle: Oracle, question: Question) -> None:
    first = question.expected
    reference = question.reference
    reseed(reference.device)
    states = _generator_states(reference.device)
    again = oracle.question(question.workload, question.inputs, part=question.part).expected
    if compare.same_trees(first, again):
        return
    try:
        oracle.check(question, again)
        # Calibration would take its random numbers for rounding noise.
        if not reference.checker and not compare.same_trees(states, _generator_states(reference.device)):
            for pair in (pair for pair in question.pairs(again) if pair.rounding and pair.expected.numel()):
                if (whole := distance.measure(pair.actual, pair.expected).figures()[0]) > ATOL_WORTH:
                    raise Fault("INCORRECT_NUMERICAL", f"{pair.path} moves by {whole:.2g} times its scale")
    except Fault as fault:
        raise InputError(
            f"the answer of {reference.problem.name} is random, so nothing can be checked against it "
            f"(is dropout on?). On a second run with the same inputs, {fault.reason.partition('; ')[0]}"
        ) from fault


def _generator_states(device: torch.device) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _survives(oracle: Oracle, old: Question, new: Question) -> bool:
    """Whether the old answer would pass for the new inputs."""
    try:
        expected = new.expected
        states = zip(old.inputs, old.expected.inputs, new.inputs, strict=True)
        after = [fresh if compare.same_trees(before, left) else left for before, left, fresh in states]
        if not compare.same_trees(old.expected.outputs, expected.outputs):
            oracle.check(new, expected)  # an answer that fails its own check shows nothing
    except (InputError, Fault, Unstable):
        return bool(new.variation)
    new.is_cursory = new.traits.loops
    try:
        oracle.check(new, Results(old.expected.outputs, after))
    except Unstable:
        pass
    except Fault:
        return False
    return True


def _other_inputs(source: Inputs, question: Question) -> Iterator[tuple[str, list[Any]]]:
    """The hidden rounds; then changes that need not be valid, since only the reference sees them."""
    yield from hidden_rounds(source, question.workload, question.traits)
    usual = source.fresh(question.workload) if question.large else question.inputs
    for position, value in enumerate(usual):
        if any(isinstance(leaf, int | float) for leaf in pytree.tree_leaves(value)):
            changed = pytree.tree_map_only((bool, int, float), _other_scalar, value)
            yield "another scalar", [*usual[:position], changed, *usual[position + 1 :]]
    inputs = source.editable(question.workload)
    for tensor in source.named(inputs).values():
        if tensor.dtype == torch.bool:
            distinct_part(tensor).logical_not_()
        elif tensor.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
            distinct_part(tensor).floor_divide_(2)  # towards zero, so that indices stay in range
        elif is_wide_float(tensor):
            distinct_part(tensor).mul_(0.1)
    yield "smaller values", inputs


def _other_scalar(value: bool | int | float) -> bool | int | float:
    if isinstance(value, bool):
        return not value
    return value // 2 or 2 if isinstance(value, int) else value / 2 + 0.3
