"""The products of a mixture of experts as grouped kernels, which gather their rows and apply the gate."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, argument, aten, operation, set_knob, sole_user, tensor_argument, value
from kernelarc.compiler.move import KnobValues, Move, Phase, each_alone
from kernelarc.compiler.patterns.grouped_products import (
    LINEAR,
    OUTER,
    SORT,
    Columns,
    Gate,
    gate_at,
    gathered_rows,
    without_row_masks,
)
from kernelarc.compiler.patterns.products import DTYPES, Traits, as_product
from kernelarc.compiler.patterns.prologues import prologue_of
from kernelarc.compiler.patterns.row_sums import row_sum
from kernelarc.compiler.patterns.scaled_weights import scaled_weights
from kernelarc.compiler.program import Program
from kernelarc.families import moe_routing
from kernelarc.kernels.moe.expert_blocks import PRECISIONS
from kernelarc.kernels.moe.grouped_linear import KERNELS, SCALED_TERMS, Tiles
from kernelarc.kernels.moe.routing import MOST_EXPERTS
from kernelarc.ops.experts import WEIGHTED_SUM
from kernelarc.problem.recipe import Knobs

_WEIGHTED_SUM = Kernel("kernels.moe.weighted_sum", "of_rows", WEIGHTED_SUM)
_FP8_FROM = 89  # the first card on which Triton converts E4M3
_SHORTEST_SIDE = 32
_USUAL_TILE = 0  # the kernel chooses by the number of rows


def _are_experts(weights: Node) -> bool:
    """A long table of small matrices is none."""
    count, *sides = value(weights).shape
    is_fixed = all(isinstance(size, int) for size in (count, *sides))
    return is_fixed and count <= MOST_EXPERTS and min(sides) >= _SHORTEST_SIDE


def _from_grouped_mm(program: Program, node: Node) -> Node | None:
    product = as_product(node, Traits.GROUPED)
    if not product or not product.offsets or product.addend or value(node).dtype != value(product.a).dtype:
        return None
    if (value(product.a).ndim, value(product.weight).ndim) != (2, 3) or not _are_experts(product.weight):
        return None
    return program.call(LINEAR, product.a, program.transposed(product.weight), product.offsets, None)


def _from_gathered_weights(program: Program, node: Node, routings: dict[Any, list[Node]]) -> Node | None:
    """`weights[experts] @ x[..., None]`, which copies a matrix for each row, or the same transposed."""
    product = as_product(node, Traits.BATCHED)
    if not product or product.addend or (value(product.a).ndim, value(product.weight).ndim) != (3, 3):
        return None
    for matrices, vectors, is_left in ((product.a, product.weight, True), (product.weight, product.a, False)):
        is_turned = operation(matrices) == "permute" and list(argument(matrices, "dims")) == [0, 2, 1]
        found = gathered_rows(tensor_argument(matrices, 0) if is_turned else matrices)
        axis = 2 if is_left else 1
        if not found or value(vectors).shape[axis] != 1 or value(vectors).shape[0] != value(matrices).shape[0]:
            continue
        weights, experts = found
        if not _are_experts(weights):
            continue
        count = len(value(weights))
        if (experts, count) not in routings:
            call = program.call(SORT, program.call(aten.remainder.Scalar, experts, count), count)
            routings[experts, count] = [program.call(operator.getitem, call, index) for index in (1, 0)]
        is_column = operation(vectors) == "unsqueeze" and argument(vectors, "dim") % 3 == axis
        x = tensor_argument(vectors, 0) if is_column else program.call(aten.squeeze.dim, vectors, axis)
        weights = program.transposed(weights) if is_left == is_turned else weights
        rows = program.call(LINEAR, x, weights, *routings[experts, count])
        for user in list(node.users):
            if user.target is aten.squeeze.dim and argument(user, "dim") % 3 == axis:
                user.replace_all_uses_with(rows)
        return program.call(aten.unsqueeze.default, rows, axis)
    return None


def _take_library_calls(program: Program) -> None:
    routings: dict[Any, list[Node]] = {}
    for node in program.nodes:
        with program.before(node):
            call = _from_grouped_mm(program, node) or _from_gathered_weights(program, node, routings)
        if call:
            node.replace_all_uses_with(call)
    program.prune()


def _masked(program: Program, node: Node, masks: Sequence[Node]) -> Node:
    for mask in dict.fromkeys(masks):
        node = program.call(aten.masked_fill.Scalar, node, mask, 0)
    return node


def _mask_the_result(program: Program, node: Node) -> None:
    """A row of zeros gives a row of zeros. So a mask moves on, until a pointwise kernel takes it."""
    x, masks = without_row_masks(tensor_argument(node, 0))
    if masks:
        with program.before(node):
            product = program.call(LINEAR, x, *node.args[1:], like=value(node))
            program.replace(node, _masked(program, product, masks))


def _weights_of(program: Program, columns: Columns) -> Node:
    weights = tensor_argument(columns.product, 1)
    if columns.is_whole:
        return weights
    return program.call(aten.slice.Tensor, weights, 1, columns.start, columns.end, columns.step)


def _fuse_gate(program: Program, gate: Gate) -> None:
    x, _, *routing = gate.gate.product.args
    with program.before(gate.last):
        up = _weights_of(program, gate.up)
        call = program.call(LINEAR, x, _weights_of(program, gate.gate), *routing, up=up, activation=gate.activation)
        program.replace(gate.last, _masked(program, call, [*gate.gate.masks, *gate.up.masks]))


def _is_readable(program: Program, dtype: torch.dtype) -> bool:
    is_fp8 = dtype in (torch.float8_e4m3fn, torch.float8_e5m2) and program.target.capability >= _FP8_FROM
    return is_fp8 or dtype in (torch.bfloat16, torch.float16)


def _matrices(node: Node) -> list[Node]:
    return [one for one in (node.args[1], node.kwargs.get("up")) if isinstance(one, Node)]


def _scale_inside(program: Program, node: Node) -> None:
    """Reads FP8 weights as they are stored, and scales the sums."""
    found = [one for matrix in _matrices(node) if (one := scaled_weights(program, matrix))]
    kinds = {(value(one.numbers).dtype, one.scales.block) for one in found}
    if len(found) != len(_matrices(node)) or len(kinds) > 1:
        return
    [(dtype, (_, _, terms))] = kinds
    if not _is_readable(program, dtype) or (terms % SCALED_TERMS and terms != value(found[0].numbers).shape[2]):
        return
    node.update_arg(1, found[0].numbers)
    if len(found) == 2:
        node.update_kwarg("up", found[1].numbers)
    for name, (_, scales) in zip(("scales", "up_scales"), found, strict=False):
        each = scales.node
        if scales.block[0] > 1:  # experts share them
            each = program.call(aten.repeat_interleave.self_int, each, scales.block[0], 0)
        node.update_kwarg(name, each)


def _narrow_weights(program: Program, node: Node) -> None:
    """Reads weights that were cast up in the type that they had."""
    matrices = list(map(prologue_of, _matrices(node)))
    dtype = matrices[0].dtype
    if not _is_readable(program, dtype) or matrices[-1].dtype != dtype:
        return
    node.update_arg(1, matrices[0].narrow(program))
    if len(matrices) == 2:
        node.update_kwarg("up", matrices[1].narrow(program))


def _narrow_rows(program: Program, node: Node) -> None:
    dtype = value(tensor_argument(node, 1)).dtype
    x = prologue_of(tensor_argument(node, 0))
    if value(node).dtype == torch.float32 and x.dtype.itemsize == 2 and (x.dtype == dtype or dtype.itemsize == 1):
        node.update_arg(0, x.narrow(program))
        node.update_kwarg("widens", True)


def _gather_inside(node: Node) -> None:
    if found := gathered_rows(tensor_argument(node, 0)):
        node.update_arg(0, found[0])
        node.update_kwarg("sources", found[1])


def _use_weighted_sums(program: Program) -> None:
    """Of rows that a grouped product gave, perhaps with a bias. Inductor's kernel takes four times as long."""
    for node in program.nodes:
        with program.before(node):
            found = row_sum(program, node)
            if not found or LINEAR not in [one.target for one in (found.source, *found.source.all_input_nodes)]:
                continue
            user = sole_user(node)
            last = user if user and user.target is aten.to.dtype and value(user).dtype in DTYPES else node
            total = program.call(_WEIGHTED_SUM, *found, value(last).dtype)
            last.replace_all_uses_with(program.call(aten.reshape.default, total, list(value(last).shape)))


