"""The products that end attention's backward pass over a ragged batch. Each recomputes its weights, a tile at a time.

A program has a tile of the result's rows, and walks along the other side of its segment. So one kernel serves sums over
keys and sums over queries, and no sum is atomic.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .plain import UNLIMITED, empty_sums
from .tiles import find_tile, load_rows, product, reach, room, store_rows, tile_count, with_dense_rows

_SHORT_SEGMENT = 128


class Tiling(NamedTuple):
    block: int  # rows of the result
    step: int  # rows of the other side
    stages: int
    warps: int = 4


def usual_tiling(size: int, length: int) -> Tiling:
    """Goes by the average segment. It fits in 99 KB, as on any card since Ampere."""
    if size <= 64:
        return Tiling(32, 16, 2, warps=2) if length <= _SHORT_SEGMENT else Tiling(64, 16, 2)
    return Tiling(32, 16, 1) if size <= 128 else Tiling(16, 16, 1)


@triton.jit
def _rows_of(operand: tl.tuple, token: tl.tensor, head: tl.tensor, exists: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """`SHAPE` is how many heads share one of the operand's, its size, and the room for that."""
    starts = operand[0] + token.to(tl.int64) * operand[1] + head // SHAPE[0] * operand[2]
    return load_rows(starts, exists, tl.constexpr(SHAPE[1]), tl.constexpr(SHAPE[2]))


@triton.jit
def _of_queries(
    numbers: tl.tensor, token: tl.tensor, exists: tl.tensor, HEADS: tl.constexpr, AXIS: tl.constexpr
) -> tl.tensor:
    return tl.expand_dims(tl.load(numbers + token.to(tl.int64) * HEADS, exists, 0.0).to(tl.float32), AXIS)


@triton.jit
def _paired(own: tl.tensor, other: tl.tensor) -> tl.tensor:
    return product(own, other.T, tl.zeros((own.shape[0], other.shape[0]), tl.float32))


@triton.jit(do_not_specialize=["segments", "own_tokens", "other_tokens"])
def _sum(
    own: tl.tuple,
    other: tl.tuple,
    own_second: tl.tuple,
    other_second: tl.tuple,
    x: tl.tuple,
    sums: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    own_offsets: tl.tensor,
    other_offsets: tl.tensor,
    segments: tl.tensor,
    own_tokens: tl.tensor,
    other_tokens: tl.tensor,
    scale: tl.tensor,
    factor: tl.tensor,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    OWN_SECOND: tl.constexpr,
    OTHER_SECOND: tl.constexpr,
    X: tl.constexpr,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    FROM_START: tl.constexpr,
    OVER_QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    first_row, start, length, other_start, other_length = find_tile(
        (own_offsets, own_tokens), (other_offsets, other_tokens), segments, tl.program_id(0) // HEADS, 1, BLOCK
    )
    if first_row >= length:
        return
    rows = first_row + tl.arange(0, BLOCK)
    is_real = rows < length
    shift = 0 if FROM_START else other_length - length
    end = tl.minimum(first_row + shift + BLOCK + AFTER, other_length)
    first = _rows_of(own, start + rows, head, is_real, OWN)
    if delta is not None:
        second = _rows_of(own_second, start + rows, head, is_real, OWN_SECOND)
    result = tl.zeros((BLOCK, tl.constexpr(X[2])), tl.float32)
    for step in range(tl.maximum(first_row + shift - BEFORE, 0), end, STEP):
        columns = step + tl.arange(0, STEP)
        exists = columns < end
        tokens = other_start + columns
        queries = tokens if OVER_QUERIES else start + rows
        is_query = exists if OVER_QUERIES else is_real
        scores = _paired(first, _rows_of(other, tokens, head, exists, OTHER)) * tl.cast(scale, tl.float32)
        weights = tl.exp(scores - _of_queries(lse + head, queries, is_query, HEADS, 1 - OVER_QUERIES))
        if delta is not None:
            products = _paired(second, _rows_of(other_second, tokens, head, exists, OTHER_SECOND))
            weights *= products - _of_queries(delta + head, queries, is_query, HEADS, 1 - OVER_QUERIES)
        ahead = columns[None, :] - (rows + shift)[:, None]
        weights = tl.where(exists[None, :] & (ahead >= -BEFORE) & (ahead <= AFTER), weights, 0.0)
        result = product(weights, _rows_of(x, tokens, head, exists, X), result)
    place = (start + rows).to(tl.int64) * HEADS + head
    store_rows(sums + place * X[1], result * tl.cast(factor, tl.float32), is_real, tl.constexpr(X[1]))


def weighted_sums(
    q: Tensor,
    k: Tensor,
    x: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    lse: Tensor,
    grad: Tensor | None,
    v: Tensor | None,
    delta: Tensor | None,
    scale: float,
    before: int = UNLIMITED,
    after: int = UNLIMITED,
    from_start: bool = False,
    factor: float = 1.0,
    over_queries: bool = False,
    tiling: Tiling | None = None,
) -> Tensor:
    """As `plain.weighted_sums`."""
    sums = empty_sums(q, k, x, over_queries)
    if not sums.numel():
        return sums
    heads = q.shape[1]
    segments = len(q_offsets) - 1
    side = -1 if over_queries else 1
    seconds = (q, k) if grad is None or v is None else (grad, v)
    operands = [with_dense_rows(one) for one in (*(q, k)[::side], *seconds[::side], x)]
    tiling = tiling or usual_tiling(max(one.shape[2] for one in operands), len(sums) // max(segments, 1))
    _sum[(tile_count(len(sums), segments, tiling.block) * heads,)](
        *((one, *one.stride()[:2]) for one in operands),
        sums,
        lse.contiguous(),
        None if delta is None else delta.contiguous(),
        *(q_offsets.contiguous(), kv_offsets.contiguous())[::side],
        segments,
        *(len(q), len(k))[::side],
        float(scale),
        float(factor),
        *((heads // one.shape[1], one.shape[2], room(one.shape[2])) for one in operands),
        *(reach(before), reach(after))[::side],
        from_start,
        int(over_queries),
        heads,
        tiling.block,
        tiling.step,
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )
    return sums
