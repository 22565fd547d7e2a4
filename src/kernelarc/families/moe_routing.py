"""The calls that route a mixture of experts, each as a kernel that knows how few experts there are."""

import operator

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, operation, returned_nodes, value
from kernelarc.compiler.patterns.grouped_products import LINEAR, SORT
from kernelarc.compiler.program import Program
from kernelarc.families import top_k

_SAME_NUMBERS = ("reshape", "flatten", "contiguous", "clone", "permute", "squeeze", "unsqueeze")
_WIDE = (torch.int32, torch.int64, torch.float32)  # enough for any expert's number


def _uncast(node: Node) -> Node:
    while node.target is aten.to.dtype and value(node).dtype in _WIDE:
        node = node.all_input_nodes[0]
    return node


def _maker(node: Node, index: int) -> Node | None:
    """Returns the call of which it is that result."""
    return node.all_input_nodes[0] if node.target is operator.getitem and node.args[1] == index else None


def _count_of_experts(keys: Node) -> int | None:
    """Of indices that a `topk` chose, which are then known to be in range."""
    keys = _uncast(keys)
    while operation(keys) in _SAME_NUMBERS:
        keys = _uncast(keys.all_input_nodes[0])
    choice = _maker(keys, 1)
    if choice is None or operation(choice) != "topk":
        return None
    count = value(choice.all_input_nodes[0]).shape[argument(choice, "dim")]
    return count if isinstance(count, int) else None


def _routing_nodes(program: Program) -> list[Node]:
    """Returns the calls on which the grouped products depend."""
    needed = {node for node in program.nodes if node.target == LINEAR}
    for node in reversed(program.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in program.nodes if node in needed]


def _is_histogram(node: Node, of: list[Node], experts: int) -> bool:
    if operation(node) != "histc" or _uncast(node.all_input_nodes[0]) not in of:
        return False
    return experts > 1 and [argument(node, name) for name in ("bins", "min", "max")] == [experts, 0, experts - 1]


def _use_sort(program: Program, node: Node, sums: list[Node]) -> None:
    """It also gives the offsets, in the place of those of the running `sums` that make them."""
    keys = node.all_input_nodes[0]
    experts = _count_of_experts(keys)
    if not experts or value(keys).ndim != 1 or argument(node, "descending"):
        return
    results = {node: 1} if operation(node) == "argsort" else {user: user.args[1] for user in node.users}
    with program.before(node):
        call = program.call(SORT, keys, experts)
        order = program.cast(program.call(operator.getitem, call, 0), torch.int64)
        offsets = program.call(operator.getitem, call, 1)
        in_order = program.call(aten.index.Tensor, keys, [order])
    counted = [_uncast(keys), *(result for result, index in results.items() if index == 0)]
    for total in sums:
        if total > node and _is_histogram(total.all_input_nodes[0], counted, experts):
            with program.before(total):
                total.replace_all_uses_with(program.cast(offsets, value(total).dtype))
    for result, index in results.items():
        result.replace_all_uses_with(order if index else in_order)


def use_sorts(program: Program) -> None:
    nodes = _routing_nodes(program)
    sums = [node for node in nodes if operation(node) == "cumsum"]
    for node in nodes:
        if operation(node) in ("sort", "argsort"):
            _use_sort(program, node, sums)


def use_top_k(program: Program) -> None:
    """Equal scores may come in another order than PyTorch's, so choices that the caller may see are left to it."""
    returned = {value(node).shape[-1] for node in returned_nodes(program.output) if top_k.has_fixed_width(node)}
    for node in _routing_nodes(program):
        if top_k.is_short_top_k(node) and argument(node, "k") not in returned:
            top_k.use_kernel(program, node)


def gather_unsorted_rows(program: Program) -> None:
    """`y[order] = rows` becomes `rows[inverse]`, which Inductor fuses with the sum that follows."""
    for node in program.nodes:
        if node.target is not aten.index_put.default or argument(node, "accumulate") or value(node).ndim != 2:
            continue
        order, *others = argument(node, "indices")
        rows = argument(node, "values")
        if others or value(order).ndim != 1 or value(rows).shape != value(node).shape or not _is_order(order):
            continue
        count = value(order).shape[0]
        if count == value(node).shape[0] and (device := node.meta.get("device")):
            with program.before(node):
                like = value(order).new_empty(count, dtype=torch.int64)
                places = program.call(aten.arange.default, count, like=like, device=device)
                inverse = program.call(aten.index_put.default, places, [order], places)
                node.replace_all_uses_with(program.call(aten.index.Tensor, rows, [inverse]))


def _is_order(node: Node) -> bool:
    node = _uncast(node)
    if maker := _maker(node, 0):
        return maker.target == SORT
    return operation(node) == "argsort" or operation(_maker(node, 1)) == "sort"
