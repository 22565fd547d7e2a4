"""Finds the write of one token's keys or values into the cache that attention then reads."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, is_size, is_tensor, operation, tensor_argument, updated, value
from kernelarc.compiler.patterns import constants
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import tuned

_LENGTH = 2  # the axis, in [batch, heads, length, size]


class CacheWrite(NamedTuple):
    version: Node  # of the cache, after the write
    order: list[int]  # in which attention takes the cache's axes
    new: Node  # it is broadcast against the cache
    position: Node | None  # None: the cache is a full window, whose rows move one place towards the start

    @property
    def call(self) -> Node:
        return tensor_argument(self.version, 1)

    def cache(self, program: Program) -> Node:
        """Returns the cache before the write, as attention takes it."""
        return program.permuted(tensor_argument(self.version, 0), self.order)

    def heads(self, program: Program) -> Node:
        """Returns what is written, as [batch, heads, 1, size]."""
        shape = list(value(self.version).shape)
        shape[self.order[_LENGTH]] = 1
        is_whole = list(map(tuned, value(self.new).shape)) == list(map(tuned, shape))
        return program.permuted(
            self.new if is_whole else program.call(aten.expand.default, self.new, shape), self.order
        )


def _unsliced(node: Node) -> Node:
    """With symbolic sizes, a trace keeps the slices that take everything."""
    while operation(node) == "slice" and value(node).shape == value(tensor_argument(node, 0)).shape:
        node = tensor_argument(node, 0)
    return node


def _before_unsqueezing(squeeze: Node) -> Node | None:
    source = _unsliced(tensor_argument(squeeze, 0))
    if operation(source) != "unsqueeze" or value(source).ndim != 5:
        return None
    return tensor_argument(source, 0) if argument(source, "dim") % 5 == argument(squeeze, "dim") % 5 else None


def _before_permutations(node: Node) -> tuple[Node, list[int]]:
    order = [0, 1, 2, 3]
    while True:
        node = _unsliced(node)
        if node.target is aten.permute.default:
            order = [argument(node, "dims")[axis] % 4 for axis in order]
            node = tensor_argument(node, 0)
        elif node.target is aten.squeeze.dim and (source := _before_unsqueezing(node)):
            node = source
        else:
            return node, order


def _is_one_position(index: Any) -> bool:
    return is_tensor(index) and value(index).shape == (1,) and value(index).dtype in (torch.int32, torch.int64)


def _put_index(call: Node, axis: int) -> Node | None:
    """Returns the one position along that axis at which an `index_put` writes."""
    indices = list(argument(call, "indices"))
    if argument(call, "accumulate") or [index is None for index in indices[: axis + 1]] != [True] * axis + [False]:
        return None
    return indices[axis] if _is_one_position(indices[axis]) and not any(indices[axis + 1 :]) else None


def _after_joining(joined: Node, cache: Node, axis: int) -> Node | None:
    """Returns the `new` of `cat([cache[1:], new])` along that axis."""
    if argument(joined, "dim") % 4 != axis or len(argument(joined, "tensors")) != 2:
        return None
    kept, new = argument(joined, "tensors")
    kept = _unsliced(kept)
    if operation(kept) != "slice" or _unsliced(tensor_argument(kept, 0)) is not cache:
        return None
    drops_first = argument(kept, "dim") % 4 == axis and argument(kept, "start") == argument(kept, "step") == 1
    is_one_row = value(new).shape[axis] == 1 and value(joined).shape == value(cache).shape
    return new if drops_first and is_one_row else None


def _after_rolling(put: Node, cache: Node, axis: int) -> Node | None:
    """Returns the `new` of `rolled = cache.roll(-1); rolled[[-1]] = new` along that axis."""
    rolled = _unsliced(tensor_argument(put, 0))
    if operation(rolled) != "roll" or rolled.args[0] is not cache or list(argument(rolled, "shifts")) != [-1]:
        return None
    index = _put_index(put, axis)
    if index is None or list(argument(rolled, "dims")) not in ([axis], [axis - 4]):
        return None
    calls = constants.ancestors(index)
    if calls is None or any(map(is_size, calls)):
        return None
    return tensor_argument(put, 2) if constants.evaluate(index, {}).item() == -1 else None


def write_before(cache: Node) -> CacheWrite | None:
    """Returns the write that made this version of a [batch, heads, length, size] cache, if it adds one token."""
    version, order = _before_permutations(cache)
    if version.target is not updated or order[3] != 3:
        return None
    previous = tensor_argument(version, 0)
    call = tensor_argument(version, 1)
    if not operation(call) or _unsliced(tensor_argument(call, 0)) is not previous or len(call.users) > 1:
        return None
    axis = order[_LENGTH]
    new = None
    position = None
    if call.target is aten.index_copy_.default and argument(call, "dim") % 4 == axis:
        position = argument(call, "index")
        new = argument(call, "source") if _is_one_position(position) else None
    elif call.target is aten.index_put_.default and (position := _put_index(call, axis)):
        new = argument(call, "values")
    elif call.target is aten.copy_.default and operation(call.args[1]) == "cat":
        new = _after_joining(tensor_argument(call, 1), previous, axis)
    elif call.target is aten.copy_.default and operation(call.args[1]) == "index_put":
        new = _after_rolling(tensor_argument(call, 1), previous, axis)
    if new is None or value(new).dtype != value(version).dtype or not 1 <= value(new).ndim <= 4:
        return None
    return CacheWrite(version, order, new, position)
