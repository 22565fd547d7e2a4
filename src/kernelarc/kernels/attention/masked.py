"""Grouped-query attention under a mask that is an input, and so may hold anything.

The mask is read once on the device, and its tiles sorted: hidden ones are skipped, clear ones need no mask, and only
the mixed ones read it again. The host never waits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# A key that the mask puts this far below another gets a weight of zero, unless their scores are thousands apart.
_HIDING_GAP = tl.constexpr(8192.0)
_LOG2_E = tl.constexpr(1.4426950408889634)
_TOP, _REACHED, _IS_FLAT, _MEASURES = (tl.constexpr(index) for index in range(4))


class Config(NamedTuple):
    block_q: int = 64
    block_k: int = 64
    stages: int = 3
    warps: int = 4


@triton.jit
def _in_tile(tile: tl.tensor, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, BLOCK_Q)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    return tile.to(tl.int64) * (BLOCK_Q * BLOCK_K) + within


@triton.jit
def _measure_tiles(
    mask: tl.tensor, strides: tl.tuple, measures: tl.tensor, tiles: tl.tensor, heads: tl.tensor,
    queries: tl.tensor, length: tl.tensor, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Of each tile: its largest value, the value that every row reaches, and whether all are equal.

    Unless they are, it is copied to `tiles` as numbers to add, aligned and padded: the attention loop has no edges.
    """
    tile, across, down = tl.program_id(0), tl.cdiv(length, BLOCK_K), tl.cdiv(queries, BLOCK_Q)
    plane, keys = (tile // across // down).to(tl.int64), (tile % across * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    rows = tl.minimum(tile // across % down * BLOCK_Q + tl.arange(0, BLOCK_Q), queries - 1)[:, None]
    start = mask + plane // heads * strides[0] + plane % heads * strides[1]
    values = tl.load(start + rows.to(tl.int64) * strides[2] + keys.to(tl.int64) * strides[3], keys < length)
    values = tl.where(values, 0.0, float("-inf")) if values.dtype == tl.int1 else values.to(tl.float32)
    values = tl.where(keys < length, values, float("-inf"))
    peaks = tl.max(tl.where(values == values, values, float("inf")), 1)  # a NaN must reach the result
    top = tl.max(peaks)
    is_flat = tl.min((values == top).to(tl.float32))
    tl.store(measures + _MEASURES * tile + _TOP, top)
    tl.store(measures + _MEASURES * tile + _REACHED, tl.min(peaks))
    tl.store(measures + _MEASURES * tile + _IS_FLAT, is_flat)
    if is_flat == 0:
        tl.store(tiles + _in_tile(tile, BLOCK_Q, BLOCK_K), values)


@triton.jit
def _list_tiles(measures: tl.tensor, lists: tl.tensor, across: tl.tensor, ROOM: tl.constexpr) -> None:
    """For each block of queries: how many tiles are clear and how many not hidden; then those, the clear first."""
    columns = tl.arange(0, ROOM)
    own, exists = measures + _MEASURES * (tl.program_id(0) * across + columns), columns < across
    top, reached = tl.load(own + _TOP, exists, float("-inf")), tl.max(tl.load(own + _REACHED, exists, float("-inf")))
    # Hiding is relative: a row that a finite mask hides wholly attends to every key alike.
    is_seen = (top > float("-inf")) & ~(reached - top >= _HIDING_GAP)
    clear = (is_seen & (top == 0) & (tl.load(own + _IS_FLAT, exists, 0) > 0)).to(tl.int32)
    mixed = is_seen.to(tl.int32) - clear
    listed = lists + tl.program_id(0) * (across + 2)
    tl.store(listed, tl.sum(clear))
    tl.store(listed + 1, tl.sum(clear + mixed))
    tl.store(listed + 1 + tl.where(clear > 0, tl.cumsum(clear), tl.sum(clear) + tl.cumsum(mixed)), columns, is_seen)


@triton.jit
def _rows(tensor: tl.tensor_descriptor, batch: tl.tensor, head: tl.tensor, first: tl.tensor) -> tl.tensor:
    block = tensor.load([batch, head, first, 0])
    return block.reshape(block.shape[2], block.shape[3])


@triton.jit
def _scores(query: tl.tensor, keys: tl.tensor, under_tanh: tl.tensor) -> tl.tensor:
    scores = tl.dot(query, keys.T)
    if under_tanh is not None:  # the instruction for tanh errs by 5e-4, which a cap of 50 would multiply
        scores = 1 - 2 / (tl.exp2(scores * (under_tanh * (2 * _LOG2_E))) + 1)
    return scores


@triton.jit
def _attend(
    q: tl.tensor_descriptor, k: tl.tensor_descriptor, v: tl.tensor_descriptor, out: tl.tensor_descriptor,
    measures: tl.tensor, tiles: tl.tensor, lists: tl.tensor, mask_batches: tl.tensor, mask_heads: tl.tensor,
    scale: tl.tensor, under_tanh: tl.tensor, heads: tl.tensor, group: tl.tensor, down: tl.tensor, across: tl.tensor,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    # Under a causal mask the last queries have the most work, so they start first.
    head, block = tl.program_id(0) % heads, down - 1 - tl.program_id(0) // heads % down
    batch = tl.program_id(0) // heads // down
    mask_row = (batch % mask_batches * mask_heads + head % mask_heads) * down + block
    listed = lists + mask_row * (across + 2)
    clear, seen, query = tl.load(listed), tl.load(listed + 1), _rows(q, batch, head, block * BLOCK_Q)
    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    total, result = tl.zeros((BLOCK_Q,), tl.float32), tl.zeros(query.shape, tl.float32)
    for index in range(clear):
        first = tl.load(listed + 2 + index) * BLOCK_K
        scores = _scores(query, _rows(k, batch, head // group, first), under_tanh)
        last_peak, peak = peak, tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, kept = tl.exp2(scores * (scale * _LOG2_E) - (peak * _LOG2_E)[:, None]), tl.exp(last_peak - peak)
        total = total * kept + tl.sum(weights, 1)
        result = tl.dot(weights.to(query.dtype), _rows(v, batch, head // group, first), result * kept[:, None])
    for index in tl.range(clear, seen, num_stages=2):
        column = tl.load(listed + 2 + index)
        tile, first = mask_row * across + column, column * BLOCK_K
        top, is_flat = tl.load(measures + _MEASURES * tile + _TOP), tl.load(measures + _MEASURES * tile + _IS_FLAT) > 0
        added = tl.where(is_flat, top, tl.load(tiles + _in_tile(tile, BLOCK_Q, BLOCK_K), ~is_flat).to(tl.float32))
        scores = _scores(query, _rows(k, batch, head // group, first), under_tanh) * scale + added
        if ROUNDS:
            scores = scores.to(query.dtype).to(tl.float32)
        last_peak, peak = peak, tl.maximum(peak, tl.max(scores, 1))
        level = tl.where(peak == float("-inf"), 0.0, peak)
        weights, kept = tl.exp(scores - level[:, None]), tl.exp(last_peak - level)
        total = total * kept + tl.sum(weights, 1)
        result = tl.dot(weights.to(query.dtype), _rows(v, batch, head // group, first), result * kept[:, None])
    result = (result * (1 / tl.where(total == 0, 1.0, total))[:, None]).to(query.dtype)
    out.store([batch, head, block * BLOCK_Q, 0], result[None, None, :, :])


def _described(tensor: Tensor, rows: int) -> TensorDescriptor:
    """For Hopper's copy engine. On other cards Triton turns that back into pointers."""
    *outer, inner = tensor.stride()
    if inner != 1 or tensor.data_ptr() % 16 or any(stride % 8 or not stride for stride in outer):
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    return TensorDescriptor.from_tensor(tensor, [1, 1, rows, max(16, triton.next_power_of_2(tensor.shape[3]))])


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *, scale: float, rounds: bool, config: Config,
    under_tanh: float | None = None,
) -> Tensor:  # fmt: skip
    """As `scaled_dot_product_attention` with `enable_gqa`, on 16-bit [batch, heads, length, size]; 8 divides `size`.

    `scale` is positive. With `rounds`, a masked score is rounded to 16 bits, in which a mask of -10,000 swallows it.
    A soft cap makes the scores `scale * tanh(under_tanh * query @ key.mT)`.
    The result is laid out as [batch, length, heads, size], which is how the next projection reads it.
    """
    (batch, heads, queries, size), length, (block_q, block_k) = query.shape, key.shape[2], config[:2]
    mask = mask.expand(batch, heads, queries, length)
    planes = [mask.shape[axis] if mask.stride(axis) else 1 for axis in (0, 1)]
    down, across = triton.cdiv(queries, block_q), triton.cdiv(length, block_k)
    mask_rows = planes[0] * planes[1] * down
    measures = mask.new_empty((mask_rows, across, _MEASURES.value), dtype=torch.float32)
    tiles = (query if mask.dtype == torch.bool else mask).new_empty((mask_rows, across, block_q, block_k))
    lists = mask.new_empty((mask_rows, across + 2), dtype=torch.int32)
    out = query.new_empty((batch, queries, heads, size)).transpose(1, 2)
    _measure_tiles[(mask_rows * across,)](
        mask, mask.stride(), measures, tiles, planes[1], queries, length, block_q, block_k, num_warps=block_q // 32
    )
    _list_tiles[(mask_rows,)](measures, lists, across, triton.next_power_of_2(across), num_warps=1)
    _attend[(batch * heads * down,)](
        _described(query, block_q), _described(key, block_k), _described(value, block_k), _described(out, block_q),
        measures, tiles, lists, *planes, scale, under_tanh, heads, heads // key.shape[1], down, across,
        block_q, block_k, rounds, num_stages=config.stages, num_warps=config.warps,
    )  # fmt: skip
    return out
