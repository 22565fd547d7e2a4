"""Attention over a ragged batch as one launch. The host never reads an offset.

A tile's rows are the heads of a group, query after query, so that one read of the keys serves them all.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import hopper
from .plain import UNLIMITED, empty_results
from .tiles import FAR, find_tile, load_rows, product, reach, room, store_rows, tile_count, with_dense_rows

_LOWEST = tl.constexpr(-3e38)  # a peak to start from, which a score of -inf can be taken from
_SMALLEST_SCALE = 1e-30  # hidden scores are infinite, and must stay so
_SHORT_SEGMENT = 96  # keys, up to which the CUDA kernel's blocks of 128 are mostly empty
_FEW_KEYS = 64  # of a whole batch, for which there is a CUDA kernel that starts sooner


class Config(NamedTuple):
    block_q: int = 64
    block_k: int = 64
    stages: int = 2
    hopper: bool = False  # the CUDA kernel, wherever it covers the inputs

    def shared_bytes(self, size: int, itemsize: int) -> int:
        copies = 1 if itemsize == 2 else 2  # FP32 is multiplied in two parts
        return itemsize * room(size) * (copies * self.block_q + 2 * (self.stages + copies - 1) * self.block_k)


def usual_config(q: Tensor, k: Tensor, v: Tensor, segments: int, in_fp32: bool, is_causal: bool) -> Config:
    """Goes by the average segment. It fits in 99 KB, as on any card since Ampere."""
    size = max(q.shape[2], v.shape[2])
    is_long = len(k) > _SHORT_SEGMENT * segments
    if q.itemsize > 2 or in_fp32:
        return Config(64, 32 if is_long else 16, 2) if size <= 64 else Config(32 if size <= 128 else 16, 16, 2)
    rows = len(q) * (q.shape[1] // k.shape[1]) // max(segments, 1)
    is_tiny = is_causal and len(k) <= _FEW_KEYS
    block_k = 32 if size > 128 or (is_causal and not is_long) else 64
    return Config(16 if rows <= 16 or is_tiny else 64, block_k, 2, hopper=is_tiny or (is_long and rows > 64))


@triton.jit(do_not_specialize=["segments", "queries", "keys"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    q_offsets: tl.tensor,
    kv_offsets: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    segments: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    lse_factor: tl.tensor,
    IS_NEGATED: tl.constexpr,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    FROM_START: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
    V_SIZE: tl.constexpr,
    V_ROOM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Under a causal mask a segment's last queries have the most work, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    first_row, start, length, key_start, key_count = find_tile(
        (q_offsets, queries), (kv_offsets, keys), segments, tile, GROUP, BLOCK_Q
    )
    if first_row >= length * GROUP:
        return
    rows = first_row + tl.arange(0, BLOCK_Q)
    is_real = rows < length * GROUP
    token = (start + rows // GROUP).to(tl.int64)
    head = kv_head * GROUP + rows % GROUP
    place = token * (KV_HEADS * GROUP) + head
    shift = 0 if FROM_START else key_count - length
    own_key = rows // GROUP + shift
    first_own = first_row // GROUP + shift
    last_own = (first_row + BLOCK_Q - 1) // GROUP + shift
    end = tl.minimum(last_own + AFTER + 1, key_count)
    if BEFORE < FAR:
        edge = tl.maximum(first_own - BEFORE, 0)
    else:  # all rows see the keys before it, which need no mask
        edge = tl.maximum(tl.minimum(first_own + AFTER, key_count - 1), 0) // BLOCK_K * BLOCK_K
    result = tl.zeros((BLOCK_Q, V_ROOM), tl.float32)
    if edge >= end:
        store_rows(out + place * V_SIZE, result, is_real, V_SIZE)
        tl.store(lse + place, float("-inf"), is_real)
        return
    query = load_rows(q + token * q_strides[0] + head * q_strides[1], is_real, SIZE, ROOM)
    if IS_NEGATED:  # a row's peak is taken before scaling, so the factor must be positive
        query = (-query.to(tl.float32)).to(query.dtype)
    k += key_start.to(tl.int64) * k_strides[0] + kv_head * k_strides[1]
    v += key_start.to(tl.int64) * v_strides[0] + kv_head * v_strides[1]
    factor = tl.cast(scale, tl.float32)
    peak = tl.full((BLOCK_Q,), _LOWEST, tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    # The edge comes first. If the first loop might not run, ptxas would serialise every product.
    tl.assume(edge < end)
    for is_edge in tl.static_range(1, 0 if BEFORE < FAR else -1, -1):
        for first_key in range(edge if is_edge else 0, end if is_edge else edge, BLOCK_K):
            key = first_key + tl.arange(0, BLOCK_K)
            exists = key < end if is_edge else tl.full((BLOCK_K,), True, tl.int1)
            block = load_rows(k + key.to(tl.int64) * k_strides[0], exists, SIZE, ROOM)
            scores = product(query, block.T, tl.zeros((BLOCK_Q, BLOCK_K), tl.float32))
            if is_edge:
                is_seen = key[None, :] < tl.minimum(own_key + AFTER + 1, end)[:, None]
                if BEFORE < FAR:
                    is_seen &= key[None, :] >= (own_key - BEFORE)[:, None]
                scores = tl.where(is_seen, scores, float("-inf"))
            last_peak = peak
            peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2((scores - peak[:, None]) * factor)  # in this order, a huge score cancels exactly
            kept = tl.exp2((last_peak - peak) * factor)
            total = total * kept + tl.sum(weights, 1)
            values = load_rows(v + key.to(tl.int64) * v_strides[0], exists, V_SIZE, V_ROOM)
            result = product(weights.to(out.dtype.element_ty), values, result * kept[:, None])
    store_rows(out + place * V_SIZE, result * tl.where(total == 0, 0.0, 1 / total)[:, None], is_real, V_SIZE)
    tl.store(lse + place, (peak * factor + tl.log2(total)) * tl.cast(lse_factor, tl.float32), is_real)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    scale: float,
    before: int = UNLIMITED,
    after: int = UNLIMITED,
    from_start: bool = False,
    lse_factor: float = 1.0,
    in_fp32: bool = False,
    config: Config | None = None,
) -> tuple[Tensor, Tensor]:
    """As `plain.attention`."""
    queries, heads, size = q.shape
    keys, kv_heads, v_size = v.shape
    if not queries * heads:
        return empty_results(q, v, in_fp32)
    segments = len(q_offsets) - 1
    config = config or usual_config(q, k, v, segments, in_fp32, is_causal=after == 0)
    q, k, v = map(with_dense_rows, (q, k, v))
    offsets = (q_offsets.contiguous(), kv_offsets.contiguous())
    is_usual = before == UNLIMITED and (after == UNLIMITED or (after == 0 and not from_start))
    suits_hopper = config.hopper and is_usual and q.itemsize == 2 and not in_fp32
    if suits_hopper and (results := hopper.attention(q, k, v, *offsets, scale, lse_factor, is_causal=after == 0)):
        return results
    out, lse = empty_results(q, v, in_fp32)
    group = heads // kv_heads
    _attend[(tile_count(queries * group, segments, config.block_q) * kv_heads,)](
        q,
        k,
        v,
        out,
        lse,
        *offsets,
        q.stride(),
        k.stride(),
        v.stride(),
        segments,
        queries,
        keys,
        max(abs(scale), _SMALLEST_SCALE) * math.log2(math.e),
        lse_factor * math.log(2),
        scale < 0,
        reach(before),
        reach(after),
        from_start,
        kv_heads,
        group,
        size,
        room(size),
        v_size,
        room(v_size),
        config.block_q,
        config.block_k,
        num_stages=config.stages,
        num_warps=max(4, config.block_q // 16),
    )
    return out, lse
