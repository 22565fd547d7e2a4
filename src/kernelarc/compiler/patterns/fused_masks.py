"""The masks of written-out attention as the one that a fused kernel adds, and the rows on which that may be wrong.

A fused kernel cannot fill a score, and does not round a masked one as the reference does. So it gets `-inf` for each
fill, and the rows on which that could show are computed again, step by step.
"""

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, aten, value
from kernelarc.compiler.patterns.softmax_chain import Attention, Mask
from kernelarc.compiler.program import Program
from kernelarc.ops.softmax_attention import REPAIR_ATTENTION

_REPAIR_ON_GPU = Kernel("kernels.attention.fused", "repair", REPAIR_ATTENTION, overwrites=True)
_REPAIR_ON_HOST = Kernel("kernels.attention.blocked", "repair", REPAIR_ATTENTION, needs_gpu=False, overwrites=True)
_LARGEST_REPAIRED_SIZE = 256
_ABSORBING = 64.0  # where a row's largest mask is this far from zero, the sum's rounding may swallow the scores
_SWALLOWING = -8192.0  # in 16 bits, a key under such a mask has lost its score, should it count after all
_UNDERFLOW = 128.0  # so far under its row's peak, a score has a weight of zero
_LARGEST_FP32 = torch.finfo(torch.float32).max


def can_repair(program: Program, found: Attention) -> bool:
    if not program.target.is_gpu:
        return True
    query, _, values = map(value, found.operands)
    fits = max(query.shape[-1], values.shape[-1]) <= _LARGEST_REPAIRED_SIZE
    return fits and value(found.result).ndim <= 4 and torch.float64 not in found.dtypes


def repaired(program: Program, found: Attention, attended: Node, doubts: list[Node]) -> Node:
    """`attended` has the shape and the dtype of the result."""
    kernel = _REPAIR_ON_GPU if program.target.is_gpu else _REPAIR_ON_HOST
    query, keys, values = found.operands
    operands = (attended, query, program.transposed(keys), values)
    return program.call(kernel, *operands, found.kernel_steps, doubts, like=value(attended))


def as_one_mask(program: Program, found: Attention, dtype: torch.dtype) -> tuple[Node, list[Node]]:
    """The mask to add, and the doubts about it. A doubt is true on some of the rows, as [..., queries, 1]."""
    masks = found.masks
    wide = torch.float64 if torch.float64 in found.dtypes else torch.float32
    added = [mask for mask in masks if mask.fill is None]
    is_as_given = len(added) == 1 and added[0].scale == 1 and value(added[0].node).dtype == dtype
    total = None
    for mask in added:
        term = mask.node if is_as_given else _scaled(program, mask, wide)
        total = term if total is None else program.call(aten.add.Tensor, total, term)
    if total is None:
        total = program.call(aten.new_zeros.default, masks[0].node, [1], dtype=dtype)
    doubts = []
    for index, mask in enumerate(masks):
        if mask.fill is not None:
            hidden = mask.node if mask.marks_hidden else program.call(aten.logical_not.default, mask.node)
            total = program.call(aten.where.ScalarSelf, hidden, -math.inf, total)
            later = [_scaled(program, other, wide) for other in masks[index:] if other.fill is None]
            doubts += where_hidden_keys_count(program, found, mask.fill, later)
    top = _row_tops(program, total)
    doubts.append(_unless_below(program, program.call(aten.abs.default, top), _ABSORBING))
    if value(total).dtype != dtype:  # the entries that matter are then near zero, and lose little to the cast
        total = program.cast(program.call(aten.sub.Tensor, total, top), dtype)
    if added and any(each.itemsize == 2 for each in found.dtypes):
        doubts += where_hidden_keys_count(program, found, _SWALLOWING)
    return total, doubts


def _scaled(program: Program, mask: Mask, dtype: torch.dtype) -> Node:
    term = program.cast(mask.node, dtype)
    return term if mask.scale == 1 else program.call(aten.mul.Tensor, term, mask.scale)


def _row_tops(program: Program, node: Node) -> Node:
    return program.call(aten.amax.default, node, [-1], True)


def _unless_below(program: Program, node: Node, limit: float) -> Node:
    """True for NaN too."""
    return program.call(aten.logical_not.default, program.call(aten.lt.Scalar, node, limit))


def where_hidden_keys_count(program: Program, found: Attention, fill: float, later: Sequence[Node] = ()) -> list[Node]:
    """The rows whose scores may be so large that `fill`, with the `later` masks added, leaves a weight."""
    allowed = -fill - _ABSORBING - _UNDERFLOW
    any_score = math.inf if torch.float64 in found.dtypes else found.scale * _LARGEST_FP32
    if found.under_tanh is not None:
        any_score = found.scale
    if fill == -math.inf or (2 * any_score < allowed and not later):
        return []
    wide = torch.promote_types(value(found.product).dtype, torch.float32)
    query, keys, _ = found.operands
    query_norms = program.call(aten.linalg_vector_norm.default, query, 2, [-1], True, dtype=wide)
    key_norms = program.call(aten.linalg_vector_norm.default, keys, 2, [-2], True, dtype=wide)
    # A hidden score may be as far above zero as a visible one is below. The rest is for their rounding.
    reach = program.call(aten.mul.Tensor, _row_tops(program, key_norms), 3 * found.scale * (found.under_tanh or 1))
    reach = program.call(aten.mul.Tensor, query_norms, reach)
    for term in later:
        reach = program.call(aten.add.Tensor, reach, _row_tops(program, term))
    return [_unless_below(program, reach, allowed)]
