"""Orders a program for a compiler that cannot see into its kernels: few runs between them, which return no views."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from kernelarc.compiler.ir import RETURNED_VIEW, operation, tensor_argument, value
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule import segments

_Test = Callable[[Node], bool]
_VIEWS = {"permute", "narrow", "slice", "select", "expand", "squeeze", "unsqueeze", "unflatten"}
_VIEWS |= {"chunk", "split", "split_with_sizes", "unbind"}
_LONGEST_CHAIN = 16  # of views that are made again


class _Group(NamedTuple):
    is_opaque: bool
    nodes: dict[Node, None]  # in order


def arranged(program: Program, is_opaque: _Test | None = None) -> Program:
    """Each view is made again where it is used. A compiled function is slow to return one, and a library copies it."""
    is_opaque = is_opaque or segments.opaque_in(program)
    calls = segments.body(program)
    returned_views = [node for node in calls if node.meta.get(RETURNED_VIEW)]
    computed = [node for node in calls if not node.meta.get(RETURNED_VIEW)]
    if not any(map(is_opaque, computed)):
        return program
    remade = _remade_views(computed)
    graph = Graph()
    given = set(program.nodes[:-1]) - set(calls)
    made = dict[Node, Node]()
    for node in filter(given.__contains__, program.nodes):
        made[node] = graph.node_copy(node, made.__getitem__)
    between_runs: dict[Node, Node] = {}

    def copy(node: Node, views: dict[Node, Node]) -> Node:
        def operand(source: Node) -> Node:
            if source not in made and source not in views:
                views[source] = copy(source, views)
                views[source].meta[segments.BETWEEN_RUNS] = views is between_runs
            return made.get(source) or views[source]

        return graph.node_copy(node, operand)

    for group in _gathered([node for node in computed if node not in remade], remade, is_opaque):
        views = between_runs if is_opaque(group[0]) else {}
        for node in group:
            made[node] = copy(node, views)
    for node in returned_views:
        made[node] = copy(node, between_runs)
    copy(program.output, between_runs)
    return dataclasses.replace(program, graph=graph)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(tensor_argument(node, 0))
    if operation(node) not in ("reshape", "flatten"):
        return operation(node) in _VIEWS
    try:
        value(tensor_argument(node, 0)).view(value(node).shape)
    except (RuntimeError, ValueError):  # it copies, and the compiler can fuse that
        return False
    return True


def _remade_views(calls: Sequence[Node]) -> set[Node]:
    """All but one in so many of a long chain. Else each use would repeat the whole chain."""
    depths: dict[Node, int] = {}
    for node in filter(is_view, calls):
        source = tensor_argument(node, 0)
        depth = depths.get(source, 0) + 1
        is_piece = node.target is operator.getitem  # it stays with the call that cut it
        if (is_piece and source in depths) or (not is_piece and depth <= _LONGEST_CHAIN):
            depths[node] = depth
    return set(depths)


def _sources(nodes: Iterable[Node], remade: set[Node]) -> Iterator[Node]:
    for node in nodes:
        for operand in node.all_input_nodes:
            yield from _sources([operand], remade) if operand in remade else [operand]


def _gathered(calls: Sequence[Node], remade: set[Node], is_opaque: _Test) -> list[list[Node]]:
    """Runs and groups of kernels, in turn. Two runs become one unless a kernel leads from the first to the second."""
    groups: list[_Group] = []

    def append(opaque: bool, nodes: dict[Node, None]) -> None:
        if groups and groups[-1].is_opaque == opaque:
            groups[-1].nodes.update(nodes)
        elif nodes:
            groups.append(_Group(opaque, nodes))

    for opaque, grouped in itertools.groupby(calls, is_opaque):
        later = dict.fromkeys(grouped)
        if opaque or len(groups) < 2 or not groups[-1].is_opaque:
            append(opaque, later)
            continue
        earlier = groups[-2].nodes
        kernels = groups[-1].nodes
        needed = _needed(kernels, later, remade)
        if any(source in earlier for source in _sources(needed, remade)):
            append(opaque, later)
            continue
        del groups[-2:]
        for node in needed:
            del kernels[node]
        earlier.update(later)
        append(True, dict.fromkeys(needed))
        append(False, earlier)
        append(True, kernels)
    return [list(group.nodes) for group in groups]


def _needed(kernels: Container[Node], run: Iterable[Node], remade: set[Node]) -> list[Node]:
    found: set[Node] = set()
    while run := {source for source in _sources(run, remade) if source in kernels and source not in found}:
        found.update(run)
    return sorted(found)