def _products(program: Program) -> list[Node]:
    return [node for node in program.nodes if node.target == LINEAR]


def _use_kernels(program: Program, knobs: Knobs) -> bool:
    _take_library_calls(program)
    if not _products(program):
        return False
    among = set(program.nodes)
    for node in program.nodes:
        if node.target == LINEAR:
            _mask_the_result(program, node)
        elif gate := gate_at(node, among):
            _fuse_gate(program, gate)
    program.prune()
    for node in _products(program):
        with program.before(node):
            _scale_inside(program, node)
            _narrow_weights(program, node)
            _narrow_rows(program, node)
        _gather_inside(node)
        if knobs["kernel"] != KERNELS[0]:
            set_knob(node, "kernel", knobs["kernel"])
        elif knobs.get("tile", _USUAL_TILE) != _USUAL_TILE:
            set_knob(node, "tiles", Tiles(int(str(knobs["tile"]))))
    for node in program.nodes:
        if node.target in (LINEAR, OUTER) and knobs.get("precision", PRECISIONS[0]) != PRECISIONS[0]:
            set_knob(node, "precision", knobs["precision"])
    moe_routing.use_sorts(program)
    moe_routing.gather_unsorted_rows(program)
    program.prune()
    _use_weighted_sums(program)
    if knobs["top_k"]:
        moe_routing.use_top_k(program)
    program.prune()
    return True


def _knobs(programs: Sequence[Program]) -> KnobValues:
    is_hopper = programs[0].target.is_hopper
    knobs: dict[str, Any] = {"kernel": KERNELS if is_hopper else KERNELS[1:], "top_k": [True, False]}
    if is_hopper:
        knobs["tile"] = [_USUAL_TILE, 64, 128]
    if any(value(node).dtype == torch.float32 for program in programs for node in _products(program)):
        knobs["precision"] = PRECISIONS
    return knobs


GROUPED_EXPERTS = Move(
    "grouped_experts",
    "a mixture of experts as grouped products that gather their rows and apply the gate",
    _use_kernels,
    runs_on=lambda target: target.has_bf16_cores,
    knobs=_knobs,
    lossy=("precision",),
    priors=lambda programs: each_alone(_knobs(programs)),
    phase=Phase.PREPARATION,
)
