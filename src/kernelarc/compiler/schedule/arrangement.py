"""Orders a program for a compiler that cannot see into its kernels: few runs between them, which return no views."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

from torch.fx import Graph, Node

from kernelarc.compiler.ir import RETURNED_VIEW, Program, operation, tensor_argument, value
from kernelarc.compiler.schedule import segments

_Test = Callable[[Node], bool]
_VIEWS = {"permute", "narrow", "slice", "select", "expand", "squeeze", "unsqueeze", "unflatten"}
_VIEWS |= {"chunk", "split", "split_with_sizes", "unbind"}


def arranged(program: Program, is_opaque: _Test = segments.is_opaque) -> Program:
    """Each view is made again where it is used. A compiled function is slow to return one, and a library copies it."""
    calls = segments.body(program)
    returned_views = [node for node in calls if node.meta.get(RETURNED_VIEW)]
    computed = [node for node in calls if not node.meta.get(RETURNED_VIEW)]
    if program.mutates or not any(map(is_opaque, computed)):
        return program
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

    for group in _gathered([node for node in computed if not is_view(node)], is_opaque):
        views = between_runs if is_opaque(group[0]) else {}
        for node in group:
            made[node] = copy(node, views)
    for node in returned_views:
        made[node] = copy(node, between_runs)
    copy(program.nodes[-1], between_runs)
    return dataclasses.replace(program, graph=graph)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(tensor_argument(node, 0))
    if operation(node) not in ("reshape", "flatten"):
        return operation(node) in _VIEWS
    try:
        value(tensor_argument(node, 0)).view(value(node).shape)
    except RuntimeError:  # it copies, and the compiler can fuse that
        return False
    return True


def _sources(node: Node) -> Iterator[Node]:
    for operand in node.all_input_nodes:
        yield from _sources(operand) if is_view(operand) else [operand]


def _gathered(calls: Sequence[Node], is_opaque: _Test) -> list[list[Node]]:
    """Runs and groups of kernels, in turn. Two runs become one unless a kernel leads from the first to the second."""
    groups: list[list[Node]] = []
    for opaque, grouped in itertools.groupby(calls, is_opaque):
        following = [later := list(grouped)]
        if not opaque and len(groups) > 1 and is_opaque(groups[-1][0]):
            earlier, kernels = groups[-2:]
            needed = _needed(kernels, later)
            if set(earlier).isdisjoint(source for node in needed for source in _sources(node)):
                del groups[-2:]
                following = [needed, earlier + later, [node for node in kernels if node not in needed]]
        for group in filter(None, following):
            if groups and is_opaque(groups[-1][0]) == is_opaque(group[0]):
                groups[-1] += group
            else:
                groups.append(group)
    return groups


def _needed(kernels: Sequence[Node], run: Sequence[Node]) -> list[Node]:
    wanted = {source for node in run for source in _sources(node)}
    for node in reversed(kernels):
        if node in wanted:
            wanted.update(_sources(node))
    return [node for node in kernels if node in wanted]
