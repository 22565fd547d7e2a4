"""Finds attention's backward pass, written out: all that is computed on [queries, keys] around a softmax's gradient.

Only that gradient is recognised. The calls around it are taken as they stand, so their spelling does not matter.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.effects import is_mutation, is_unknown
from kernelarc.compiler.ir import aten, operation, tensor_argument, value
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.patterns.score_bands import as_arithmetic
from kernelarc.compiler.patterns.score_tiles import (
    STATISTICS,
    Operand,
    Tile,
    is_cast,
    is_transposition,
    read_operand,
    steps_of,
    swept_by,
)
from kernelarc.compiler.patterns.tile_steps import (
    as_row_sum,
    as_tile,
    is_free,
    is_row_sum,
    is_step,
    is_view,
    step_on_a_mask,
)
from kernelarc.compiler.program import Program

_LARGEST_HEAD = 256
_SHORTEST_SIDE = 16  # of the scores. A shorter one wastes the tensor cores
_MOST_CALLS = 128
_SUBTRACTIONS = ("sub", "_softmax_backward_data")


@dataclass
class Backward:
    count: int  # of its matrices
    shape: tuple[int, int]  # queries and keys
    members: dict[Node, bool] = field(default_factory=dict)  # its tensors of that shape, and whether each is transposed
    results: dict[Node, Tile] = field(default_factory=dict)  # what other calls read
    transposed: set[Node] = field(default_factory=set)  # the results that are the transposes of their tiles

    def fits(self, node: Node, is_transposed: bool) -> bool:
        found = node.meta.get("val")
        if not isinstance(found, torch.Tensor) or found.ndim < 3:
            return False
        shape = self.shape[::-1] if is_transposed else self.shape
        return found.shape[-2:] == shape and math.prod(found.shape[:-2]) == self.count

    def square_loads(self) -> list[Tile]:
        """Returns the tiles that it reads from [queries, keys] tensors."""
        steps = steps_of(map(swept_by, self.results.values()))
        return [step for step in steps if step.step == "load" and step.arguments[0].shape == self.shape]

    def sources(self) -> dict[Node, set[Tile]]:
        """Returns the results from which each call among them is computed."""
        found: dict[Node, set[Tile]] = {}
        for node in calls_between(min(self.results), max(self.results)):
            before = [found.get(operand, set()) for operand in node.all_input_nodes]
            found[node] = {self.results[node]} if node in self.results else set[Tile]().union(*before)
        return found


def _batch(node: Node) -> tuple[int, ...]:
    return tuple(value(node).shape[:-2])


def _is_matmul(node: Node) -> bool:
    if node.target is not aten.matmul.default or not is_free(node) or value(node).dtype not in DTYPES:
        return False
    return all(value(one).ndim >= 2 and value(one).dtype == value(node).dtype for one in node.all_input_nodes)


def _is_product(node: Node) -> bool:
    """Whether it could be the scores, or the gradient of the weights."""
    if not _is_matmul(node) or any(value(one).ndim < 3 for one in node.all_input_nodes):
        return False
    has_heads = 0 < value(tensor_argument(node, 0)).shape[-1] <= _LARGEST_HEAD
    return has_heads and value(node).numel() > 0 and min(value(node).shape[-2:]) >= _SHORTEST_SIDE


def _neighbours(found: Backward, node: Node) -> Iterator[tuple[Node, bool]]:
    is_transposed = found.members[node]
    if is_view(node) or is_step(node, is_transposed):
        yield from ((source, is_transposed != is_transposition(node)) for source in node.all_input_nodes)
    for user in node.users:
        if is_view(user) or is_step(user, is_transposed):
            yield user, is_transposed != is_transposition(user)


def _grow(found: Backward, seed: Node, is_transposed: bool) -> bool:
    """Adds all that steps connect to `seed`. False if that is too much, or adds a tensor to its own transpose."""
    waiting = [(seed, is_transposed)]
    while waiting and len(found.members) <= _MOST_CALLS:
        node, is_transposed = waiting.pop()
        if not found.fits(node, is_transposed):
            continue
        if node not in found.members:
            found.members[node] = is_transposed
            waiting += _neighbours(found, node)
        elif found.members[node] != is_transposed:
            return False
    return not waiting


class _Reader:
    """Reads a region's calls as tiles, in the graph's order."""

    def __init__(self, found: Backward) -> None:
        self.found = found
        self.tiles: dict[Node, Tile] = {}
        self.sums: dict[Node, Tile] = {}  # row sums, and what casts and reshapes make of them
        self.readers: set[Node] = set()  # the calls that need no tensor of the region in memory
        self._load = functools.cache(self._new_load)

    def _new_load(self, operand: Operand, dtype: torch.dtype) -> Tile:
        constant = as_arithmetic(operand, self.found.shape)
        if constant is None:
            return Tile("load", (operand,), dtype)
        return constant if constant.dtype == dtype else Tile("cast", (constant,), dtype)

    def _operand(self, user: Node, is_transposed: bool, item: Any) -> Any:
        if not isinstance(item, Node):
            return item
        if item in self.tiles:
            return self.tiles[item]
        column = (1, self.found.shape[0]) if is_transposed else (self.found.shape[0], 1)
        if item in self.sums and value(item).shape == (*_batch(user), *column):
            return self.sums[item]
        operand = read_operand(item, _batch(user), is_transposed)
        if operand.shape == self.found.shape and item is not user and (step := step_on_a_mask(operand.node)):
            mask = read_operand(tensor_argument(operand.node, 0), operand.batch, operand.is_transposed)
            return Tile(step, (self._load(mask, torch.bool),), value(item).dtype)
        return self._load(operand, value(item).dtype)

    def _member(self, node: Node) -> Tile:
        members = self.found.members
        read = functools.partial(self._operand, node, members[node])
        if is_view(node):
            self.readers.add(node)
            return self.tiles[tensor_argument(node, 0)]
        if is_step(node, members[node]):
            self.readers.add(node)
            return as_tile(node, read)
        if _is_product(node) and members.keys().isdisjoint(node.all_input_nodes):
            left = read_operand(tensor_argument(node, 0), _batch(node), False)
            right = read_operand(tensor_argument(node, 1), _batch(node), True)
            return Tile("product", (right, left) if members[node] else (left, right), value(node).dtype)
        return read(node)  # type: ignore[no-any-return]

    def _follow_sum(self, node: Node, tile: Tile) -> None:
        self.sums[node] = tile
        for user in filter(is_free, node.users):
            if operation(user) in ("unsqueeze", "reshape"):
                self._follow_sum(user, tile)
            elif is_cast(user) and value(user).dtype in DTYPES:
                self._follow_sum(user, Tile("cast", (tile,), value(user).dtype))

    def _matmul(self, node: Node) -> None:
        left, right = (tensor_argument(node, index) for index in range(2))
        is_turned = right in self.found.members  # then its transpose has the tile on the left
        member, other = (right, left) if is_turned else (left, right)
        factor = read_operand(other, _batch(node), is_turned)
        has_heads = 0 < factor.shape[1] <= _LARGEST_HEAD
        if other in self.found.members or not has_heads or math.prod(_batch(node)) != self.found.count:
            return
        step = "transposed_matmul" if self.found.members[member] != is_turned else "matmul"
        self.found.results[node] = Tile(step, (self.tiles[member], factor), value(node).dtype)
        self.readers.add(node)
        if is_turned:
            self.found.transposed.add(node)

    def read(self) -> None:
        members = self.found.members
        for node in sorted({*members, *(user for member in members for user in member.users)}):
            if node in members:
                self.tiles[node] = self._member(node)
            inside = [operand for operand in node.all_input_nodes if operand in members]
            if inside and _is_matmul(node):
                self._matmul(node)
            elif inside and inside == node.all_input_nodes and is_row_sum(node, members[inside[0]]):
                self.found.results[node] = as_row_sum(node, self.tiles.__getitem__)
                self.readers.add(node)
                self._follow_sum(node, self.found.results[node])
        for node in members:
            if not self.readers.issuperset(node.users):
                self._store(node)

    def _store(self, node: Node) -> None:
        """What comes from memory by pointwise steps alone is left to the calls that made it."""
        while is_view(node):
            node = tensor_argument(node, 0)
        if any(tile.step in ("product", *STATISTICS) for tile in steps_of([self.tiles[node]])):
            self.found.results[node] = self.tiles[node]
            if self.found.members[node]:
                self.found.transposed.add(node)


def _is_softmax_gradient(tile: Tile, shape: tuple[int, int]) -> bool:
    """Whether it takes a row's number from a product, as in `weights * (gradient - mean)`, however that is expanded."""

    def is_per_row(step: Tile) -> bool:
        return step.step == "sum" or (step.step == "load" and step.arguments[0].shape == (shape[0], 1))

    if tile.step != "sub" or len(tile.tiles) != 2:
        return False
    first, second = (steps_of([side]) for side in tile.tiles)
    return any(step.step == "product" for step in first) and any(map(is_per_row, second))


