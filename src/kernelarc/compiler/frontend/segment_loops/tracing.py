"""A reference with a loop over segments as a program."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from kernelarc.compiler.frontend import trace
from kernelarc.compiler.frontend.expert_loops.tape import NotALoop
from kernelarc.compiler.frontend.expert_loops.tracing import call_kernels_directly
from kernelarc.compiler.frontend.scalars import Varying
from kernelarc.compiler.frontend.segment_loops.offsets import INTEGERS, MOST_TABLES, Offsets
from kernelarc.compiler.frontend.segment_loops.recorder import record
from kernelarc.compiler.frontend.segment_loops.replay import Replay, masks_in
from kernelarc.compiler.frontend.segment_loops.tape import Reading, Tape
from kernelarc.compiler.ir import value
from kernelarc.compiler.patterns.segments import ATTENTION, SUMS, kernel_call
from kernelarc.compiler.program import Confirm, Program, RaggedGuess
from kernelarc.device.target import Target
from kernelarc.kernels.ragged.tiles import covers
from kernelarc.problem.errors import one_line
from kernelarc.runtime.torch_compat.core import pytree


def _tensors_in(inputs: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]


def _outline(tape: Tape) -> list[Any]:
    numbers = [leaf for leaf in pytree.tree_leaves(tape.returned) if isinstance(leaf, int | float)]
    return [*numbers, *(step.description for step in tape.steps)]


class _NoTable(NotALoop):
    """It has failed before it read any, so no other reading will do better."""


class _UsesANumber(NotALoop):
    """Made-up offsets that start at zero, or end at a size, might hide that."""


def _tape(function: Callable[..., Any], inputs: list[Any], device: torch.device, reading: Reading) -> Tape:
    """If the reference reads a last offset, each size of its inputs is tried for that."""
    sizes = dict.fromkeys(size for tensor in _tensors_in(inputs) for size in tensor.shape)
    untried = list(itertools.product(sizes or [0], repeat=MOST_TABLES))
    while True:
        totals = untried[0]
        offsets = Offsets(reading, totals, seed=0)
        try:
            tape = record(function, inputs, device, offsets)
            break
        except Exception as error:
            if not offsets.tables:
                raise _NoTable(_reason(error)) from error
            asked = offsets.totals_asked
            untried = [others for others in untried if others[:asked] != totals[:asked]]
            if not untried:
                raise
    if not any(table.rows for table in tape.tables):
        raise NotALoop("it has no segments")
    # Any use of an offset that the recorder has not recognised leaves a number in the tape.
    if _outline(tape) != _outline(record(function, inputs, device, Offsets(reading, totals, seed=1))):
        raise _UsesANumber("it computes with an offset or a length")
    return tape


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, NotALoop) else one_line(error, 160)


def _tables(tape: Tape, inputs: list[Any]) -> frozenset[int]:
    """Returns the places among the leaves of those inputs that the offsets are made of."""
    sources = {table.source for table in tape.tables}
    for step in reversed(tape.steps):
        may_fill_a_table = step.target and step.operands[0].like.dtype in INTEGERS and not step.operands[0].axes
        if may_fill_a_table or not sources.isdisjoint(step.results):
            sources.update(step.operands)
    places = [place for place, leaf in enumerate(pytree.tree_leaves(inputs)) if isinstance(leaf, torch.Tensor)]
    return frozenset(place for place, given in zip(places, tape.inputs, strict=True) if given in sources)


def _replayed(tape: Tape, inputs: list[Any], target: Target, updates: bool, confirm: Confirm) -> Program:
    masks = masks_in(tape)

    def in_one_pass(*given: Any) -> Any:
        return Replay(tape, masks, _tensors_in(given))()

    def on_real_inputs(*given: Any) -> Any:
        floats = {place for place, like in enumerate(inputs) if type(like) is Varying}
        as_tensor = functools.partial(torch.tensor, dtype=torch.float64, device=target.device)
        return in_one_pass(*(as_tensor(one) if place in floats else one for place, one in enumerate(given)))

    program = trace.trace(in_one_pass, inputs, target, updates=updates, varying=False)
    if program.graph is None:
        raise NotALoop(program.untraced_because)
    call_kernels_directly(program, kernel_call)
    calls = [node for node in program.nodes if node.target in (ATTENTION, SUMS)]
    if not all(covers(value(rows)) for call in calls for rows in call.all_input_nodes if value(rows).ndim == 3):
        raise NotALoop("the kernels do not cover its heads")
    totals = frozenset(table.rows for table in tape.tables if table.rows)
    if not all(confirm([RaggedGuess(on_real_inputs, _tables(tape, inputs), totals=totals)])):
        raise NotALoop("its loop as one pass is not confirmed on other lengths")
    return program


def trace_with_segments(
    function: Callable[..., Any], inputs: list[Any], target: Target, *, updates: bool, confirm: Confirm
) -> Program:
    """Returns a program without a graph, which says why, if the segments cannot be joined."""
    reasons = []
    readings = list(Reading)
    while readings:
        reading = readings.pop(0)
        try:
            with trace.quiet():
                tape = _tape(function, inputs, target.device, reading)
            return _replayed(tape, inputs, target, updates, confirm)
        except Exception as error:  # the reference's own code has run on made-up numbers
            reasons.append(_reason(error))
            if isinstance(error, _NoTable):
                break
            if isinstance(error, _UsesANumber):
                readings = [other for other in readings if not other.has_the_first_offset]
    return Program(target, None, reasons[0])
