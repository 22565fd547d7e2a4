"""Attention's backward pass, written out, as cuDNN's kernels or as generated ones that sweep over its scores."""

import functools
import heapq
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
from kernelarc.compiler.codegen.sweep_tilings import Share, choose_joint_tiling, choose_share, choose_tiling
from kernelarc.compiler.ir import Code, Kernel, aten, value
from kernelarc.compiler.move import Move, Phase, each_alone
from kernelarc.compiler.patterns.group_sums import group_sum_of
from kernelarc.compiler.patterns.output_means import with_own_means
from kernelarc.compiler.patterns.plain_backward import PlainBackward, as_plain
from kernelarc.compiler.patterns.score_bands import Band
from kernelarc.compiler.patterns.score_tiles import MATMULS, STATISTICS, Operand, Tile
from kernelarc.compiler.patterns.softmax_gradient import Backward, calls_between, find_backward_passes
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.one_pass import MOST_BLOCKS, Fit, fit_one_pass, heads_and_splits
from kernelarc.compiler.schedule.score_sweeps import Launch, Sweep, is_costly, is_split, schedule, schedule_jointly
from kernelarc.kernels.attention.joint_sweep import Course
from kernelarc.kernels.attention.one_pass import KEPT
from kernelarc.kernels.attention.sweeping import Result, Tiling, View
from kernelarc.ops.attention_sweeps import ATTENTION_GRADIENTS, SPLIT_INTO_BF16, SWEEP_SCORES
from kernelarc.ops.products import allows_tf32
from kernelarc.problem.recipe import Knobs

_SWEEP = Kernel("kernels.attention.sweeping", "sweep", SWEEP_SCORES)
_JOINT_SWEEP = Kernel("kernels.attention.joint_sweep", "sweep_jointly", SWEEP_SCORES)
_ONE_PASS = Kernel("kernels.attention.one_pass", "run", SWEEP_SCORES)
_SPLIT = Kernel("kernels.attention.sweeping", "split", SPLIT_INTO_BF16)
_CUDNN = Kernel("kernels.attention.cudnn_backward", "gradients", ATTENTION_GRADIENTS)
_KNOBS: dict[str, Any] = {
    "kernel": ["auto", "sweeps", "cudnn", "one_pass", "joint"],
    "block": ["auto", 64, 128],
    "keeps_products": [True, False],
    "parts": [3, 2],
    "atomics": [True, False],
}
_SHORTEST_FOR_CUDNN = 1024  # queries and keys. With fewer, its four launches take longer than the sweeps
_CUDNN_HEADS = range(16, 129, 8)
_NARROW_HEAD = 64
_MOST_KEYS = 8192  # whose blocks take half of the device, so that two such kernels never wait for each other
_MANY_KEYS = 1024
_FEW_ROWS = 4096  # of all matrices together. Their blocks leave most of the device idle
_SPARSE = 0.65  # the share of the scores that the sweeps visit


def _several(program: Program, kernel: Kernel, *arguments: Any, likes: list[torch.Tensor]) -> list[Node]:
    call = program.call(kernel, *arguments, like=likes)  # type: ignore[arg-type]
    return [program.call(operator.getitem, call, index) for index in range(len(likes))]


def _scaled(program: Program, node: Node, factor: float) -> Node:
    return node if math.isclose(factor, 1) else program.call(aten.mul.Tensor, node, factor)


def _like(program: Program, result: Node, node: Node) -> Node:
    return shaped(program, program.cast(result, value(node).dtype), tuple(value(node).shape))


def _allows_atomics(knobs: Knobs) -> bool:
    return bool(knobs["atomics"]) and not torch.are_deterministic_algorithms_enabled()


def _may_add(found: Backward, kept: int, knobs: Knobs) -> bool:
    """Each block adds its part to dQ or the output when it gets there. Two parts give one sum in either order."""
    adds = any(tile.step == "matmul" for tile in found.results.values())
    return _allows_atomics(knobs) or not adds or found.shape[1] <= 2 * kept


def _suits_one_pass(found: Backward, fit: Fit, knobs: Knobs) -> bool:
    is_wanted = _is_quick_in_one_pass(found, fit) if knobs["kernel"] == "auto" else knobs["kernel"] == "one_pass"
    return is_wanted and _may_add(found, KEPT, knobs)


def _is_quick_in_one_pass(found: Backward, fit: Fit) -> bool:
    return KEPT // 2 < found.shape[1] <= _MOST_KEYS and bool(found.square_loads())


def _suits_cudnn(found: Backward, plain: PlainBackward, knobs: Knobs) -> bool:
    """It scales the gradients itself, which could take them out of FP16's range."""
    sizes = {operand.shape[1] for operand in plain.operands}
    dtypes = {*(operand.dtype for operand in plain.operands), *(value(node).dtype for node in plain.results)}
    is_wanted = min(found.shape) >= _SHORTEST_FOR_CUDNN if knobs["kernel"] == "auto" else knobs["kernel"] == "cudnn"
    is_square = found.shape[0] == found.shape[1]
    is_sized = len(sizes) == 1 and sizes.pop() in _CUDNN_HEADS and (is_square or not plain.is_causal)
    return is_wanted and is_sized and dtypes == {torch.bfloat16} and all(operand.batch for operand in plain.operands)


