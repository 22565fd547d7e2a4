"""The forward pass in Triton, for any card since Ampere."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .masks import Summary
from .operands import empty_heads
from .tiles import LOG2_E, Tiling, as_mask, as_operands, is_kept, masked, rows_of, seen_keys, write_rows


@triton.jit(do_not_specialize=["batches", "queries", "keys"])
def _attend(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    out: tl.tuple,
    log_sums: tl.tensor,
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
    head = tl.program_id(0) % HEADS
    batch = tl.program_id(0) // HEADS % batches
    # The last queries come first, since under a causal mask they have the most work.
    first = (tl.cdiv(queries, BLOCK) - 1 - tl.program_id(0) // (HEADS * batches)) * BLOCK
    plane = (batch, head, queries, keys)
    rows = first + tl.arange(0, BLOCK)
    own = rows_of(query, batch, head, rows, queries, SIZE, ROOM)
    factor = scale * LOG2_E
    level = tl.full((BLOCK,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    sums = tl.zeros((BLOCK, ROOM), tl.float32)
    start, stop = seen_keys(mask, plane, first, BLOCK, IS_CAUSAL)
    for step in range(start, stop, STEP):
        columns = step + tl.arange(0, STEP)
        scores = tl.dot(own, rows_of(key, batch, head // GROUP, columns, keys, SIZE, ROOM).T)
        scores = masked(scores, mask, plane, (first, step), IS_CAUSAL, 1)
        raised = tl.maximum(level, tl.max(scores, 1) * factor)
        base = tl.where(raised == float("-inf"), 0.0, raised)
        kept = tl.exp2(level - base)
        weights = tl.exp2(scores * factor - base[:, None])
        level = raised
        total = total * kept + tl.sum(weights, 1)
        if keep is not None:
            weights = tl.where(is_kept(keep, HEADS, plane, (first, step), scores.shape, 1), weights, 0.0)
        values = rows_of(value, batch, head // GROUP, columns, keys, SIZE, ROOM)
        sums = tl.dot(weights.to(values.dtype), values, sums * kept[:, None])
    write_rows(out, batch, head, rows, queries, sums * tl.where(total == 0, 0.0, keep_scale / total)[:, None], SIZE)
    log_sum = tl.where(total == 0, float("inf"), (level + tl.log2(total)) / LOG2_E)
    tl.store(log_sums + (batch * HEADS + head).to(tl.int64) * queries + rows, log_sum, rows < queries)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    is_causal: bool,
    mask: Summary | None,
    keep: Tensor | None,
    keep_scale: float,
) -> tuple[Tensor, Tensor]:
    """As `plain.attention`, for 16-bit operands with dense rows."""
    batch, heads, queries, size = query.shape
    tiling = Tiling(128, 64, 3, 8) if size <= 64 else Tiling(64, 64, 2, 4)
    out = empty_heads(query)
    log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
    _attend[(batch * heads * triton.cdiv(queries, tiling.block),)](
        *as_operands(query, key, value, out),
        log_sums,
        as_mask(mask),
        keep,
        batch,
        queries,
        key.shape[2],
        scale,
        keep_scale,
        heads,
        heads // key.shape[1],
        is_causal,
        **tiling.options(size),
    )
    return out, log_sums
