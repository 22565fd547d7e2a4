"""A reference with long loops over time as a program, which has a kernel for each."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.scan_step import has_formula
from kernelarc.compiler.effects import may_alias
from kernelarc.compiler.frontend import length, trace
from kernelarc.compiler.frontend.batching_rules import aligned, batched, operands
from kernelarc.compiler.frontend.time_loops.periods import find_loops
from kernelarc.compiler.frontend.time_loops.replay import ALL, KEEP, LAST, MARKS, NEXT, SLICE, STATE, replay
from kernelarc.compiler.frontend.time_loops.tape import NotRolled, record
from kernelarc.compiler.ir import aten, is_tensor, tensor_argument, value
from kernelarc.compiler.passes.scan_launch import Launch, require_loadable
from kernelarc.compiler.patterns.recurrences import Recurrence
from kernelarc.compiler.patterns.recurrent_steps import Step, Unsuited, step_of
from kernelarc.compiler.patterns.turns import Turns
from kernelarc.compiler.program import Program
from kernelarc.device.target import Target
from kernelarc.runtime.torch_compat.core import pytree

_MOST_ELEMENTS = 1 << 29  # of a value in all turns
_MARK_NAMES = {name for mark in MARKS for name in (mark.__name__, mark.overloadpacket.__name__)}


def _twice(node: Node) -> Turns:
    """The one turn that was traced stands for the first and for the others."""
    return (node, node)


def _batch(program: Program, node: Node, batches: dict[Node, Node]) -> None:
    if not (batch := batched(program, node, list(map(batches.get, operands(node))))):
        raise NotRolled(f"its loop calls {node.name}")
    batches[node] = batch


def _step(found: Recurrence) -> Step:
    try:
        return step_of(found, found.calls, has_formula)
    except Unsuited:
        return step_of(found, found.cycle(), has_formula)


def _use_kernel(program: Program, nodes: list[Node], turns: int) -> None:
    """`nodes` end with the loop."""
    found = Recurrence([], ())
    batches: dict[Node, Node] = {}
    ends = [node for node in nodes if node.target in (ALL, LAST)]
    for node in nodes:
        given = operands(node)
        if node.target is SLICE:
            batches[node] = given[0]
        elif node.target is STATE:
            found.entering[_twice(node)] = _twice(node)
        elif node.target is NEXT:
            found.leaving[_twice(given[0])] = _twice(given[1])
        elif node.target in MARKS:
            continue
        elif any(found.is_carried(_twice(one)) for one in given):
            found.calls[_twice(node)] = _twice(node)
        elif any(one in batches for one in given):
            _batch(program, node, batches)
    step = _step(found)
    require_loadable(program, step)
    rest = [key[0] for key in found.calls if key not in step.calls]
    read = {one for node in (*rest, *ends) if node.target is not LAST for one in operands(node)}
    last = {tensor_argument(node, 0) for node in ends if node.target is LAST} - read
    outputs, kept = ([key for key in step.axes if key[0] in among] for among in (read, last))
    launch = Launch(program, found, step, {_twice(node): batch for node, batch in batches.items()})
    results = dict(zip([key[0] for key in kept + outputs], launch.call(turns, kept, outputs), strict=True))
    batches |= {key[0]: results[key[0]] for key in outputs}
    for node in rest:
        _batch(program, node, batches)
    for end in ends:
        source = tensor_argument(end, 0)
        if end.target is ALL:
            batch = aligned(program, batches[source], value(end).ndim - 1) if source in batches else source
            is_whole = value(batch).shape == value(end).shape
            end.replace_all_uses_with(batch if is_whole else program.call(aten.expand.default, batch, end.args[1]))
        elif source in batches:
            row = program.call(aten.select.int, batches[source], 0, -1)
            end.replace_all_uses_with(program.call(aten.clone.default, row))
        else:
            end.replace_all_uses_with(results.get(source, source))
    for state, _ in found.entering:
        state.replace_all_uses_with(tensor_argument(state, 0))


def _use_kernels(program: Program) -> None:
    nodes: list[Node] = []
    traced = set(program.nodes)
    for node in program.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random:
            raise NotRolled("it draws random numbers")
        nodes.append(node)
        if node.target is KEEP and node.args[1]:
            with program.before(node):
                _use_kernel(program, nodes, int(str(node.args[1])))
            nodes = []
    for node in [node for node in program.nodes if node.target is KEEP]:
        node.graph.erase_node(node)
    program.prune()
    if any(node.target in MARKS for node in program.nodes):
        raise NotRolled("something of a turn is left")
    made = [node for node in program.nodes if node not in traced and is_tensor(node) and not may_alias(node)]
    if any(value(node).numel() > _MOST_ELEMENTS for node in made):
        raise NotRolled("its loop saves memory")


def _rolled(function: Callable[..., Any], inputs: list[Any], target: Target, **options: Any) -> Program | None:
    try:
        with trace.quiet():
            tape = record(function, inputs, target.device)
        loops = find_loops(tape)
        if not loops or not _MARK_NAMES.isdisjoint(call.name for call in tape.calls):
            return None

        def with_single_turns(*given: Any) -> Any:
            return replay(tape, loops, [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, torch.Tensor)])

        program = trace.trace(with_single_turns, inputs, target, joins_loops=False, **options)
        _use_kernels(program)
    except Exception:  # whatever the reason, a trace of all turns may still succeed
        return None
    return None if program.graph is None else program


def trace_rolled(function: Callable[..., Any], inputs: list[Any], target: Target, **options: Any) -> Program:
    """As `trace`, but a long loop over time is traced for one turn if its kernel runs on the target."""
    may_roll = target.has_bf16_cores and not (options.get("sizes") or options.get("varying"))
    try:
        return trace.trace(function, inputs, target, stops_at_recurrences=may_roll, **options)
    except length.LongRecurrence:
        return _rolled(function, inputs, target, **options) or trace.trace(function, inputs, target, **options)
