"""Paged attention in Triton, for any card since Ampere.

A tile's rows are the heads of a group, query after query, so that one gather of keys serves them all. Tiles cover only
the queries that see a key. Further programs clear the other queries, which is all that a mostly empty batch needs.
Offsets are clamped, as a slice's are. A page that does not exist is not read, and gives NaN to the queries that see it.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .paged_inputs import Call

_LOG2_E = tl.constexpr(math.log2(math.e))
_LN_2 = tl.constexpr(math.log(2))
_REQUESTS_AT_ONCE = tl.constexpr(128)
_CLEARED_AT_ONCE = tl.constexpr(4)
_CLEARED_WIDTH = tl.constexpr(1024)
_CLEARERS = 4096
_LARGEST_PEAK = tl.constexpr(2.0**20)  # beyond it, the peak's rounding shows in the weights
_KEYS_ALONE = tl.constexpr(4)


class Config(NamedTuple):
    block_q: int = 128
    block_k: int = 64
    stages: int = 3  # tiles of keys in flight; Triton spends every other stage of its own on their page numbers
    hopper: bool = False  # the CUDA kernels, wherever they cover the inputs

    def shared_bytes(self, size: int) -> int:
        return 2 * _room(size) * (self.block_q + 2 * self.stages * self.block_k) + 8 * self.stages * self.block_k


def _room(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def _clamped(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high).to(tl.int32)


@triton.jit
def _spans(batch: tl.tuple, request: tl.tensor, PAGE: tl.constexpr) -> tl.tuple:
    """A request's first query that sees a key, the end of its queries, its first listed page, and its count of keys."""
    qo_indptr, kv_indptr, last_page_len, requests, queries, listed = batch
    exists = request < requests
    if qo_indptr is None:
        start = tl.minimum(request, queries)
        end = tl.minimum(request + 1, queries)
    else:
        start = _clamped(tl.load(qo_indptr + request, exists, 0), 0, queries)
        end = _clamped(tl.load(qo_indptr + request + 1, exists, 0), start, queries)
    first_page = _clamped(tl.load(kv_indptr + request, exists, 0), 0, listed)
    keys = (_clamped(tl.load(kv_indptr + request + 1, exists, 0), first_page, listed) - first_page) * PAGE
    if last_page_len is not None:
        keys = tl.maximum(keys - PAGE + _clamped(tl.load(last_page_len + request, exists, 0), 0, PAGE), 0)
    return tl.maximum(start, end - keys), end, first_page, keys


@triton.jit
def _find(batch: tl.tuple, tile: tl.tensor, PAGE: tl.constexpr, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr) -> tl.tuple:
    """A tile's request, and its place among that request's tiles. A spare tile gets a request past the last."""
    request = 0
    before = 0
    counted = 0
    for base in range(0, batch[3], _REQUESTS_AT_ONCE):
        first, end, _, _ = _spans(batch, base + tl.arange(0, _REQUESTS_AT_ONCE), PAGE)
        tiles = tl.cdiv((end - first) * GROUP, BLOCK_Q)
        is_before = counted + tl.cumsum(tiles) <= tile
        request += tl.sum(is_before.to(tl.int32))
        before += tl.sum(tl.where(is_before, tiles, 0))
        counted += tl.sum(tiles)
    return request, tile - before


