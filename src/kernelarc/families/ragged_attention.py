"""Attention within the segments of a ragged batch: what a loop over them has left, and what is under their mask."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, argument, aten, set_knob, tensor_argument, value
from kernelarc.compiler.move import KnobValues, Move, Phase
from kernelarc.compiler.passes import ragged_operands
from kernelarc.compiler.patterns import softmax_chain
from kernelarc.compiler.patterns.segments import ATTENTION, BLOCKS, LOWEST_FILL, SUMS, block_mask
from kernelarc.compiler.program import Program
from kernelarc.kernels.ragged import tiles
from kernelarc.kernels.ragged.forward import Config
from kernelarc.problem.recipe import Knobs

_USUAL = "usual"  # by the average segment
_TILINGS = {
    "64x64": Config(64, 64, 2),
    "128x64": Config(128, 64, 3),
    "128x128": Config(128, 128, 2),
    "64x32": Config(64, 32, 2),
    "16x64": Config(16, 64, 2),
    "hopper": Config(hopper=True),
}
_SUMS_OPERANDS = (0, 1, 2, 6, 7)  # the places of those that have heads


class _Masked(NamedTuple):
    """Attention under a block-diagonal mask."""

    operands: list[Node]  # [..., heads, tokens, size]
    scale: float
    blocks: Node
    fill: float  # of the scores outside them


def _fused_call(node: Node) -> _Masked | None:
    if node.target is not aten.scaled_dot_product_attention.default:
        return None
    given = argument(node, "attn_mask")
    mask = given and block_mask(given)
    if not mask or argument(node, "dropout_p") or argument(node, "is_causal"):
        return None
    is_flags = value(given).dtype == torch.bool
    if mask.inside != is_flags or mask.outside == mask.inside:
        return None
    operands = [argument(node, name) for name in ("query", "key", "value")]
    scale = argument(node, "scale")
    scale = value(operands[0]).shape[-1] ** -0.5 if scale is None else scale
    return _Masked(operands, scale, mask.blocks, -math.inf if is_flags else mask.outside)


def _written_out(program: Program, node: Node) -> _Masked | None:
    found = softmax_chain.match(node)
    if not found or len(found.masks) != 1 or not (mask := block_mask(found.masks[0].node)):
        return None
    step = found.masks[0]
    if step.fill is None:
        fill = mask.outside * step.scale if mask.inside == 0 else 0
    else:
        fill = step.fill if mask.outside == step.marks_hidden != mask.inside else 0
    queries, keys, values = found.operands
    return _Masked([queries, program.transposed(keys), values], found.scale, mask.blocks, fill)


def _as_ragged(program: Program, node: Node, found: _Masked) -> Node | None:
    result = value(node)
    q, k, v = map(value, found.operands)
    q_offsets, kv_offsets = found.blocks.args
    is_one_batch = all(one.ndim >= 3 and math.prod(one.shape[:-3]) == 1 for one in (q, k, v, result))
    if not (is_one_batch and found.fill <= LOWEST_FILL and q.shape[:-1] == result.shape[:-1]):
        return None
    if k.shape[-3] != v.shape[-3] or value(found.blocks).shape != (q.shape[-2], k.shape[-2]):
        return None
    if not all(tiles.covers(one.flatten(0, -3)) for one in (q, k, v)):
        return None
    if found.fill > -math.inf and q_offsets is not kv_offsets:
        return None
    rows = [program.call(aten.reshape.default, one, list(value(one).shape[-3:])) for one in found.operands]
    rows = [program.permuted(one, [1, 0, 2]) for one in rows]
    options: dict[str, Any] = {"scale": found.scale, "lse_factor": 1.0, "in_fp32": q.itemsize > 2 or q.dtype != v.dtype}
    out = program.call(operator.getitem, program.call(ATTENTION, *rows, q_offsets, kv_offsets, **options), 0)
    if found.fill > -math.inf:
        out = _with_mean_outside(program, out, rows[2], tensor_argument(found.blocks, 0))
    out = program.call(aten.reshape.default, program.permuted(out, [1, 0, 2]), list(result.shape))
    return program.cast(out, result.dtype)


def _with_mean_outside(program: Program, out: Node, v: Node, offsets: Node) -> Node:
    """A query that is in no segment has the same fill for each score, and so weighs all values alike."""
    tokens, heads, _ = value(out).shape
    mean = program.cast(program.call(aten.mean.dim, v, [0]), value(out).dtype)
    mean = program.call(aten.repeat_interleave.self_int, mean, heads // value(v).shape[1], 0)
    like = torch.empty(tokens, dtype=torch.int64, device="meta")
    row = program.call(aten.arange.default, tokens, device=program.target.device, like=like)
    row = program.call(aten.reshape.default, row, [tokens, 1, 1])
    has_begun = program.call(aten.ge.Tensor, row, program.call(aten.select.int, offsets, 0, 0))
    goes_on = program.call(aten.lt.Tensor, row, program.call(aten.select.int, offsets, 0, -1))
    return program.call(aten.where.self, program.call(aten.logical_and.default, has_begun, goes_on), out, mean)


def _replace_masks(program: Program) -> None:
    for node in program.nodes:
        with program.before(node):
            found = _fused_call(node) or _written_out(program, node)
            ragged = found and _as_ragged(program, node, found)
        if ragged:
            program.replace(node, ragged)
    program.prune()


def _read_narrowly(program: Program, call: Node) -> None:
    operands: list[Any] = list(call.args)
    with program.before(call):
        for place in range(3) if call.target is ATTENTION else _SUMS_OPERANDS:
            if operands[place] and (found := ragged_operands.narrowed(program, operands[place], may_scale=place < 2)):
                operands[place], factor = found
                call.update_kwarg("scale", call.kwargs["scale"] * factor)  # type: ignore[operator]
        shared = {place: operands[place] for place in (_SUMS_OPERANDS[1:] if call.target is SUMS else (1, 2))}
        fewer = {place: ragged_operands.unrepeated(program, rows) for place, rows in shared.items() if rows}
    if call.target is SUMS or value(fewer[1]).shape[1] == value(fewer[2]).shape[1]:
        operands = [fewer.get(place, operand) for place, operand in enumerate(operands)]
    call.args = tuple(operands)


def _fits(program: Program, call: Node, config: Config) -> bool:
    operands = [value(tensor_argument(call, place)) for place in range(3)]
    itemsize = 4 if call.kwargs["in_fp32"] else operands[0].itemsize
    return config.shared_bytes(max(one.shape[2] for one in operands), itemsize) <= program.target.shared_memory


def _calls(program: Program, *kernels: Kernel) -> list[Node]:
    return [node for node in program.nodes if any(node.target is kernel for kernel in kernels)]


def _use_ragged_kernels(program: Program, knobs: Knobs) -> bool:
    if _calls(program, BLOCKS):
        _replace_masks(program)
    if not _calls(program, ATTENTION, SUMS):
        return False
    ragged_operands.share_log_sum_exps(program)
    for call in _calls(program, ATTENTION, SUMS):
        _read_narrowly(program, call)
    for call in _calls(program, SUMS):
        ragged_operands.take_over_factors(program, call, call, "factor")
    config = _TILINGS.get(str(knobs["tiling"]))
    for call in _calls(program, ATTENTION):
        ragged_operands.finish_results(program, call, may_round=not knobs["fp32_weights"])
        if config and _fits(program, call, config):
            set_knob(call, "config", config)
    program.prune()
    return True


def _knobs(programs: Sequence[Program]) -> KnobValues:
    tilings = [name for name, config in _TILINGS.items() if programs[0].target.is_hopper or not config.hopper]
    return {"tiling": [_USUAL, *tilings], "fp32_weights": [False, True]}


RAGGED_ATTENTION = Move(
    "ragged_attention",
    "attention within segments as one launch, on operands that are neither widened nor repeated",
    _use_ragged_kernels,
    runs_on=lambda target: target.has_bf16_cores,
    knobs=_knobs,
    priors=lambda _: [{"tiling": _USUAL, "fp32_weights": in_fp32} for in_fp32 in (False, True)],
    phase=Phase.PREPARATION,
)
