"""Grouped-query attention under a mask that is an input, and so may hold anything.

The mask is read once on the device, and its tiles sorted: hidden ones are skipped, clear ones need no mask, and only
the mixed ones read it again. A block of queries whose scores could undo the hiding skips nothing. The host never waits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# A key that the mask puts this far below another gets a weight of zero, unless a score is beyond `_TAME`.
_HIDING_GAP = tl.constexpr(8192.0)
_TAME = tl.constexpr(3900.0)
_MEASURED_KEYS = tl.constexpr(32)
_LOG2_E = tl.constexpr(1.4426950408889634)
_TOP, _REACHED, _IS_FLAT, _MEASURES = (tl.constexpr(index) for index in range(4))
_CLEAR, _SEEN, _FINITE, _COUNTS = (tl.constexpr(index) for index in range(4))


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
def _largest_square(rows: tl.tensor) -> tl.tensor:
    """Of the rows' lengths. A row with a NaN is left out, since no bound on its scores would change a result."""
    squares = tl.sum(rows.to(tl.float32) * rows.to(tl.float32), 1)
    return tl.max(tl.where(squares == squares, squares, 0.0))


@triton.jit
def _measure_tile(
    mask: tl.tensor,
    strides: tl.tuple,
    measures: tl.tensor,
    tiles: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    fill: tl.tensor,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Its largest value, the value that every row reaches, and whether all are equal.

    Unless they are, it is copied to `tiles`, aligned and padded with `-inf`: the attention loop has no edges.
    """
    tile = tl.program_id(0)
    across = tl.cdiv(length, BLOCK_K)
    down = tl.cdiv(queries, BLOCK_Q)
    plane = (tile // across // down).to(tl.int64)
    keys = (tile % across * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    rows = tl.minimum(tile // across % down * BLOCK_Q + tl.arange(0, BLOCK_Q), queries - 1)[:, None]
    start = mask + plane // heads * strides[0] + plane % heads * strides[1]
    given = tl.load(start + rows.to(tl.int64) * strides[2] + keys.to(tl.int64) * strides[3], keys < length)
    # The copy of a boolean mask has -1 for the fill, which 16 bits may not hold.
    copied = tl.where(given, 0.0, -1.0) if fill is not None else given.to(tl.float32)
    copied = tl.where(keys < length, copied, float("-inf"))
    values = tl.where(copied == 0, 0.0, copied * -fill) if fill is not None else copied
    peaks = tl.max(tl.where(values == values, values, float("inf")), 1)  # a NaN must reach the result
    top = tl.max(peaks)
    is_flat = tl.min((values == top).to(tl.float32))
    tl.store(measures + _MEASURES * tile + _TOP, top)
    tl.store(measures + _MEASURES * tile + _REACHED, tl.min(peaks))
    tl.store(measures + _MEASURES * tile + _IS_FLAT, is_flat)
    if is_flat == 0:
        tl.store(tiles + _in_tile(tile, BLOCK_Q, BLOCK_K), copied)


@triton.jit
def _measure_keys(
    key: tl.tensor,
    strides: tl.tuple,
    squares: tl.tensor,
    index: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    across = tl.cdiv(length, _MEASURED_KEYS)
    plane = (index // across).to(tl.int64)
    rows = (index % across * _MEASURED_KEYS + tl.arange(0, _MEASURED_KEYS))[:, None]
    columns = tl.arange(0, ROOM)[None, :]
    start = key + plane // heads * strides[0] + plane % heads * strides[1]
    found = tl.load(start + rows.to(tl.int64) * strides[2] + columns, (rows < length) & (columns < SIZE), 0.0)
    tl.store(squares + index, _largest_square(found))


@triton.jit
def _measure(
    mask: tl.tensor,
    strides: tl.tuple,
    measures: tl.tensor,
    tiles: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    fill: tl.tensor,
    tile_count: tl.tensor,
    key: tl.tensor,
    key_strides: tl.tuple,
    squares: tl.tensor,
    key_heads: tl.tensor,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """The mask's tiles and then the keys, in one launch."""
    if tl.program_id(0) < tile_count:
        _measure_tile(mask, strides, measures, tiles, heads, queries, length, fill, BLOCK_Q, BLOCK_K)
    else:
        _measure_keys(key, key_strides, squares, tl.program_id(0) - tile_count, key_heads, length, SIZE, ROOM)


@triton.jit
def _list_tiles(
    measures: tl.tensor,
    lists: tl.tensor,
    across: tl.tensor,
    mask_rows: tl.tensor,
    squares: tl.tensor,
    key_squares: tl.tensor,
    measured: tl.tensor,
    ROOM: tl.constexpr,
) -> None:
    """For each block of queries: how many tiles are clear, not hidden, and not all `-inf`; then those, in that order.

    Further programs each find the longest key of a head.
    """
    columns = tl.arange(0, ROOM)
    if tl.program_id(0) >= mask_rows:
        plane = tl.program_id(0) - mask_rows
        tl.store(key_squares + plane, tl.max(tl.load(squares + plane * measured + columns, columns < measured, 0.0)))
        return
    own = measures + _MEASURES * (tl.program_id(0) * across + columns)
    exists = columns < across
    top = tl.load(own + _TOP, exists, float("-inf"))
    reached = tl.max(tl.load(own + _REACHED, exists, float("-inf")))
    is_finite = top > float("-inf")
    # Hiding is relative: a row that a finite mask hides wholly attends to every key alike. BF16 may close a small gap.
    gap = (reached - tl.abs(reached) / 128) - (top + tl.where(is_finite, tl.abs(top), 0.0) / 128)
    is_seen = is_finite & ~(gap >= _HIDING_GAP)
    clear = (is_seen & (top == 0) & (tl.load(own + _IS_FLAT, exists, 0) > 0)).to(tl.int32)
    mixed = is_seen.to(tl.int32) - clear
    hidden = (is_finite & ~is_seen).to(tl.int32)
    listed = lists + tl.program_id(0) * (across + _COUNTS)
    tl.store(listed + _CLEAR, tl.sum(clear))
    tl.store(listed + _SEEN, tl.sum(clear + mixed))
    tl.store(listed + _FINITE, tl.sum(clear + mixed + hidden))
    place = tl.where(clear > 0, tl.cumsum(clear), tl.sum(clear) + tl.cumsum(mixed))
    place = tl.where(is_seen, place, tl.sum(clear + mixed) + tl.cumsum(hidden))
    tl.store(listed + _COUNTS - 1 + place, columns, is_finite)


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
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    measures: tl.tensor,
    tiles: tl.tensor,
    lists: tl.tensor,
    mask_batches: tl.tensor,
    mask_heads: tl.tensor,
    scale: tl.tensor,
    under_tanh: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    key_squares: tl.tensor,
    fill: tl.tensor,
    hidden_row: tl.tensor,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    # Under a causal mask the last queries have the most work, so they start first.
    head = tl.program_id(0) % heads
    block = down - 1 - tl.program_id(0) // heads % down
    batch = tl.program_id(0) // heads // down
    mask_row = (batch % mask_batches * mask_heads + head % mask_heads) * down + block
    listed = lists + mask_row * (across + _COUNTS)
    clear = tl.load(listed + _CLEAR)
    seen = tl.load(listed + _SEEN)
    finite = tl.load(listed + _FINITE)
    key_square = tl.load(key_squares + (batch * heads + head) // group)
    query = _rows(q, batch, head, block * BLOCK_Q)
    if under_tanh is None:
        # Large scores may outweigh a mask, and the first loop would not cancel them against their peak exactly.
        is_tame = tl.sqrt(_largest_square(query)) * tl.sqrt(key_square) * scale < _TAME
        clear = tl.where(is_tame, clear, 0)
        seen = tl.where(is_tame, seen, finite)
    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    result = tl.zeros(query.shape, tl.float32)
    for index in range(clear):
        first = tl.load(listed + _COUNTS + index) * BLOCK_K
        scores = _scores(query, _rows(k, batch, head // group, first), under_tanh)
        last_peak = peak
        peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * (scale * _LOG2_E) - (peak * _LOG2_E)[:, None])
        kept = tl.exp(last_peak - peak)
        total = total * kept + tl.sum(weights, 1)
        result = tl.dot(weights.to(query.dtype), _rows(v, batch, head // group, first), result * kept[:, None])
    for index in tl.range(clear, seen, num_stages=2):
        column = tl.load(listed + _COUNTS + index)
        tile = mask_row * across + column
        first = column * BLOCK_K
        top = tl.load(measures + _MEASURES * tile + _TOP)
        is_flat = tl.load(measures + _MEASURES * tile + _IS_FLAT) > 0
        copied = tl.load(tiles + _in_tile(tile, BLOCK_Q, BLOCK_K), ~is_flat).to(tl.float32)
        scores = _scores(query, _rows(k, batch, head // group, first), under_tanh) * scale
        if fill is not None:
            copied = tl.where(is_flat, tl.where(top == 0, 0.0, -1.0), copied)
            scores = tl.where(copied == 0, scores, copied * -fill)
        else:
            added = tl.where(is_flat, top, copied)
            if under_tanh is not None:  # an infinite query has finite scores, but NaN with the padding
                scores = tl.where(added == float("-inf"), 0.0, scores)
            scores += added
        if ROUNDS:
            scores = scores.to(query.dtype).to(tl.float32)
        last_peak = peak
        peak = tl.maximum(peak, tl.max(scores, 1))
        level = tl.where(peak == float("-inf"), 0.0, peak)
        weights = tl.exp(scores - level[:, None])
        kept = tl.exp(last_peak - level)
        total = total * kept + tl.sum(weights, 1)
        result = tl.dot(weights.to(query.dtype), _rows(v, batch, head // group, first), result * kept[:, None])
    result = (result * tl.where(total == 0, hidden_row, 1 / total)[:, None]).to(query.dtype)
    out.store([batch, head, block * BLOCK_Q, 0], result[None, None, :, :])


def _aligned(tensor: Tensor) -> Tensor:
    *outer, inner = tensor.stride()
    if inner != 1 or tensor.data_ptr() % 16 or any(stride % 8 or not stride for stride in outer):
        return tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor


def _room(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _described(tensor: Tensor, rows: int) -> TensorDescriptor:
    """For Hopper's copy engine. On other cards Triton turns that back into pointers."""
    return TensorDescriptor.from_tensor(_aligned(tensor), [1, 1, rows, _room(tensor.shape[3])])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    *,
    scale: float,
    rounds: bool,
    config: Config,
    under_tanh: float | None = None,
    fill: float = -torch.inf,
    hidden_row: float = torch.nan,
) -> Tensor:
    """As `scaled_dot_product_attention` with `enable_gqa`, on 16-bit [batch, heads, length, size]; 8 divides `size`.

    `scale` is positive. With `rounds`, a masked score is rounded to 16 bits, in which a mask of -10,000 swallows it.
    A soft cap makes the scores `scale * tanh(under_tanh * query @ key.mT)`, with a scale under 3,900.
    Where a boolean mask is false, the score is `fill`. A row that is all `-inf` gives `hidden_row`, NaN or zero.
    The result is laid out as [batch, length, heads, size], which is how the next projection reads it.
    """
    batch, heads, queries, size = query.shape
    length = key.shape[2]
    block_q, block_k = config[:2]
    mask = mask.expand(batch, heads, queries, length)
    planes = [mask.shape[axis] if mask.stride(axis) else 1 for axis in (0, 1)]
    down = triton.cdiv(queries, block_q)
    across = triton.cdiv(length, block_k)
    mask_rows = planes[0] * planes[1] * down
    measures = mask.new_empty((mask_rows, across, _MEASURES.value), dtype=torch.float32)
    tiles = (query if mask.dtype == torch.bool else mask).new_empty((mask_rows, across, block_q, block_k))
    lists = mask.new_empty((mask_rows, across + _COUNTS.value), dtype=torch.int32)
    out = query.new_empty((batch, queries, heads, size)).transpose(1, 2)
    key = _aligned(key)
    key_planes = batch * key.shape[1]
    measured = triton.cdiv(length, _MEASURED_KEYS.value)
    squares = mask.new_empty((key_planes, measured), dtype=torch.float32)
    key_squares = mask.new_empty(key_planes, dtype=torch.float32)
    filled = fill if mask.dtype == torch.bool else None
    _measure[(mask_rows * across + squares.numel(),)](
        mask,
        mask.stride(),
        measures,
        tiles,
        planes[1],
        queries,
        length,
        filled,
        mask_rows * across,
        key,
        key.stride(),
        squares,
        key.shape[1],
        block_q,
        block_k,
        size,
        _room(size),
        num_warps=block_q // 32,
    )
    room = triton.next_power_of_2(max(across, measured))
    _list_tiles[(mask_rows + key_planes,)](
        measures, lists, across, mask_rows, squares, key_squares, measured, room, num_warps=1
    )
    _attend[(batch * heads * down,)](
        _described(query, block_q),
        _described(key, block_k),
        _described(value, block_k),
        _described(out, block_q),
        measures,
        tiles,
        lists,
        *planes,
        scale,
        under_tanh,
        heads,
        heads // key.shape[1],
        down,
        across,
        key_squares,
        filled,
        hidden_row,
        block_q,
        block_k,
        rounds,
        num_stages=config.stages,
        num_warps=config.warps,
    )
    return out
