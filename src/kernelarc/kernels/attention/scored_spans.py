"""Which keys a block of queries must visit, and which of those need no mask.

A query's span runs from the first key that its mask does not hide to the last. Its gap is how far the mask puts all
other keys below one inside. They are skipped if no two scores can differ by as much.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

HIDDEN = -8192.0
_AT_ONCE = 256  # entries of a mask. A program is one warp, whose reductions need no barrier
_HIDDEN = tl.constexpr(HIDDEN)
_UNDERFLOW = tl.constexpr(128.0)  # so far under its row's peak, a score has a weight of zero
_FIRST, _STOP, _IS_CLEAR, _GAP, _FIELDS = (tl.constexpr(index) for index in range(5))


class Band(NamedTuple):
    """The spans of a mask that is known beforehand: query `i` sees the keys from `i + first` to `i + last`."""

    first: int
    last: int
    gap: float = math.inf  # the kernel itself applies an infinite one

    def is_causal(self, queries: int) -> bool:
        return self.first <= 1 - queries and self.last == 0

    def is_whole(self, queries: int, keys: int) -> bool:
        return self.first <= 1 - queries and self.last >= keys - 1


@triton.jit
def _find_spans(
    mask: tl.tensor,
    strides: tl.tuple,
    spans: tl.tensor,
    sizes: tl.tuple,
    factor: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    count, heads, queries, length = sizes
    wanted = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(wanted, count - 1)[:, None]
    starts = mask + rows // queries // heads * strides[0] + rows // queries % heads * strides[1]
    starts += rows % queries * strides[2]
    first = tl.full((ROWS, BLOCK), length, tl.int32)
    stop = tl.zeros((ROWS, BLOCK), tl.int32)
    zeros = tl.zeros((ROWS, BLOCK), tl.int32)
    top = tl.full((ROWS, BLOCK), float("-inf"), tl.float32)
    ceiling = tl.full((ROWS, BLOCK), float("-inf"), tl.float32)
    for start in tl.range(0, length, BLOCK, loop_unroll_factor=4):
        keys = start + tl.arange(0, BLOCK)[None, :]
        given = tl.load(starts + keys.to(tl.int64) * strides[3], keys < length)
        added = tl.where(given, 0.0, factor) if given.dtype == tl.int1 else given.to(tl.float32) * factor
        added = tl.where(keys < length, added, float("-inf"))
        is_hidden = added <= _HIDDEN  # a NaN must reach the result
        first = tl.where(is_hidden, first, tl.minimum(first, keys))
        stop = tl.where(is_hidden, stop, keys + 1)
        zeros += (added == 0).to(tl.int32)
        top = tl.maximum(top, added)
        ceiling = tl.where(is_hidden, tl.maximum(ceiling, added), ceiling)
    row_first = tl.min(first, 1)
    row_stop = tl.max(stop, 1)
    row_top = tl.max(top, 1)
    row_ceiling = tl.max(ceiling, 1)
    # The reference's rounding to 16 bits may close a small gap.
    gap = (row_top - tl.abs(row_top) / 128) - row_ceiling * (127 / 128)
    own = spans + wanted * _FIELDS
    tl.store(own + _FIRST, row_first, wanted < count)
    tl.store(own + _STOP, row_stop, wanted < count)
    tl.store(own + _IS_CLEAR, (tl.sum(zeros, 1) == row_stop - row_first).to(tl.float32), wanted < count)
    tl.store(own + _GAP, tl.where(row_ceiling == float("-inf"), float("inf"), gap), wanted < count)


def find_spans(mask: Tensor, factor: float) -> Tensor:
    """Returns each row's first key, its last plus one, whether all between are zero, and its gap.

    The mask has four axes, and up to 2**24 keys. It is added `factor` times. A boolean one is `factor` where false.
    """
    batch, heads, queries, length = mask.shape
    count = batch * heads * queries
    spans = mask.new_empty((batch, heads, queries, _FIELDS.value), dtype=torch.float32)
    block = min(_AT_ONCE, triton.next_power_of_2(length))
    rows = _AT_ONCE // block
    _find_spans[(triton.cdiv(count, rows),)](
        mask, mask.stride(), spans, (count, heads, queries, length), factor, rows, block, num_warps=1
    )
    return spans


@triton.jit
def spans_of(place: tl.tuple, band: tl.tuple, spans: tl.tuple, length: tl.tensor, reach: tl.tensor) -> tl.tuple:
    """Returns the range of keys that count for each query, and the range that is clear for all of them.

    No score of a query is further from zero than its `reach`, before the mask.
    """
    batch, heads, queries = place
    first = tl.zeros(queries.shape, tl.int32)
    stop = first + length
    is_clear = first == 0
    gap = tl.full(queries.shape, float("inf"), tl.float32)
    if band is not None:
        first = tl.maximum(queries + band[0], 0)
        stop = tl.minimum(queries + band[1] + 1, length)
        gap = tl.minimum(gap, band[2])
        gap = tl.where((first < stop) | (gap == float("inf")), gap, 0.0)
    if spans is not None:
        own = spans[0] + batch * spans[1] + heads * spans[2] + queries * spans[3]
        first = tl.load(own + _FIRST).to(tl.int32)
        stop = tl.load(own + _STOP).to(tl.int32)
        is_clear = tl.load(own + _IS_CLEAR) > 0
        gap = tl.load(own + _GAP)
    clear = (tl.max(first), tl.min(tl.where(is_clear, stop, 0)))
    skips = (gap == float("inf")) | (gap > 3 * reach + _UNDERFLOW)
    return tl.where(skips, first, 0), tl.where(skips, stop, length), clear
