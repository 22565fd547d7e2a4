"""The backward pass in Triton, for any card since Ampere. No sum is atomic, so its results are deterministic.

One kernel sums over the keys and one over the queries, and each makes the weights again.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .masks import Summary
from .tiles import (
    LOG2_E,
    Tiling,
    as_mask,
    as_operands,
    is_kept,
    masked,
    rows_of,
    seeing_queries,
    seen_keys,
    write_rows,
)


@triton.jit(do_not_specialize=["batches", "queries", "keys"])
def _for_queries(
    out: tl.tuple,
    of_query: tl.tuple,
    gradient: tl.tuple,
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    mask: tl.tuple,
    keep: tl.tensor,
    batches: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Also writes the `deltas`, each of which is a row of the output times its gradient."""
    head = tl.program_id(0) % HEADS
    batch = tl.program_id(0) // HEADS % batches
    first = (tl.cdiv(queries, BLOCK) - 1 - tl.program_id(0) // (HEADS * batches)) * BLOCK
    plane = (batch, head, queries, keys)
    rows = first + tl.arange(0, BLOCK)
    own = rows_of(query, batch, head, rows, queries, SIZE, ROOM)
    of_out = rows_of(gradient, batch, head, rows, queries, SIZE, ROOM)
    delta = tl.sum(of_out.to(tl.float32) * rows_of(out, batch, head, rows, queries, SIZE, ROOM).to(tl.float32), 1)
    places = (batch * HEADS + head).to(tl.int64) * queries + rows
    tl.store(deltas + places, delta, rows < queries)
    base = tl.load(log_sums + places, rows < queries, float("inf")) * LOG2_E
    sums = tl.zeros((BLOCK, ROOM), tl.float32)
    start, stop = seen_keys(mask, plane, first, BLOCK, IS_CAUSAL)
    for step in range(start, stop, STEP):
        columns = step + tl.arange(0, STEP)
        other = rows_of(key, batch, head // GROUP, columns, keys, SIZE, ROOM)
        scores = masked(tl.dot(own, other.T), mask, plane, (first, step), IS_CAUSAL, 1)
        weights = tl.exp2(scores * (scale * LOG2_E) - base[:, None])
        of_weights = tl.dot(of_out, rows_of(value, batch, head // GROUP, columns, keys, SIZE, ROOM).T)
        if keep is not None:
            stays = is_kept(keep, HEADS, plane, (first, step), scores.shape, 1)
            of_weights = tl.where(stays, of_weights * keep_scale, 0.0)
        sums = tl.dot((weights * (of_weights - delta[:, None])).to(other.dtype), other, sums)
    write_rows(of_query, batch, head, rows, queries, sums * scale, SIZE)


@triton.jit(do_not_specialize=["batches", "queries", "keys"])
def _for_keys(
    of_key: tl.tuple,
    of_value: tl.tuple,
    gradient: tl.tuple,
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    mask: tl.tuple,
    keep: tl.tensor,
    batches: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Its tiles are transposed: they have a row for each key."""
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    key_head = tl.program_id(0) % KEY_HEADS
    batch = tl.program_id(0) // KEY_HEADS % batches
    first = tl.program_id(0) // (KEY_HEADS * batches) * BLOCK
    rows = first + tl.arange(0, BLOCK)
    own = rows_of(key, batch, key_head, rows, keys, SIZE, ROOM)
    values = rows_of(value, batch, key_head, rows, keys, SIZE, ROOM)
    key_sums = tl.zeros((BLOCK, ROOM), tl.float32)
    value_sums = tl.zeros((BLOCK, ROOM), tl.float32)
    start, stop = seeing_queries(mask, (batch, key_head, queries, keys), first, IS_CAUSAL)
    for turn in range(tl.cdiv(tl.maximum(stop - start, 0), STEP) * GROUP):
        head = key_head * GROUP + turn % GROUP
        step = start + turn // GROUP * STEP
        plane = (batch, head, queries, keys)
        columns = step + tl.arange(0, STEP)
        places = (batch * HEADS + head).to(tl.int64) * queries + columns
        other = rows_of(query, batch, head, columns, queries, SIZE, ROOM)
        of_out = rows_of(gradient, batch, head, columns, queries, SIZE, ROOM)
        base = tl.load(log_sums + places, columns < queries, float("inf")) * LOG2_E
        delta = tl.load(deltas + places, columns < queries, 0.0)
        scores = masked(tl.dot(own, other.T), mask, plane, (step, first), IS_CAUSAL, 0)
        weights = tl.exp2(scores * (scale * LOG2_E) - base[None, :])
        of_weights = tl.dot(values, of_out.T)
        kept = weights
        if keep is not None:
            stays = is_kept(keep, HEADS, plane, (step, first), scores.shape, 0)
            kept = tl.where(stays, weights, 0.0)
            of_weights = tl.where(stays, of_weights * keep_scale, 0.0)
        value_sums = tl.dot(kept.to(of_out.dtype), of_out, value_sums)
        key_sums = tl.dot((weights * (of_weights - delta[None, :])).to(other.dtype), other, key_sums)
    write_rows(of_key, batch, key_head, rows, keys, key_sums * scale, SIZE)
    write_rows(of_value, batch, key_head, rows, keys, value_sums * keep_scale, SIZE)


def gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    scale: float,
    is_causal: bool,
    mask: Summary | None,
    keep: Tensor | None,
    keep_scale: float,
    results: Sequence[Tensor],
) -> None:
    """As `plain.gradients`, for 16-bit operands with dense rows."""
    batch, heads, queries, size = query.shape
    _, key_heads, keys, _ = key.shape
    tiling = Tiling(64, 64, 3 if size <= 64 else 2, 4)
    shared = (
        *as_operands(gradient, query, key, value),
        log_sums,
        torch.empty_like(log_sums),
        as_mask(mask),
        keep,
        batch,
        queries,
        keys,
        scale,
        keep_scale,
        heads,
        heads // key_heads,
        is_causal,
    )
    programs = batch * heads * triton.cdiv(queries, tiling.block)
    _for_queries[(programs,)](*as_operands(out, results[0]), *shared, **tiling.options(size))
    programs = batch * key_heads * triton.cdiv(keys, tiling.block)
    _for_keys[(programs,)](*as_operands(*results[1:]), *shared, **tiling.options(size))
