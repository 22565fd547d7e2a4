"""Attention's backward pass, written out, as generated Triton kernels that keep its [queries, keys] tensors on chip."""

import functools
import heapq
import math
import operator

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.sweep_inputs import Input, inputs_of, parts_of
from kernelarc.compiler.codegen.sweep_kernel import carried, pieces
from kernelarc.compiler.ir import Kernel, aten, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.heads_summed import group_sum_of
from kernelarc.compiler.patterns.score_tiles import MATMULS, STATISTICS, Operand, Tile
from kernelarc.compiler.patterns.softmax_gradient import Backward, calls_between, find_backward_passes
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.score_sweeps import Launch, schedule
from kernelarc.kernels.attention.sweeping import Result, Tiling, View
from kernelarc.ops.attention_sweeps import SPLIT_INTO_BF16, SWEEP_SCORES
from kernelarc.problem.recipe import Knobs

_SWEEP = Kernel("kernels.attention.sweeping", "sweep", SWEEP_SCORES)
_SPLIT = Kernel("kernels.attention.sweeping", "split", SPLIT_INTO_BF16)
_ENOUGH_BLOCKS = 240
_TILINGS = [Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 2)]
_TILINGS += [Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 2), Tiling(64, 16, 4, 1), Tiling(32, 16, 4, 1)]


def _shared_bytes(found: Backward, launch: Launch, most_parts: int, tiling: Tiling) -> int:
    """Returns at least what Triton needs: the kept operands, a ring of the swept ones, and room to rearrange a tile."""
    kept: set[Input] = set()
    swept: set[Input] = set()
    tile_bytes = 0
    for step in dict.fromkeys([*launch.steps(launch.results), *launch.results]):
        if step in launch.stored:
            tile_bytes += 0 if step.step in STATISTICS else step.dtype.itemsize
        elif step.step == "load" and 1 not in step.arguments[0].shape:
            tile_bytes += step.arguments[0].dtype.itemsize
        elif step.step == "product":
            kept.update(parts_of(step.arguments[launch.keeps_keys], step, most_parts))
            swept.update(parts_of(step.arguments[not launch.keeps_keys], step, most_parts))
        elif step.step in MATMULS:
            swept.update(parts_of(step.arguments[1], step, most_parts))

    def row_bytes(inputs: set[Input]) -> int:
        return 2 * sum(width for one in inputs for _, width in pieces(one.source.shape[1]))

    tile = tiling.kept * tiling.swept
    ring = tiling.stages * (tiling.swept * row_bytes(swept) + tile * tile_bytes)
    return tiling.kept * row_bytes(kept) + ring + 4 * tile


