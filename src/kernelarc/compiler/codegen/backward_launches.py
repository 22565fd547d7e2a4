"""Adds the kernels of attention's backward pass to a graph, and finds what takes the place of each result."""

import functools
import math
import operator
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.joint_sweep import JointWriter
from kernelarc.compiler.codegen.one_pass_steps import carried_pass
from kernelarc.compiler.codegen.sweep_inputs import Input, inputs_of
from kernelarc.compiler.codegen.sweep_kernel import KernelWriter, carried
from kernelarc.compiler.codegen.sweep_tilings import Share, choose_share, choose_tiling
from kernelarc.compiler.ir import Code, Kernel, aten, value
from kernelarc.compiler.patterns.group_sums import group_sum_of
from kernelarc.compiler.patterns.plain_backward import PlainBackward
from kernelarc.compiler.patterns.score_bands import Band
from kernelarc.compiler.patterns.score_tiles import MATMULS, STATISTICS, Operand, Tile
from kernelarc.compiler.patterns.softmax_gradient import Backward
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.one_pass import Fit, heads_and_splits
from kernelarc.compiler.schedule.score_sweeps import (
    Launch,
    Sweep,
)
from kernelarc.kernels.attention.joint_sweep import Course
from kernelarc.kernels.attention.sweeping import Result, Tiling, View
from kernelarc.ops.attention_sweeps import ATTENTION_GRADIENTS, SPLIT_INTO_BF16, SWEEP_SCORES
from kernelarc.problem.recipe import Knobs

_SWEEP = Kernel("kernels.attention.sweeping", "sweep", SWEEP_SCORES)
_JOINT_SWEEP = Kernel("kernels.attention.joint_sweep", "sweep_jointly", SWEEP_SCORES)
_ONE_PASS = Kernel("kernels.attention.one_pass", "run", SWEEP_SCORES)
_SPLIT = Kernel("kernels.attention.sweeping", "split", SPLIT_INTO_BF16)
_CUDNN = Kernel("kernels.attention.cudnn_backward", "gradients", ATTENTION_GRADIENTS)


def _several(program: Program, kernel: Kernel, *arguments: Any, likes: list[torch.Tensor]) -> list[Node]:
    call = program.call(kernel, *arguments, like=likes)  # type: ignore[arg-type]
    return [program.call(operator.getitem, call, index) for index in range(len(likes))]


def _scaled(program: Program, node: Node, factor: float) -> Node:
    return node if math.isclose(factor, 1) else program.call(aten.mul.Tensor, node, factor)


def _like(program: Program, result: Node, node: Node) -> Node:
    return shaped(program, program.cast(result, value(node).dtype), tuple(value(node).shape))


