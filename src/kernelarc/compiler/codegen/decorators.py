"""The decorators with which a plan has Inductor compile a function, or has it captured as a CUDA graph."""

from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from kernelarc.compiler.codegen.inputs import state_in
from kernelarc.compiler.effects import aliased_operands, written_by
from kernelarc.compiler.ir import MOVING, is_tensor
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule import segments
from kernelarc.runtime.inductor.persistent_reduction import WHOLE_ROWS

JIT = "runtime.inductor.jit"
AHEAD = "runtime.inductor.aoti"


class Decorator(NamedTuple):
    source: str  # without the "@"
    module: str  # of the bundle
    is_dynamo: bool = False  # which keeps only a few variants of one function


def capturing(program: Program, parameters: Sequence[str]) -> str:
    """Returns the decorator for a traced program. It names the state, so that a capture need not copy the weights."""
    if program.state and not program.reshapes:
        return f"graphed_with_state(lambda {', '.join(parameters)}: {state_in(program, parameters)})"
    return program.capturer


def compile_settings(program: Program) -> str:
    """Returns the arguments for `torch.compile`."""
    own = {name: on for name, on in (program.compile_options or {}).items() if name != WHOLE_ROWS}
    options = ", mutates=True" if program.updates_inputs else ""
    if program.is_stock:
        options = ", stock=True"
    if own:
        options += f", options={own!r}"
    if program.is_bucketed:  # a traced plan marks the axes that move
        return f"dynamic={program.graph is None or None}{options}"
    return f"dynamic={None if program.varies_on_the_host else False}{options}"


def _writes_to_a_parameter(run: list[Node]) -> bool:
    """Writes to its own temporaries are right however its parameters overlap."""
    borrowed = set(segments.reads(run))
    for node in run:
        if not borrowed.isdisjoint(aliased_operands(node)):
            borrowed.add(node)
    return any(target in borrowed for node in run for target in written_by(node))


def compiling(program: Program, run: list[Node], parameters: list[Node], writes: bool) -> Decorator:
    """Returns that of a function which makes the calls of `run`. `writes` is whether the program updates any tensor."""
    values = segments.reads(run)
    takes_only_tensors = values and all(map(is_tensor, values + segments.results(run)))  # a number would be baked in
    moving = {at: node.meta[MOVING] for at, node in enumerate(parameters) if node.meta.get(MOVING)}
    options = [f"options={program.compile_options!r}"] if program.compile_options else []
    if program.is_ahead and takes_only_tensors:
        arguments = [str(moving)] if moving else []
        if writes or program.updates_inputs:
            arguments.append("mutates=True")
        return Decorator(f"compiled_ahead({', '.join(arguments + options)})", AHEAD)
    is_direct = program.is_direct or WHOLE_ROWS in (program.compile_options or {})
    is_warmed_up = program.is_bucketed and not program.has_guards
    if is_direct and takes_only_tensors and not is_warmed_up:
        arguments = ["direct=True", f"moving={moving}"] if program.has_guards else ["direct=True"]
        if program.updates_inputs or _writes_to_a_parameter(run):
            arguments.append("mutates=True")
        return Decorator(f"compiled({', '.join(arguments + options)})", JIT)
    if not is_warmed_up:
        return Decorator(f"compiled({compile_settings(program)})", JIT, is_dynamo=True)
    # A warm-up makes no backward pass, which therefore compiles when it first runs.
    warm_up = "WarmUp()" if program.is_backward else "WARM_UP"
    return Decorator(f"compiled(moving={moving}, warm_up={warm_up}, {compile_settings(program)})", JIT, is_dynamo=True)
