"""The calls of a bucket that look the same at every size, as a decoding step's do before and after its attention."""

import dataclasses
import itertools

from torch.fx import Graph, Node

from kernelarc.compiler.ir import RETURNED_VIEW, Program, is_tensor, size_expression
from kernelarc.compiler.schedule import segments
from kernelarc.compiler.schedule.arrangement import arranged, is_view
from kernelarc.runtime.torch_compat.core import pytree

VARIES = "varies"  # in the `meta` of a node whose shape or strides do
_FEWEST_CALLS = 3  # fewer are launched as quickly as a graph


def sees_the_size(node: Node) -> bool:
    return any(
        operand.target is size_expression
        or operand.meta.get(VARIES)
        or ((is_view(operand) or not is_tensor(operand)) and sees_the_size(operand))
        for operand in node.all_input_nodes
    )


def with_fixed_runs(program: Program) -> tuple[Program, list[list[Node]]]:
    """Those that are worth a CUDA graph, in a copy whose order keeps them together."""
    if program.mutates or program.updates_inputs:
        return program, []
    program = arranged(program, sees_the_size)
    groups = itertools.groupby(segments.body(program), _stays_outside)
    return program, [run for is_between, group in groups if not is_between and _is_worthy(run := list(group))]


def _stays_outside(node: Node) -> bool:
    return sees_the_size(node) or any(map(node.meta.get, (segments.BETWEEN_RUNS, RETURNED_VIEW)))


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
        contiguous_outputs=(False,) * len(results),
        permuted_outputs={},
        saved_outputs=len(results),
    )
