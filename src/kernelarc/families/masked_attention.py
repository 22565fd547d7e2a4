"""Attention under a mask as the kernel that reads the mask on the device, and skips what it hides."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, argument, aten, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns import fused_masks
from kernelarc.compiler.patterns.heads import before_widening, unrepeated_pair
from kernelarc.compiler.patterns.products import SETTLED
from kernelarc.compiler.patterns.softmax_chain import Attention, causal_fill, match
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.segments import AS_IT_IS
from kernelarc.families.attention_calls import is_quicker_on_the_library
from kernelarc.kernels.attention.masked import Config
from kernelarc.ops import softmax_attention
from kernelarc.problem.recipe import Knobs

_KERNEL = Kernel("kernels.attention.masked", "attention", softmax_attention.MASKED_ATTENTION)
_KNOBS = {"block_q": [64, 128], "block_k": [32, 64, 128], "stages": [2, 3, 4]}
_USUAL = ((64, 64, 3), (128, 128, 3), (64, 64, 2))
_LARGEST_SIZE = 256
_LARGEST_CAP = 1024  # it multiplies the error of the kernel's tanh


class _Call(NamedTuple):
    query: Node
    key: Node
    values: Node
    mask: Node
    options: dict[str, Any]
    doubts: list[Node] | None = None  # None: the kernel takes the reference's own mask, and no row needs repair


def _written_out(program: Program, found: Attention) -> _Call | None:
    """Without a soft cap, no mask or one that is always causal is left to the library, whose kernel is quicker."""
    masks = found.masks
    options: dict[str, Any] = {"scale": found.scale, "rounds": False}
    if found.under_tanh is not None:
        options["under_tanh"] = found.under_tanh
    elif not masks or causal_fill(program, found) is not None:
        return None
    if torch.float64 in found.dtypes or (found.under_tanh is not None and found.scale > _LARGEST_CAP):
        return None
    if any(mask.fill is None and not value(mask.node).is_floating_point() for mask in masks):  # it hides nothing
        return None
    query, keys, values = found.operands
    query, key, values = (before_widening(program, operand) for operand in (query, program.transposed(keys), values))
    if not masks:
        return _Call(query, key, values, program.call(aten.new_zeros.default, query, [1]), options)
    mask = masks[0]
    if len(masks) == 1 and mask.fill is not None:
        visible = program.call(aten.logical_not.default, mask.node) if mask.marks_hidden else mask.node
        return _Call(query, key, values, visible, options | {"fill": mask.fill})
    if len(masks) == 1 and mask.scale == 1 and mask.dtypes <= {value(query).dtype, torch.float32}:
        return _Call(query, key, values, mask.node, options | {"rounds": value(query).dtype in mask.dtypes})
    if not fused_masks.can_repair(program, found):
        return None
    merged, doubts = fused_masks.as_one_mask(program, found, torch.float32)
    return _Call(query, key, values, merged, options, doubts)


def _fused(node: Node) -> _Call | None:
    """A call that `plain_attention` has prepared for the library is left to it, where that is quicker."""
    mask = argument(node, "attn_mask")
    scale = argument(node, "scale")
    if mask is None or argument(node, "dropout_p") or argument(node, "is_causal") or (scale is not None and scale <= 0):
        return None
    query, key, values = (argument(node, name) for name in ("query", "key", "value"))
    if not value(query).numel():
        return None
    if node.meta.get(AS_IT_IS) and is_quicker_on_the_library(value(mask), value(key).shape[-2]):
        return None
    options = {"scale": scale or value(query).shape[-1] ** -0.5, "rounds": False, "hidden_row": 0.0}
    return _Call(query, key, values, mask, options)


def _with_one_head_axis(program: Program, call: _Call) -> _Call:
    """Queries may be [batch, key heads, group, length, size], with keys broadcast over the group."""
    query, key, values, mask = (value(node).shape for node in call[:4])
    if not (len(query) == len(key) == len(values) == 5 and key[:3] == values[:3] == (*query[:2], 1)):
        return call
    sizes = [1] * (5 - len(mask)) + list(mask)
    spread = call.mask
    if sizes[1:3] != [1, 1]:
        sizes[1:3] = query[1:3]
        spread = program.call(aten.expand.default, spread, sizes)
    return call._replace(
        query=program.call(aten.flatten.using_ints, call.query, 1, 2),
        key=program.call(aten.squeeze.dim, call.key, 2),
        values=program.call(aten.squeeze.dim, call.values, 2),
        mask=program.call(aten.reshape.default, spread, [sizes[0], sizes[1] * sizes[2], *sizes[3:]]),
    )


def _fits(call: _Call, result: torch.Tensor, config: Config, shared_memory: int) -> bool:
    query, key, values, mask = map(value, call[:4])
    if not (query.ndim == key.ndim == 4 >= mask.ndim and key.shape == values.shape and key.numel()):
        return False
    is_plain = query.dtype == key.dtype == values.dtype and query.dtype in (torch.bfloat16, torch.float16)
    batch, heads, _, size = query.shape
    room = 1 << (query.shape[3] - 1).bit_length()
    agrees = key.shape[0] == batch and heads % key.shape[1] == 0 and 0 < result.numel() == query.numel()
    needed = 2 * room * (config.block_q + 2 * config.stages * config.block_k)
    return is_plain and agrees and size % 8 == 0 and size <= _LARGEST_SIZE and needed < shared_memory


def _use_masked(program: Program, knobs: Knobs) -> bool:
    block_q, block_k, stages = (int(str(knobs[name])) for name in _KNOBS)
    changed = False
    config = Config(block_q, block_k, stages, warps=block_q // 16)
    for node in program.nodes:
        with program.before(node):
            is_fused = node.target is aten.scaled_dot_product_attention.default and not node.meta.get(SETTLED)
            found = match(node, may_be_capped=True)
            if not (call := _fused(node) if is_fused else found and _written_out(program, found)):
                continue
            call = _with_one_head_axis(program, call)
            result = value(node)
            if not _fits(call, result, config, program.target.shared_memory):
                continue
            options = call.options | {"config": config}
            like = value(call.query).transpose(1, 2).contiguous().transpose(1, 2)
            pair = unrepeated_pair(program, call.key, call.values)
            attended = program.call(_KERNEL, call.query, *pair, call.mask, like=like, **options)
            if result.ndim != 4:
                attended = program.call(aten.reshape.default, attended, list(result.shape))
            attended = program.cast(attended, result.dtype)
            if found and call.doubts is not None:
                attended = fused_masks.repaired(program, found, attended, call.doubts)
        program.replace(node, attended)
        changed = True
    program.prune()
    return changed


MASKED_ATTENTION = Move(
    "masked_attention",
    "grouped-query attention that reads its mask on the device, and skips the blocks that it hides",
    _use_masked,
    slot="attention",
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: _KNOBS,
    priors=lambda _: [dict(zip(_KNOBS, values, strict=True)) for values in _USUAL],
    phase=Phase.ATTENTION,
)