def _is_backward(found: Backward) -> bool:
    """A softmax that is written out takes a row's peak from a product too, but only to exponentiate the rest."""
    steps = steps_of(tile for result in found.results.values() for tile in (result, *result.tiles))
    scores = set(steps_of(step.tiles[0] for step in steps if step.step in ("exp", "softmax")))
    return any(step not in scores and _is_softmax_gradient(step, found.shape) for step in steps)


def calls_between(first: Node, last: Node) -> Iterator[Node]:
    while first is not last:
        yield first
        first = first.next
    yield last


def _can_be_reordered(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not (is_random or is_mutation(node) or is_unknown(node))


def _value_gradients(found: Backward, matmuls: dict[Node, list[Node]]) -> Iterator[Node]:
    """Yields the transposed weights of each `dropped.mT @ gradient`. If they were saved, no step leads to them."""
    for product in filter(_is_product, list(found.members)):
        gradient = read_operand(tensor_argument(product, 0), _batch(product), False)
        for matmul in matmuls.get(gradient.node, []):
            weights = tensor_argument(matmul, 0)
            if weights not in found.members and found.fits(weights, True):
                yield weights


def find_backward_passes(program: Program) -> Iterator[Backward]:
    """The caller may rewrite each before it asks for the next."""
    matmuls: dict[Node, list[Node]] = {}  # by their right operands
    for node in filter(_is_matmul, program.nodes):
        matmuls.setdefault(read_operand(tensor_argument(node, 1), _batch(node), False).node, []).append(node)
    seen: set[Node] = set()
    for product in filter(_is_product, program.nodes):
        if product in seen:
            continue
        *batch, queries, keys = value(product).shape
        found = Backward(math.prod(batch), (queries, keys))
        is_whole = _grow(found, product, False)
        seen.update(found.members)
        if not is_whole or not any(operation(node) in _SUBTRACTIONS for node in found.members):
            continue
        if all(_grow(found, weights, True) for weights in _value_gradients(found, matmuls)):
            _Reader(found).read()
            if _is_backward(found) and all(
                map(_can_be_reordered, calls_between(min(found.results), max(found.results)))
            ):
                seen.update(found.results)
                yield found