@triton.jit
def _clear(
    batch: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    clearer: tl.tensor,
    clearers: tl.tensor,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    for start in range(clearer * _CLEARED_AT_ONCE, batch[4], clearers * _CLEARED_AT_ONCE):
        query = start + tl.arange(0, _CLEARED_AT_ONCE)[:, None]
        owners = tl.zeros((_CLEARED_AT_ONCE, _REQUESTS_AT_ONCE), tl.int32)
        for base in range(0, batch[3], _REQUESTS_AT_ONCE):
            first, end, _, _ = _spans(batch, base + tl.arange(0, _REQUESTS_AT_ONCE)[None, :], PAGE)
            owners += ((first <= query) & (query < end)).to(tl.int32)
        is_empty = (tl.sum(owners, 1)[:, None] == 0) & (query < batch[4])
        for column in range(0, HEADS * SIZE, _CLEARED_WIDTH):
            columns = column + tl.arange(0, _CLEARED_WIDTH)[None, :]
            tl.store(out + query.to(tl.int64) * (HEADS * SIZE) + columns, 0.0, is_empty & (columns < HEADS * SIZE))
        for head in range(0, HEADS, 32):
            heads = head + tl.arange(0, 32)[None, :]
            tl.store(lse + query.to(tl.int64) * HEADS + heads, float("-inf"), is_empty & (heads < HEADS))


@triton.jit
def _gathered(cache: tl.tensor, strides: tl.tuple, page: tl.tensor, slot: tl.tensor, mask: tl.tensor) -> tl.tensor:
    starts = page.to(tl.int64) * strides[0] + slot.to(tl.int64) * strides[1]
    return tl.load(cache + starts[:, None] + tl.arange(0, mask.shape[1])[None, :], mask, 0.0)


@triton.jit
def _page_at(listed: tl.tensor, pages: tl.tensor) -> tl.tuple:
    """A page that can be read, and whether it is the listed one. A negative number counts from the end."""
    counted = tl.where(listed < 0, listed + pages, listed)
    page = _clamped(counted, 0, pages - 1)
    return page, page == counted


@triton.jit
def _one_head(
    q: tl.tensor, strides: tl.tuple, token: tl.tensor, head: tl.tensor, SIZE: tl.constexpr, ROOM: tl.constexpr
) -> tl.tensor:
    start = q + token.to(tl.int64) * strides[0] + head * strides[1]
    return tl.load(start + tl.arange(0, ROOM), tl.arange(0, ROOM) < SIZE, 0.0).to(tl.float32)


@triton.jit
def _attend_alone(
    query: tl.tensor,
    rotary_query: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_rotary: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_rotary_strides: tl.tuple,
    kv_indices: tl.tensor,
    pages: tl.tensor,
    keys: tl.tensor,
    factor: tl.tensor,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
) -> tl.tuple:
    """One row's output and log-sum-exp, from the keys that it sees and no others."""
    peak = tl.full((), -3e38, tl.float32)
    total = tl.zeros((), tl.float32)
    result = tl.zeros(query.shape, tl.float32)
    for start in range(0, keys, _KEYS_ALONE):
        key = start + tl.arange(0, _KEYS_ALONE)
        page, is_listed = _page_at(tl.load(kv_indices + key // PAGE, key < keys, 0), pages)
        mask = (key < keys)[:, None] & (tl.arange(0, query.shape[0]) < SIZE)[None, :]
        scores = tl.sum(_gathered(k, k_strides, page, key % PAGE, mask).to(tl.float32) * query[None, :], 1)
        if ROTARY:
            rotary_mask = (key < keys)[:, None] & (tl.arange(0, rotary_query.shape[0]) < ROTARY)[None, :]
            rotary_keys = _gathered(k_rotary, k_rotary_strides, page, key % PAGE, rotary_mask)
            scores += tl.sum(rotary_keys.to(tl.float32) * rotary_query[None, :], 1)
        scores = tl.where(key < keys, tl.where(is_listed, scores * factor, float("nan")), float("-inf"))
        last_peak = peak
        peak = tl.maximum(peak, tl.max(scores))
        weights = tl.exp2(scores - peak)
        kept = tl.exp2(last_peak - peak)
        total = total * kept + tl.sum(weights)
        values = _gathered(v, v_strides, page, key % PAGE, mask).to(tl.float32)
        result = result * kept + tl.sum(weights[:, None] * values, 0)
    return result / total, peak + tl.log2(total)


@triton.jit
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_rotary: tl.tensor,
    k_rotary: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    kv_indices: tl.tensor,
    batch: tl.tuple,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    q_rotary_strides: tl.tuple,
    k_rotary_strides: tl.tuple,
    scale: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_ROOM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALE_IS_STORED: tl.constexpr,
    NATURAL_LOG: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tiles * KV_HEADS:
        clearer = tl.program_id(0) - tiles * KV_HEADS
        clearers = tl.num_programs(0) - tiles * KV_HEADS
        _clear(batch, out, lse, clearer, clearers, PAGE, KV_HEADS * GROUP, SIZE)
        return
    # A request's last queries have the most work, so they start first.
    request, tile = _find(batch, tiles - 1 - tl.program_id(0) // KV_HEADS, PAGE, GROUP, BLOCK_Q)
    if request >= batch[3]:
        return
    first, end, first_page, keys = _spans(batch, request, PAGE)
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    rows = tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
    token = tl.minimum(first + rows // GROUP, end - 1)
    head = kv_head * GROUP + rows % GROUP
    columns = tl.arange(0, ROOM)[None, :]
    last_seen = keys - end + token
    starts = token.to(tl.int64) * q_strides[0] + head * q_strides[1]
    query = tl.load(q + starts[:, None] + columns, columns < SIZE, 0.0)
    if ROTARY:
        rotary_columns = tl.arange(0, ROTARY_ROOM)[None, :]
        starts = token.to(tl.int64) * q_rotary_strides[0] + head * q_rotary_strides[1]
        rotary_query = tl.load(q_rotary + starts[:, None] + rotary_columns, rotary_columns < ROTARY, 0.0)
    factor = (tl.load(scale).to(tl.float32) if SCALE_IS_STORED else tl.cast(scale, tl.float32)) * _LOG2_E
    signed_factor = factor
    if SCALE_IS_STORED:  # a row's peak is taken before scaling, so the factor must not be negative
        query = tl.where(factor < 0, -query, query)
        if ROTARY:
            rotary_query = tl.where(factor < 0, -rotary_query, rotary_query)
        factor = tl.abs(factor)
    k = k + kv_head * k_strides[2]
    v = v + kv_head * v_strides[2]
    kv_indices = kv_indices + first_page
    edge = (keys - end + first + tile * BLOCK_Q // GROUP) // BLOCK_K * BLOCK_K  # every row sees this key
    seen_by_any = tl.minimum(keys - end + first + (tile * BLOCK_Q + BLOCK_Q - 1) // GROUP + 1, keys)
    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    result = tl.zeros((BLOCK_Q, ROOM), tl.float32)
    are_listed = tl.full((BLOCK_K,), True, tl.int1)
    # The edge comes first. If the first loop might not run, ptxas would serialise every product.
    tl.assume(edge < seen_by_any)
    for is_edge in tl.static_range(1, -1, -1):
        for start in range(edge if is_edge else 0, seen_by_any if is_edge else edge, BLOCK_K):
            key = tl.multiple_of(start, BLOCK_K) + tl.arange(0, BLOCK_K)
            exists = key < seen_by_any if is_edge else tl.full((BLOCK_K,), True, tl.int1)
            page, is_listed = _page_at(tl.load(kv_indices + key // PAGE, exists, 0), pages)
            are_listed &= is_listed
            mask = exists[:, None] & (columns < SIZE)
            key_rows = _gathered(k, k_strides, page, key % PAGE, mask)
            scores = tl.dot(query, key_rows.T)
            if ROTARY:
                rotary_mask = exists[:, None] & (rotary_columns < ROTARY)
                rotary_keys = _gathered(k_rotary, k_rotary_strides, page, key % PAGE, rotary_mask)
                scores = tl.dot(rotary_query, rotary_keys.T, scores)
            last_peak = peak
            if is_edge:
                scores = tl.where(key[None, :] <= last_seen[:, None], scores * factor, float("-inf"))
                peak = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp2(scores - peak[:, None])
            else:
                peak = tl.maximum(peak, tl.max(scores, 1) * factor)
                weights = tl.exp2(scores * factor - peak[:, None])
            kept = tl.exp2(last_peak - peak)
            total = total * kept + tl.sum(weights, 1)
            values = key_rows if ROTARY else _gathered(v, v_strides, page, key % PAGE, mask)
            result = tl.dot(weights.to(values.dtype), values, result * kept[:, None])
    place = token.to(tl.int64) * (KV_HEADS * GROUP) + head
    is_real = first + rows // GROUP < end
    result *= (1 / total)[:, None]
    tl.store(out + place[:, None] * SIZE + columns, result, is_real[:, None] & (columns < SIZE))
    tl.store(lse + place, (peak + tl.log2(total)) * (_LN_2 if NATURAL_LOG else 1.0), is_real)
    # A tile multiplies the values of later keys by zero, which does not hide a NaN.
    is_trusted = (tl.abs(tl.sum(result, 1)) < float("inf")) & (tl.abs(peak) < _LARGEST_PEAK)
    if tl.min(is_trusted.to(tl.int32)) * tl.min(are_listed.to(tl.int32)) == 0:
        tl.debug_barrier()  # other threads wrote these rows
        features = tl.arange(0, ROOM)
        for row in range(tile * BLOCK_Q, tl.minimum((tile + 1) * BLOCK_Q, (end - first) * GROUP)):
            own_token = first + row // GROUP
            own_head = kv_head * GROUP + row % GROUP
            own_out, own_lse = _attend_alone(
                _one_head(q, q_strides, own_token, own_head, SIZE, ROOM),
                _one_head(q_rotary, q_rotary_strides, own_token, own_head, ROTARY, ROTARY_ROOM) if ROTARY else None,
                k,
                v,
                k_rotary,
                k_strides,
                v_strides,
                k_rotary_strides,
                kv_indices,
                pages,
                keys - end + own_token + 1,
                signed_factor,
                PAGE,
                SIZE,
                ROTARY,
            )
            own_place = own_token.to(tl.int64) * (KV_HEADS * GROUP) + own_head
            tl.store(out + own_place * SIZE + features, own_out, features < SIZE)
            tl.store(lse + own_place, own_lse * (_LN_2 if NATURAL_LOG else 1.0))


def attend(call: Call, config: Config) -> tuple[Tensor, Tensor]:
    out, lse = call.empty_results()
    queries = out.shape[0]
    pages, page, kv_heads, size = call.k.shape
    scale = call.scale
    if not isinstance(scale, Tensor) and scale < 0:
        scale = lse.new_full((), scale)
    attending = min(queries, call.keys)  # at most
    tiles = attending * call.group // config.block_q + min(call.requests, attending)
    _attend[(tiles * kv_heads + min(_CLEARERS, triton.cdiv(queries, _CLEARED_AT_ONCE.value)),)](
        call.q,
        call.k,
        call.v,
        *(call.rotary or (None, None)),
        out,
        lse,
        call.kv_indices,
        (call.qo_indptr, call.kv_indptr, call.last_page_len, call.requests, queries, call.listed),
        call.q.stride(),
        call.k.stride(),
        call.v.stride(),
        *(tensor.stride() for tensor in call.rotary or (call.q, call.k)),
        scale if isinstance(scale, Tensor) else float(scale),
        pages,
        tiles,
        page,
        kv_heads,
        call.group,
        size,
        _room(size),
        call.rotary_size,
        _room(call.rotary_size),
        config.block_q,
        config.block_k,
        isinstance(scale, Tensor),
        call.natural_log,
        num_stages=2 * config.stages - 1,
        num_warps=max(4, config.block_q // 16),
    )
    return out, lse