def _result(found: Backward, tile: Tile, group: int) -> Result:
    queries, keys = found.shape
    if group > 1:
        return [found.count // group, keys, tile.arguments[1].shape[1]], torch.float32
    if tile.step in MATMULS:
        return [found.count, queries if tile.step == "matmul" else keys, tile.arguments[1].shape[1]], tile.dtype
    return [found.count, queries, 1 if tile.step in STATISTICS else keys], tile.dtype


class _Rewrite:
    """Adds the launches of one backward pass at the graph's insertion point."""

    def __init__(self, program: Program, found: Backward, knobs: Knobs) -> None:
        self.program = program
        self.found = found
        self.most_parts = int(str(knobs["parts"]))
        gradients = {tile: node for node, tile in found.results.items() if tile.step == "transposed_matmul"}
        self.sums = {tile: total for tile, node in gradients.items() if (total := group_sum_of(node))}
        self.results: dict[Tile, Node] = {}
        self._parts = functools.cache(self._split)

    def _several(self, kernel: Kernel, *arguments: object, likes: list[torch.Tensor]) -> list[Node]:
        call = self.program.call(kernel, *arguments, like=likes)  # type: ignore[arg-type]
        return [self.program.call(operator.getitem, call, index) for index in range(len(likes))]

    def _split(self, node: Node, count: int) -> list[Node]:
        likes = [torch.empty_like(value(node), dtype=torch.bfloat16) for _ in range(count)]
        return self._several(_SPLIT, node, count, likes=likes)

    def _input(self, item: Input) -> tuple[Node, View]:
        if not isinstance(item.source, Operand):
            return self.results[item.source], ([self.found.count], item.is_turned)
        node, batch, is_transposed = item.source
        node = self._parts(node, item.parts)[item.part] if item.parts else node
        return node, (list(batch), is_transposed != item.is_turned)

    def _group(self, launch: Launch, tiling: Tiling) -> int:
        """Returns how many query heads one block sums over. It leaves enough blocks to fill the device."""
        sizes = {self.sums[result].size if result in self.sums else 1 for result in launch.results}
        blocks = self.found.count * -(-self.found.shape[1] // tiling.kept)
        size = math.gcd(*sizes)
        return max(one for one in range(1, size + 1) if size % one == 0 and (one == 1 or blocks // one >= _ENOUGH_BLOCKS))

    def add(self, launch: Launch) -> None:
        inputs, views = zip(*map(self._input, inputs_of(launch, self.most_parts)), strict=True)
        needs = functools.partial(_shared_bytes, self.found, launch, self.most_parts)
        tiling = next(one for one in _TILINGS if needs(one) <= self.program.target.shared_memory)
        group = self._group(launch, tiling)
        results = [_result(self.found, tile, group) for tile in launch.results]
        kernel, accesses = carried(self.program, self.found, launch, self.most_parts, group)
        likes = [value(inputs[0]).new_empty(shape, dtype=dtype) for shape, dtype in results]
        nodes = self._several(_SWEEP, kernel, list(inputs), list(views), results, accesses, tiling, likes=likes)
        self.results.update(zip(launch.results, nodes, strict=True))

    def replacement(self, node: Node) -> tuple[Node, Node]:
        """Returns a call of the reference that gives this result or its sum, and what takes its place."""
        tile = self.found.results[node]
        result = self.results[tile]
        result = self.program.transposed(result) if node in self.found.transposed else result
        count, *sides = value(result).shape
        if count == self.found.count:
            return node, shaped(self.program, result, tuple(value(node).shape))
        total, size, factor = self.sums[tile]
        result = shaped(self.program, result, [self.found.count // size, count * size // self.found.count, *sides])
        result = self.program.call(aten.sum.dim_IntList, result, [1])
        result = result if factor == 1 else self.program.call(aten.mul.Tensor, result, factor)
        return total, shaped(self.program, self.program.cast(result, value(total).dtype), tuple(value(total).shape))


def _put_in_order(nodes: list[Node], end: Node) -> None:
    """Delays each of these consecutive calls until its operands are there."""
    missing = {node: set(node.all_input_nodes).intersection(nodes) for node in nodes}
    places = {node: place for place, node in enumerate(nodes)}
    ready = [places[node] for node in nodes if not missing[node]]
    while ready:
        node = nodes[heapq.heappop(ready)]
        end.prepend(node)
        for user in filter(missing.__contains__, node.users):
            missing[user].remove(node)
            if not missing[user]:
                heapq.heappush(ready, places[user])


def _use_sweeps(program: Program, knobs: Knobs) -> bool:
    changed = False
    for found in find_backward_passes(program):
        first = min(found.results)
        before = first.prev
        after = max(found.results).next
        rewrite = _Rewrite(program, found, knobs)
        with program.before(first):
            for launch in schedule(found, bool(knobs["keeps_products"])):
                rewrite.add(launch)
            replacements = dict(map(rewrite.replacement, found.results))
        for node, replacement in replacements.items():
            node.replace_all_uses_with(replacement)
        _put_in_order(list(calls_between(before.next, after.prev)), after)
        changed = True
    program.prune()
    return changed


ATTENTION_BACKWARD = Move(
    "attention_backward",
    "attention's backward pass, written out, as kernels that sweep over tiles of the scores",
    _use_sweeps,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: {"parts": [3, 2], "keeps_products": [True, False]},
    lossy=("parts",),
    phase=Phase.TRAINING,
    strategy="fusion",
)
