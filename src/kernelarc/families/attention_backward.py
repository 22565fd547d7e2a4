"""Attention's backward pass, written out, as cuDNN's kernels or as generated ones that sweep over its scores."""

import heapq
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.backward_launches import Launcher, by_cudnn
from kernelarc.compiler.codegen.sweep_inputs import inputs_of
from kernelarc.compiler.codegen.sweep_tilings import choose_joint_tiling
from kernelarc.compiler.ir import value
from kernelarc.compiler.move import Move, Phase, each_alone
from kernelarc.compiler.patterns.output_means import with_own_means
from kernelarc.compiler.patterns.plain_backward import PlainBackward, as_plain
from kernelarc.compiler.patterns.score_tiles import MATMULS, Tile
from kernelarc.compiler.patterns.softmax_gradient import Backward, calls_between, find_backward_passes
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.one_pass import MOST_BLOCKS, Fit, beats_the_sweeps, fit_one_pass
from kernelarc.compiler.schedule.score_sweeps import (
    Launch,
    is_costly,
    is_split,
    schedule,
    schedule_jointly,
    skips_many_tiles,
)
from kernelarc.kernels.attention.one_pass import KEPT
from kernelarc.kernels.attention.sweeping import Tiling
from kernelarc.ops.products import allows_tf32
from kernelarc.problem.recipe import Knobs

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
_WIDE_HEAD = 128  # whose sums fill the registers of a joint sweep
_MANY_KEYS = 1024
_FEW_ROWS = 4096  # of all matrices together. Their blocks leave most of the device idle


def _allows_atomics(knobs: Knobs) -> bool:
    return bool(knobs["atomics"]) and not torch.are_deterministic_algorithms_enabled()


def _may_add(found: Backward, kept: int, knobs: Knobs) -> bool:
    """Each block adds its part to dQ or the output when it gets there. Two parts give one sum in either order."""
    adds = any(tile.step == "matmul" for tile in found.results.values())
    return _allows_atomics(knobs) or not adds or found.shape[1] <= 2 * kept


def _suits_one_pass(found: Backward, fit: Fit, knobs: Knobs) -> bool:
    is_wanted = beats_the_sweeps(fit, found) if knobs["kernel"] == "auto" else knobs["kernel"] == "one_pass"
    return is_wanted and _may_add(found, KEPT, knobs)


def _suits_cudnn(found: Backward, plain: PlainBackward, knobs: Knobs) -> bool:
    """It scales the gradients itself, which could take them out of FP16's range."""
    sizes = {operand.shape[1] for operand in plain.operands}
    dtypes = {*(operand.dtype for operand in plain.operands), *(value(node).dtype for node in plain.results)}
    is_wanted = min(found.shape) >= _SHORTEST_FOR_CUDNN if knobs["kernel"] == "auto" else knobs["kernel"] == "cudnn"
    is_square = found.shape[0] == found.shape[1]
    is_sized = len(sizes) == 1 and sizes.pop() in _CUDNN_HEADS and (is_square or not plain.is_causal)
    return is_wanted and is_sized and dtypes == {torch.bfloat16} and all(operand.batch for operand in plain.operands)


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
    return launches[0].most_parts < 3 or not any(map(_suits_the_gemm, steps)) or skips_many_tiles(launches)


def _is_quick_jointly(found: Backward, joint: Launch, tiling: Tiling) -> bool:
    """One block must have all the keys. Without a dQ or a dK, the sweeps are quicker even then."""
    matmuls = [tile for tile in joint.results if tile.step in MATMULS]
    if found.shape[1] > min(tiling.kept, KEPT // 2) or any(tile.arguments[1].shape[1] > _WIDE_HEAD for tile in matmuls):
        return False
    spares_work = bool(found.square_loads()) and any(step.step == "product" for step in joint.steps(matmuls))
    return spares_work and _beats_matmuls(found, [joint])


def _suits_a_joint_sweep(found: Backward, joint: Launch, tiling: Tiling, knobs: Knobs) -> bool:
    if knobs["kernel"] == "auto":
        return _is_quick_jointly(found, joint, tiling)
    is_wanted = knobs["kernel"] in ("one_pass", "joint")
    return is_wanted and found.shape[1] <= MOST_BLOCKS * tiling.kept and _may_add(found, tiling.kept, knobs)


def _in_one_launch(launcher: Launcher, knobs: Knobs) -> None:
    """Adds a launch that reads each [queries, keys] element once, if one suits."""
    found = launcher.found
    fit = fit_one_pass(found, launcher.most_parts)
    if fit and _suits_one_pass(found, fit, knobs):
        launcher.add_one_pass(fit)
    elif joint := schedule_jointly(found, launcher.most_parts):
        tiling = choose_joint_tiling(joint, launcher.program.target.shared_memory, launcher.block)
        if tiling and _suits_a_joint_sweep(found, joint, tiling, knobs):
            launcher.add_joint(joint, tiling)


def _in_several_launches(launcher: Launcher, knobs: Knobs) -> None:
    launches = schedule(launcher.found, launcher.most_parts, bool(knobs["keeps_products"]))
    if knobs["kernel"] != "auto" or _beats_matmuls(launcher.found, launches):
        for launch in launches:
            launcher.add(launch)


def _replacements(program: Program, found: Backward, knobs: Knobs) -> dict[Node, Node]:
    plain = as_plain(found)
    if plain and _allows_atomics(knobs) and _suits_cudnn(found, plain, knobs):
        return by_cudnn(program, found, plain)
    for add, taken in ((_in_one_launch, with_own_means(found)), (_in_several_launches, found)):
        launcher = Launcher(program, taken, knobs)
        add(launcher, knobs)
        if launcher.results:
            return dict(map(launcher.replacement, taken.results))
    return {}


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
