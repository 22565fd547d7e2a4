"""Finds products of rows and their experts' weights, with the gathers, masks and gates around them."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, argument, aten, is_tensor, operation, tensor_argument, value
from kernelarc.compiler.patterns.activations import activations_ending_at
from kernelarc.kernels.moe.plain import ACTIVATIONS
from kernelarc.ops.experts import GROUPED_LINEAR, GROUPED_OUTER, SORT_BY_EXPERT

SORT = Kernel("kernels.moe.grouped_linear", "sort", SORT_BY_EXPERT)
LINEAR = Kernel("kernels.moe.grouped_linear", "linear", GROUPED_LINEAR)  # x, weights, offsets, order; keywords
OUTER = Kernel("kernels.moe.grouped_outer", "outer", GROUPED_OUTER)
_MOST_GATE_CALLS = 32


class Columns(NamedTuple):
    """Some columns of a grouped product, perhaps with zeros in some rows."""

    product: Node
    start: int
    end: int
    step: int
    masks: tuple[Node, ...]

    @property
    def is_whole(self) -> bool:
        return (self.start, self.end, self.step) == (0, value(self.product).shape[1], 1)


class Gate(NamedTuple):
    """`last` is `activation(gate) * up`."""

    last: Node
    gate: Columns
    up: Columns
    activation: str


def without_row_masks(node: Node) -> tuple[Node, tuple[Node, ...]]:
    """Returns a matrix from before some of its rows were set to zero, and the masks that name those."""
    masks: list[Node] = []
    while node.target is aten.masked_fill.Scalar and argument(node, "value") == 0 and value(node).ndim == 2:
        mask = value(argument(node, "mask"))
        if mask.ndim != 2 or mask.shape[1] != 1 or value(tensor_argument(node, 0)).shape != value(node).shape:
            break
        masks.append(argument(node, "mask"))
        node = tensor_argument(node, 0)
    return node, tuple(dict.fromkeys(masks))


def gathered_rows(node: Node) -> tuple[Node, Node] | None:
    """Returns `source` and `index`, if it is `source[index]` for a vector of integers."""
    if node.target is aten.index_select.default and argument(node, "dim") == 0:
        indices = [argument(node, "index")]
    else:
        indices = argument(node, "indices") if node.target is aten.index.Tensor else []
    if len(indices) != 1 or value(indices[0]).ndim != 1 or value(indices[0]).itemsize < 4:
        return None
    return tensor_argument(node, 0), indices[0]


def _range_of(node: Node) -> tuple[Node, range] | None:
    """Returns the matrix of which it has some columns, and those."""
    cut = tensor_argument(node, 0) if node.target is operator.getitem else node
    if operation(cut) not in ("slice", "chunk", "split", "split_with_sizes") or argument(cut, "dim") not in (1, -1):
        return None
    whole = tensor_argument(cut, 0)
    if value(whole).ndim != 2 or not isinstance(width := value(whole).shape[1], int):
        return None
    if cut is node:
        bounds = [argument(node, name) for name in ("start", "end", "step")]
        return None if any(isinstance(one, Node) for one in bounds) else (whole, range(width)[slice(*bounds)])
    index: Any = node.args[1]
    start = sum(earlier.shape[1] for earlier in value(cut)[:index])
    return whole, range(start, start + value(node).shape[1])


def _columns(node: Node) -> Columns | None:
    if node.target is aten.to.dtype and value(node).itemsize > value(tensor_argument(node, 0)).itemsize:
        node = tensor_argument(node, 0)
    node, taken = _range_of(node) or (node, None)
    product, masks = without_row_masks(node)
    if product.target != LINEAR or product.kwargs or not isinstance(width := value(product).shape[1], int):
        return None
    taken = range(width) if taken is None else taken
    # The kernels read weights quickly only along an axis whose stride is 1.
    if taken.step > 1 and value(tensor_argument(product, 1)).stride(2) != 1:
        return None
    return Columns(product, taken.start, taken.stop, taken.step, masks)


def _all_lead_to(last: Node, products: Collection[Node]) -> bool:
    """Whether nothing else needs these products."""
    seen = set(products)
    waiting = list(products)
    while waiting and len(seen) < _MOST_GATE_CALLS:
        users = [user for user in waiting.pop().users if user is not last and user not in seen]
        if any(user > last for user in users):
            return False
        seen.update(users)
        waiting += users
    return not waiting


def gate_at(node: Node, among: Collection[Node]) -> Gate | None:
    """Returns the gate that this call ends, if its two products differ only in their weights."""
    if node.target is not aten.mul.Tensor or not all(map(is_tensor, node.args)):
        return None
    first, second = tensor_argument(node, 0), tensor_argument(node, 1)
    for activated, other in ((first, second), (second, first)):
        if not (up := _columns(other)):
            continue
        dtype = value(up.product).dtype
        last = node
        if value(node).dtype != dtype:  # a wider result is all right if it is rounded at once, and has the same range
            last = next(iter(node.users), node)
            if dtype != torch.bfloat16 or len(node.users) > 1:
                continue
            if last.target is not aten.to.dtype or value(last).dtype != dtype:
                continue
        for source, name in activations_ending_at(activated, among, dtype):
            gate = _columns(source)
            if not gate or name not in ACTIVATIONS or value(source).shape != value(other).shape:
                continue
            same_rows = all(gate.product.args[at] is up.product.args[at] for at in (0, 2, 3))
            if same_rows and _all_lead_to(last, {gate.product, up.product}):
                return Gate(last, gate, up, name)
    return None
