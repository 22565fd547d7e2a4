"""What a plan returns shares memory as the reference's results do, and is laid out as they are."""

import collections
import operator
from collections.abc import Sequence

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from kernelarc.compiler.effects import owners_of
from kernelarc.compiler.ir import (
    RETURNED_VIEW,
    STATE,
    STORAGE,
    Kernel,
    Untraceable,
    aten,
    is_tensor,
    memory_order,
    operation,
    returned_nodes,
    value,
)
from kernelarc.compiler.program import Program, in_order


def _seen_results(program: Program) -> list[Node]:
    results = returned_nodes(program.output)
    return results[: len(results) - program.saved_outputs]


def _ancestry(node: Node) -> list[Node]:
    """The calls that lead to a tensor from the one that made its memory, which comes first."""
    line = [node]
    while True:
        last = line[-1]
        if last.target is operator.getitem:
            last = last.all_input_nodes[0]
        parents = [one for one in last.all_input_nodes if one.meta.get(STORAGE) == node.meta[STORAGE]]
        if not parents:
            return line[::-1]
        line += [parents[0]] if last is line[-1] else [last, parents[0]]


def _is_input(node: Node) -> bool:
    return node.op == "placeholder" or bool(node.meta.get(STATE))


def _common_base(lines: Sequence[list[Node]]) -> Node:
    """An input, or else the last dense tensor that all the lines go through."""
    root = lines[0][0]
    if _is_input(root):
        return root
    shared = set(lines[0]).intersection(*lines)
    dense = [node for node in lines[0] if node in shared and is_tensor(node) and memory_order(value(node)) is not None]
    if not dense:
        raise Untraceable("its results share memory that is not one dense tensor")
    return dense[-1]


def set_views_apart(program: Program) -> None:
    """Makes results that share memory, with an input or with each other, views that are taken at the very end.

    No move rewrites those views and no compiler gets them, so they share memory whatever runs before.
    """
    output = program.output
    groups: dict[int, list[Node]] = collections.defaultdict(list)
    for node in dict.fromkeys(_seen_results(program)):
        groups[node.meta[STORAGE]].append(node)
    known = set(program.nodes)
    views: dict[Node, Node] = {}
    for group in groups.values():
        lines = list(map(_ancestry, group))
        if len(group) > 1 or _is_input(lines[0][0]):
            with program.before(output):
                views |= _taken_again(program, lines)
    for node in set(program.nodes) - known:
        node.meta[RETURNED_VIEW] = True
    output.args = map_arg(output.args, lambda node: views.get(node, node))


def _taken_again(program: Program, lines: Sequence[list[Node]]) -> dict[Node, Node]:
    base = _common_base(lines)
    again = {base: base}
    if not _is_input(base):
        whole = program.call(aten.alias.default, base)  # no move looks through this
        again[base] = in_order(program, whole, memory_order(value(base)) or ())
    graph: Graph = base.graph
    for line in lines:
        for node in line[line.index(base) + 1 :]:
            if node not in again:
                again[node] = graph.node_copy(node, lambda operand: again.get(operand, operand))
    return {line[-1]: again[line[-1]] for line in lines}


def note_layouts(program: Program) -> None:
    results = [value(node) for node in returned_nodes(program.output)]
    program.contiguous_outputs = tuple(result.is_contiguous() for result in results)
    orders = {at: memory_order(result) for at, result in enumerate(results) if not result.is_contiguous()}
    program.permuted_outputs = {at: order for at, order in orders.items() if order is not None}


def _needing_copies(program: Program) -> set[Node]:
    """The results, or bases of returned views, that may now share memory with a constant or with each other."""
    nodes = program.nodes
    owners = owners_of(nodes)
    taken = {node for node in nodes if node.meta.get("hoisted")}
    # Autograd could not save a constant that was first made in inference mode.
    found = {node for node in returned_nodes(nodes[-1]) if owners[node] & taken and not node.meta.get(RETURNED_VIEW)}
    for node in dict.fromkeys(map(_base_of, _seen_results(program))):
        made = {owner for owner in owners[node] if owner.op != "placeholder"}
        if made & taken:
            found.add(node)
        else:
            taken |= made
    return found


def _base_of(node: Node) -> Node:
    """The first of the returned views that lead to it."""
    while node.meta.get(RETURNED_VIEW) and node.all_input_nodes[0].meta.get(RETURNED_VIEW):
        node = node.all_input_nodes[0]
    return node


def endings(program: Program) -> dict[Node, str]:
    """The calls to append to each result, so that the caller owns it and finds it laid out as the reference's."""
    copied = _needing_copies(program)
    found = {}
    for at, node in enumerate(_seen_results(program)):
        if node.op == "placeholder" or node.meta.get(RETURNED_VIEW) or node in found:
            continue
        dense = ".clone(memory_format=torch.contiguous_format)" if node in copied else ".contiguous()"
        if order := program.permuted_outputs.get(at):
            back = tuple(map(order.index, range(len(order))))
            found[node] = f".permute{order}{dense}.permute{back}"
        elif node in copied or (program.contiguous_outputs[at] and not _is_gemm(node)):
            found[node] = dense
    saved = [node for node in copied if node not in found and not node.meta.get(RETURNED_VIEW)]
    return found | dict.fromkeys(saved, ".clone()")


def _is_gemm(node: Node) -> bool:
    """These always return a new, contiguous tensor."""
    name = node.target.name if isinstance(node.target, Kernel) else operation(node)
    return name in ("matmul", "linear", "convolve")


def with_own_bases(program: Program) -> Program:
    """Itself, or a copy in which returned views are taken of a clone, where their base is not theirs alone."""
    if not any(node.meta.get(RETURNED_VIEW) for node in _needing_copies(program)):
        return program
    program = program.copy()
    for node in _needing_copies(program):
        if node.meta.get(RETURNED_VIEW):
            base = node.all_input_nodes[0]
            with program.before(node):
                clone = program.call(aten.clone.default, base)
            clone.meta[RETURNED_VIEW] = True
            node.replace_input_with(base, clone)
    return program