def _by_cudnn(program: Program, found: Backward, plain: PlainBackward) -> dict[Node, Node]:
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


class _Sweeps:
    """Adds the launches of one backward pass at the graph's insertion point."""

    def __init__(self, program: Program, found: Backward, knobs: Knobs) -> None:
        self.program = program
        self.found = found
        self.block = None if knobs["block"] == "auto" else int(str(knobs["block"]))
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


def _suits_the_gemm(tile: Tile) -> bool:
    """Whether it is a product with so many FP32 parts that the CUDA GEMM is quicker, unless sweeps skip many tiles."""
    is_wide = tile.step == "product" and is_split(tile) and tile.arguments[0].shape[1] > _NARROW_HEAD
    return is_wide or is_costly(tile)


def _beats_matmuls(found: Backward, launches: list[Launch]) -> bool:
    """Whether the sweeps are quicker than each product as a matmul of its own, with Inductor's kernels between them."""
    queries, keys = found.shape
    if keys >= _MANY_KEYS and found.count * queries < _FEW_ROWS:
        return False
    if allows_tf32() and any(item.parts for launch in launches for item in inputs_of(launch)):
        return False
    steps = [step for launch in launches for step in launch.steps(launch.results)]
    if launches[0].most_parts < 3 or not any(map(_suits_the_gemm, steps)):
        return True
    bands = [sweep.band for launch in launches for sweep in launch.sweeps]
    return sum(band.area(found.shape) for band in bands) <= _SPARSE * queries * keys * len(bands)


def _suits_a_joint_sweep(found: Backward, knobs: Knobs) -> bool:
    if knobs["kernel"] == "auto":
        return found.shape[1] <= KEPT // 2 and bool(found.square_loads())
    return knobs["kernel"] in ("one_pass", "joint")


def _add_launches(sweeps: _Sweeps, knobs: Knobs) -> None:
    found = sweeps.found
    parts = int(str(knobs["parts"]))
    fit = fit_one_pass(found, parts)
    if fit and _suits_one_pass(found, fit, knobs):
        sweeps.add_one_pass(fit)
        return
    if _suits_a_joint_sweep(found, knobs) and (joint := schedule_jointly(found, parts)):
        tiling = choose_joint_tiling(joint, sweeps.program.target.shared_memory, sweeps.block)
        if found.shape[1] <= MOST_BLOCKS * tiling.kept and _may_add(found, tiling.kept, knobs):
            sweeps.add_joint(joint, tiling)
            return
    launches = schedule(found, parts, bool(knobs["keeps_products"]))
    if knobs["kernel"] != "auto" or _beats_matmuls(found, launches):
        for launch in launches:
            sweeps.add(launch)


def _replacements(program: Program, found: Backward, knobs: Knobs) -> dict[Node, Node]:
    plain = as_plain(found)
    if plain and _allows_atomics(knobs) and _suits_cudnn(found, plain, knobs):
        return _by_cudnn(program, found, plain)
    sweeps = _Sweeps(program, with_own_means(found) if found.square_loads() else found, knobs)
    _add_launches(sweeps, knobs)
    return dict(map(sweeps.replacement, sweeps.found.results)) if sweeps.results else {}


def _put_in_order(nodes: list[Node], end: Node) -> None:
    """Delays each of these consecutive calls until its operands are there."""
    places = {node: place for place, node in enumerate(nodes)}
    missing = {node: places.keys() & node.all_input_nodes for node in nodes}
    ready = [places[node] for node in nodes if not missing[node]]
    while ready:
        node = nodes[heapq.heappop(ready)]
        end.prepend(node)
        for user in places.keys() & node.users:
            missing[user].remove(node)
            if not missing[user]:
                heapq.heappush(ready, places[user])


def _use_kernels(program: Program, knobs: Knobs) -> bool:
    changed = False
    for found in find_backward_passes(program):
        first = min(found.results)
        before = first.prev
        after = max(found.results).next
        with program.before(first):
            replacements = _replacements(program, found, knobs)
        for node, replacement in replacements.items():
            node.replace_all_uses_with(replacement)
            changed = True
        _put_in_order(list(calls_between(before.next, after.prev)), after)
    program.prune()
    return changed


ATTENTION_BACKWARD = Move(
    "attention_backward",
    "attention's backward pass, written out, as kernels that keep its scores on the chip",
    _use_kernels,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: _KNOBS,
    lossy=("parts",),
    priors=lambda _: each_alone(_KNOBS),
    phase=Phase.TRAINING,
    strategy="fusion",
)
