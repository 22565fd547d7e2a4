"""The calls of a bucket that look the same at every size, as a decoding step's do before and after its attention."""

import dataclasses
import itertools

from torch.fx import Graph, Node

from kernelarc.compiler.effects import owners_of, written_by
from kernelarc.compiler.ir import RETURNED_VIEW, VARIES, is_tensor, size_expression
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule import segments
from kernelarc.compiler.schedule.arrangement import arranged, is_view
from kernelarc.compiler.schedule.write_back import written_back
from kernelarc.runtime.torch_compat.core import pytree

_FEWEST_CALLS = 3  # fewer are launched as quickly as a graph


def seeing_the_size(program: Program) -> set[Node]:
    """The calls with an operand that differs from size to size, or that is a view of such a one."""
    found: set[Node] = set()
    for node in program.nodes:
        for operand in node.all_input_nodes:
            passes_it_on = operand in found and (not is_tensor(operand) or is_view(operand))
            if passes_it_on or operand.target is size_expression or operand.meta.get(VARIES):
                found.add(node)
    return found


def _touching_writes(program: Program) -> set[Node]:
    """The calls on memory that is written to. A graph would work on a copy of it."""
    owners = owners_of(program.nodes)
    written = {owner for node in program.nodes for target in written_by(node) for owner in owners[target]}
    shared = {node for node in program.nodes if not written.isdisjoint(owners[node])}
    return shared | {user for node in shared for user in node.users}


def _outside(program: Program) -> set[Node]:
    return seeing_the_size(program) | _touching_writes(program)


def with_fixed_runs(program: Program) -> tuple[Program, list[list[Node]]]:
    """Those that are worth a CUDA graph, in a copy whose order keeps them together."""
    program = written_back(arranged(program, _outside(program).__contains__))
    outside = _outside(program)

    def stays_outside(node: Node) -> bool:
        return node in outside or any(map(node.meta.get, (segments.BETWEEN_RUNS, RETURNED_VIEW)))

    groups = itertools.groupby(segments.body(program), stays_outside)
    return program, [run for is_between, group in groups if not is_between and _is_worthy(run := list(group))]


def _is_worthy(run: list[Node]) -> bool:
    reads = segments.reads(run)
    results = segments.results(run)
    is_long = sum(not is_view(node) for node in run) >= _FEWEST_CALLS
    return bool(is_long and reads and all(map(is_tensor, reads + results)))


def as_program(whole: Program, run: list[Node]) -> Program:
    """Of one size. It takes what the run reads, and returns its results."""
    graph = Graph()
    copies = dict[Node, Node]()
    for position, read in enumerate(segments.reads(run)):
        copies[read] = graph.placeholder(f"input_{position}")
        copies[read].meta = {"val": read.meta["val"], "path": (pytree.SequenceKey(position),)}
    for node in run:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = tuple(copies[node] for node in segments.results(run))
    graph.output(results if len(results) > 1 else results[0])
    return dataclasses.replace(
        whole,
        graph=graph,
        is_bucketed=False,
        updates_inputs=False,
        contiguous_outputs=(False,) * len(results),
        permuted_outputs={},
        saved_outputs=len(results),
    )
