"""Attention over two hundred keys at most, as in encoders and image windows.

The libraries' kernels are built for long rows: they set up a deep pipeline, and fill wide tiles with padding. Here the
last block of keys is only as wide as it must be, and many small programs share a multiprocessor.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_NARROWEST = 16  # of a tensor-core product


class Config(NamedTuple):
    block_q: int = 64
    block_k: int = 64


@triton.jit
def _add_block(
    state: tl.tuple,
    query: tl.tensor,
    sources: tl.tuple,
    mask_rows: tl.tensor,
    scale: tl.tensor,
    keys: tl.tensor,
    exists: tl.tensor,
    in_head: tl.tensor,
) -> tl.tuple:
    """Returns each row's largest score, its sum of weights and its weighted values, with these keys too."""
    last_peak, total, result = state
    key_rows, key_stride, value_rows, value_stride, mask_stride = sources
    key = tl.load(key_rows + keys[:, None] * key_stride, exists[:, None] & in_head, 0.0)
    value = tl.load(value_rows + keys[:, None] * value_stride, exists[:, None] & in_head, 0.0)
    scores = tl.dot(query, key.T) * scale
    if mask_rows is not None:
        scores += tl.load(mask_rows + keys[None, :] * mask_stride, exists[None, :], 0.0).to(tl.float32)
    scores = tl.where(exists[None, :], scores, float("-inf"))
    peak = tl.maximum(last_peak, tl.max(scores, 1))
    level = tl.where(peak == float("-inf"), 0.0, peak)
    weights = tl.exp(scores - level[:, None])
    kept = tl.exp(last_peak - level)
    return peak, total * kept + tl.sum(weights, 1), tl.dot(weights.to(query.dtype), value, result * kept[:, None])


@triton.jit
def _attend(
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    v: tl.tensor,
    v_strides: tl.tuple,
    mask: tl.tensor,
    mask_strides: tl.tuple,
    out: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    LENGTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAST_K: tl.constexpr,
) -> None:
    down = tl.cdiv(queries, BLOCK_Q)
    head = (tl.program_id(0) // down % heads).to(tl.int64)
    batch = (tl.program_id(0) // down // heads).to(tl.int64)
    wanted = tl.program_id(0) % down * BLOCK_Q + tl.arange(0, BLOCK_Q)
    rows = tl.minimum(wanted, queries - 1)
    columns = tl.arange(0, ROOM)[None, :]
    in_head = columns < SIZE
    query_rows = q + batch * q_strides[0] + head * q_strides[1] + rows[:, None] * q_strides[2]
    query = tl.load(query_rows + columns * q_strides[3], in_head, 0.0)
    key_rows = k + batch * k_strides[0] + head // group * k_strides[1] + columns * k_strides[3]
    value_rows = v + batch * v_strides[0] + head // group * v_strides[1] + columns * v_strides[3]
    mask_rows = None
    if mask is not None:
        mask_rows = mask + batch * mask_strides[0] + head * mask_strides[1] + rows[:, None] * mask_strides[2]
    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    state = (peak, tl.zeros((BLOCK_Q,), tl.float32), tl.zeros((BLOCK_Q, ROOM), tl.float32))
    sources = (key_rows, k_strides[2], value_rows, v_strides[2], mask_strides[3])
    WHOLE: tl.constexpr = LENGTH // BLOCK_K * BLOCK_K
    for first in tl.range(0, WHOLE, BLOCK_K, num_stages=2):
        keys = first + tl.arange(0, BLOCK_K)
        state = _add_block(state, query, sources, mask_rows, scale, keys, tl.full((BLOCK_K,), True, tl.int1), in_head)
    if WHOLE < LENGTH:
        last_keys = WHOLE + tl.arange(0, LAST_K)
        state = _add_block(state, query, sources, mask_rows, scale, last_keys, last_keys < LENGTH, in_head)
    _, total, result = state
    result *= (1 / tl.where(total == 0, float("inf"), total))[:, None]
    out_rows = out + ((batch * queries + rows[:, None]) * heads + head) * SIZE
    tl.store(out_rows + columns, result, (wanted < queries)[:, None] & in_head)


def _room(size: int) -> int:
    return max(_NARROWEST, triton.next_power_of_2(size))


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, scale: float, config: Config
) -> Tensor:
    """As `scaled_dot_product_attention` with `enable_gqa`, on 16-bit [batch, heads, length, size] with any strides.

    The mask is added to the scores, and a row that is all `-inf` gives zeros. One head's elements lie within 2**31 of
    each other. The result is laid out as [batch, length, heads, size], which is how the next projection reads it.
    """
    batch, heads, queries, size = query.shape
    length = key.shape[2]
    block_q = min(config.block_q, _room(queries))
    out = query.new_empty((batch, queries, heads, size))
    _attend[(batch * heads * triton.cdiv(queries, block_q),)](
        query,
        query.stride(),
        key,
        key.stride(),
        value,
        value.stride(),
        mask,
        (0,) * 4 if mask is None else mask.expand(batch, heads, queries, length).stride(),
        out,
        scale,
        heads,
        heads // key.shape[1],
        queries,
        length,
        size,
        _room(size),
        block_q,
        config.block_k,
        _room(length % config.block_k),
        num_warps=block_q // _NARROWEST,
    )
    return out.transpose(1, 2)