def by_cudnn(program: Program, found: Backward, plain: PlainBackward) -> dict[Node, Node]:
    """Returns what takes the place of each result."""
    nodes = [operand.node for operand in plain.operands]
    views = [(list(operand.batch), operand.is_transposed) for operand in plain.operands]
    queries, keys, values, _ = plain.operands
    batch = (queries.batch[0], found.count // queries.batch[0])
    likes = [value(nodes[0]).new_empty(*batch, *operand.shape) for operand in (queries, queries, keys, values)]
    results = _several(program, _CUDNN, nodes, views, plain.scale, plain.is_causal, likes=likes)
    replacements = {}
    for node, (index, factor) in plain.results.items():
        result = program.transposed(results[index]) if node in found.transposed else results[index]
        replacements[node] = _like(program, _scaled(program, result, factor), node)
    return replacements


def _result(launch: Launch, tile: Tile, share: Share, widened: Container[str] = ()) -> Result:
    """Results whose steps are `widened` come as FP32."""
    queries, keys = launch.shape
    if tile.step == "transposed_matmul":
        count = launch.count // share.heads * share.splits
        return [count, keys, tile.arguments[1].shape[1]], tile.dtype if share == Share() else torch.float32
    width = tile.arguments[1].shape[1] if tile.step in MATMULS else 1 if tile.step in STATISTICS else keys
    return [launch.count, queries, width], torch.float32 if tile.step in widened else tile.dtype


class Launcher:
    """Adds the launches of one backward pass at the graph's insertion point."""

    def __init__(self, program: Program, found: Backward, knobs: Knobs) -> None:
        self.program = program
        self.found = found
        self.block = None if knobs["block"] == "auto" else int(str(knobs["block"]))
        self.most_parts = int(str(knobs["parts"]))
        gradients = {tile: node for node, tile in found.results.items() if tile.step == "transposed_matmul"}
        self.sums = {tile: total for tile, node in gradients.items() if (total := group_sum_of(node))}
        self.results: dict[Tile, Node] = {}
        self._parts = functools.cache(self._split)

    def _split(self, node: Node, count: int) -> list[Node]:
        likes = [torch.empty_like(value(node), dtype=torch.bfloat16) for _ in range(count)]
        return _several(self.program, _SPLIT, node, count, likes=likes)

    def _input(self, item: Input) -> tuple[Node, View]:
        if not isinstance(item.source, Operand):
            return self.results[item.source], ([self.found.count], item.is_turned)
        node, batch, is_transposed = item.source
        node = self._parts(node, item.parts)[item.part] if item.parts else node
        return node, (list(batch), is_transposed != item.is_turned)

    def _group(self, launch: Launch) -> int:
        """Returns the number of matrices over which the reference sums all of its keys' gradients."""
        gradients = [result for result in launch.results if result.step == "transposed_matmul"]
        return math.gcd(*(self.sums[result].size if result in self.sums else 1 for result in gradients)) or 1

    def _call(self, kernel: Kernel, code: Code, launch: Launch, results: list[Result], *knobs: Any) -> None:
        inputs, views = map(list, zip(*map(self._input, inputs_of(launch)), strict=True))
        likes = [value(inputs[0]).new_empty(shape, dtype=dtype) for shape, dtype in results]
        nodes = _several(self.program, kernel, code, inputs, views, results, *knobs, likes=likes)
        self.results.update(zip(launch.results, nodes, strict=True))

    def add(self, launch: Launch) -> None:
        tiling = choose_tiling(launch, self.program.target.shared_memory, self.block)
        share = choose_share(launch, tiling, self._group(launch))
        code, accesses = carried(self.program, KernelWriter(launch, share))
        self._call(_SWEEP, code, launch, [_result(launch, tile, share) for tile in launch.results], accesses, tiling)

    def add_joint(self, launch: Launch, tiling: Tiling) -> None:
        share = choose_share(launch, tiling, self._group(launch))
        code, accesses = carried(self.program, JointWriter(launch, share))
        teams = launch.count // share.heads * share.splits
        statistics = sum(tile.step in STATISTICS for tile in launch.results)
        added = tuple(index for index, tile in enumerate(launch.results) if tile.step == "matmul")
        course = Course(launch.count, *launch.shape, teams, statistics, added)
        widened = ["matmul"] if launch.shape[1] > tiling.kept else []
        results = [_result(launch, tile, share, widened) for tile in launch.results]
        self._call(_JOINT_SWEEP, code, launch, results, accesses, tiling, course)

    def add_one_pass(self, fit: Fit) -> None:
        sweep = Sweep(list(fit.results.values()), Band.whole(self.found.shape))
        launch = Launch(self.found.count, self.found.shape, fit.most_parts, stored={}, sweeps=[sweep], is_one_pass=True)
        share = Share(*heads_and_splits(fit, self.found, self._group(launch)))
        results = [_result(launch, tile, share, ("sum", "matmul")) for tile in launch.results]
        self._call(_ONE_PASS, carried_pass(self.program, fit, launch, *share), launch, results)

    def replacement(self, node: Node) -> tuple[Node, Node]:
        """Returns the call of the reference that gives this result or its sum, and what takes its place."""
        tile = self.found.results[node]
        result = self.results[tile]
        result = self.program.transposed(result) if node in self.found.transposed else result
        count, *sides = value(result).shape
        if count == self.found.count:
            return node, _like(self.program, result, node)
        total, size, factor = self.sums[tile] if count < self.found.count else (node, 1, 1.0)
        groups = self.found.count // size
        result = shaped(self.program, result, [groups, count // groups, *sides])
        result = self.program.call(aten.sum.dim_IntList, result, [1])
        return total, _like(self.program, _scaled(self.program, result, factor), total)
