"""Grouped-query attention whose two products take NVFP4 operands, and which returns its weights too.

The weights' tensor scale depends on the largest of them, so one pass finds each row's peak and sum, and a second
computes the scores again. Queries and weights are quantised in registers. Keys and values are quantised once, ahead.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantised.number_formats import magnitude_bits
from . import nvfp4_hopper
from .nvfp4_format import BLOCK, as_bf16, product, product_factor, quantised, tensor_scales

LARGEST_SIZE = 256
_LOG2_E = tl.constexpr(1.4426950408889634)
_Q, _K, _V, _P, _TENSORS = (tl.constexpr(index) for index in range(5))
_MEASURED_ROWS = tl.constexpr(64)


class Config(NamedTuple):
    block_q: int = 128
    block_k: int = 64
    stages: int = 3
    native: bool = False  # FP4 tensor cores, which need blocks of 128 queries
    hopper: bool = False  # the CUDA kernels, wherever they cover the inputs

    def shared_bytes(self, size: int, mask_bytes: int) -> int:
        row = _room(size) if self.native else 2 * _room(size)
        return self.block_q * row + self.stages * self.block_k * (2 * row + mask_bytes * self.block_q)


def _room(size: int) -> int:
    return max(64, 1 << (size - 1).bit_length())


def usual_config(size: int) -> Config:
    """It fits in 99 KB, as on any card since Ampere."""
    return Config(64, 64, 2, hopper=True) if size <= 128 else Config(16, 32, 2)


@triton.jit
def _tile(tensor: tl.tuple, plane: tl.tensor, rows: tl.tensor, ROOM: tl.constexpr) -> tl.tensor:
    """Of a [batch, heads, length, size] input, as FP32, with zeros outside."""
    start, shape, strides = tensor
    start += (plane // shape[1]).to(tl.int64) * strides[0] + (plane % shape[1]).to(tl.int64) * strides[1]
    columns = tl.arange(0, ROOM)[None, :]
    offsets = rows[:, None].to(tl.int64) * strides[2] + columns.to(tl.int64) * strides[3]
    return tl.load(start + offsets, (rows[:, None] < shape[2]) & (columns < shape[3]), 0.0).to(tl.float32)


@triton.jit
def _largest(largest: tl.tensor, which: tl.constexpr, plane: tl.tensor, PER_HEAD: tl.constexpr) -> tl.tensor:
    return largest + which + (plane * _TENSORS if PER_HEAD else 0)


@triton.jit
def _scales(
    largest: tl.tensor, which: tl.constexpr, plane: tl.tensor, PER_HEAD: tl.constexpr, BY_RECIPROCAL: tl.constexpr
) -> tl.tuple:
    return tensor_scales(tl.load(_largest(largest, which, plane, PER_HEAD)), BY_RECIPROCAL)


@triton.jit
def _measure(
    inputs: tl.tuple, largest: tl.tensor, batch: tl.tensor, ROOM: tl.constexpr, PER_HEAD: tl.constexpr
) -> None:
    for which in tl.static_range(3):
        shape = inputs[which][1]
        down = tl.cdiv(shape[2], _MEASURED_ROWS)
        if tl.program_id(1) == which and tl.program_id(0) < batch * shape[1] * down:
            plane = tl.program_id(0) // down
            rows = tl.program_id(0) % down * _MEASURED_ROWS
            tile = _tile(inputs[which], plane, rows + tl.arange(0, _MEASURED_ROWS), ROOM)
            tl.atomic_max(_largest(largest, which, plane, PER_HEAD), tl.max(magnitude_bits(tile)), sem="relaxed")


@triton.jit
def _places(buffer: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return buffer + tile.to(tl.int64) * (ROWS * COLUMNS) + within


@triton.jit
def _store_operand(buffers: tl.tuple, tile: tl.tensor, x: tl.tensor, scales: tl.tuple, NATIVE: tl.constexpr) -> None:
    operand = quantised(x, scales, NATIVE)
    for part in tl.static_range(2 if NATIVE else 1):
        tl.store(_places(buffers[part], tile, operand[part].shape[0], operand[part].shape[1]), operand[part])


@triton.jit
def _load_operand(
    buffers: tl.tuple, tile: tl.tensor, ROWS: tl.constexpr, TERMS: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tuple:
    if NATIVE:
        return tl.load(_places(buffers[0], tile, ROWS, TERMS // 2)), tl.load(
            _places(buffers[1], tile, ROWS, TERMS // BLOCK)
        )
    else:
        return (tl.load(_places(buffers[0], tile, ROWS, TERMS)),)


@triton.jit
def _quantise_tiles(
    k: tl.tuple,
    v: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    largest: tl.tensor,
    ROOM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PER_HEAD: tl.constexpr,
    BY_RECIPROCAL: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Tile by tile and padded, each along the axis that its product contracts."""
    tile = tl.program_id(0)
    across = tl.cdiv(k[1][2], BLOCK_K)
    plane = tile // across
    rows = tile % across * BLOCK_K + tl.arange(0, BLOCK_K)
    k_scales = _scales(largest, _K, plane, PER_HEAD, BY_RECIPROCAL)
    _store_operand(keys, tile, _tile(k, plane, rows, ROOM), k_scales, NATIVE)
    v_scales = _scales(largest, _V, plane, PER_HEAD, BY_RECIPROCAL)
    _store_operand(values, tile, _tile(v, plane, rows, ROOM).T, v_scales, NATIVE)


@triton.jit
def _pass(
    q: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    mask: tl.tensor,
    mask_strides: tl.tuple,
    largest: tl.tensor,
    statistics: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    ROOM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    PER_HEAD: tl.constexpr,
    BY_RECIPROCAL: tl.constexpr,
    BF16_FACTOR: tl.constexpr,
    NATIVE: tl.constexpr,
    STAGES: tl.constexpr,
    IS_SECOND: tl.constexpr,
) -> None:
    _, heads, queries, size = q[1]
    # The heads of one block of queries run together, since they read the same part of the mask.
    down = tl.cdiv(queries, BLOCK_Q)
    across = tl.cdiv(length, BLOCK_K)
    head = tl.program_id(0) % heads
    batch = tl.program_id(0) // heads // down
    block = tl.program_id(0) // heads % down
    # Rows past the end repeat the last, and so write what it writes.
    plane = batch * heads + head
    rows = tl.minimum(block * BLOCK_Q + tl.arange(0, BLOCK_Q), queries - 1)
    q_scales = _scales(largest, _Q, plane, PER_HEAD, BY_RECIPROCAL)
    decode = product_factor(q_scales, _scales(largest, _K, plane // group, PER_HEAD, BY_RECIPROCAL), BF16_FACTOR)
    query = quantised(_tile(q, plane, rows, ROOM), q_scales, NATIVE)
    place = plane.to(tl.int64) * queries + rows
    if mask is not None:
        mask += batch.to(tl.int64) * mask_strides[0] + head.to(tl.int64) * mask_strides[1]
        mask += rows[:, None].to(tl.int64) * mask_strides[2]
    zero = 0.0 * decode if NATIVE else 0.0  # Triton 3.6 and 3.7 fail on a native product added to a constant
    if IS_SECOND:
        peak = tl.load(statistics + 2 * place)
        share = tl.load(statistics + 2 * place + 1)
        p_scales = _scales(largest, _P, plane, PER_HEAD, BY_RECIPROCAL)
        result = tl.full((BLOCK_Q, ROOM), zero, tl.float32)
    else:
        peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
        total = tl.zeros((BLOCK_Q,), tl.float32)
    tl.assume(across > 0)  # or ptxas may serialise the products
    for column in tl.range(across, num_stages=STAGES):  # said here, the mask is fetched ahead too
        tile = plane // group * across + column
        key = (column * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
        exists = key < length if IS_RAGGED else tl.full((1, BLOCK_K), True, tl.int1)
        sums = tl.full((BLOCK_Q, BLOCK_K), zero, tl.float32)
        sums = product(query, _load_operand(keys, tile, BLOCK_K, ROOM, NATIVE), sums, NATIVE)
        scores = as_bf16(as_bf16(as_bf16(sums) * decode) * tl.cast(scale, tl.float32))
        if mask is not None:
            scores = as_bf16(scores + tl.load(mask + key.to(tl.int64) * mask_strides[3], exists).to(tl.float32))
        scores = tl.where(exists, scores, float("-inf"))
        if IS_SECOND:
            rounded = as_bf16(tl.exp2((scores - peak[:, None]) * _LOG2_E) * share[:, None])
            tl.store(weights + place[:, None] * length + key, rounded, exists, eviction_policy="evict_first")
            operand = quantised(rounded, p_scales, NATIVE, SIGNED=False)
            result = product(operand, _load_operand(values, tile, ROOM, BLOCK_K, NATIVE), result, NATIVE)
        else:
            last_peak = peak
            peak = tl.maximum(peak, tl.max(scores, 1))
            level = tl.where(peak == float("-inf"), 0.0, peak)
            total *= tl.exp2((last_peak - level) * _LOG2_E)
            total += tl.sum(tl.exp2((scores - level[:, None]) * _LOG2_E), 1)
    if IS_SECOND:
        decode = product_factor(p_scales, _scales(largest, _V, plane // group, PER_HEAD, BY_RECIPROCAL), BF16_FACTOR)
        columns = tl.arange(0, ROOM)[None, :]
        tl.store(out + place[:, None] * size + columns, as_bf16(result) * decode, columns < size)
    else:
        share = tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total)  # the weight of the row's peak
        tl.store(statistics + 2 * place, peak)
        tl.store(statistics + 2 * place + 1, share)
        tl.atomic_max(_largest(largest, _P, plane, PER_HEAD), tl.max(magnitude_bits(as_bf16(share))), sem="relaxed")


def _buffers(like: Tensor, numbers: int, native: bool) -> tuple[Tensor, ...]:
    if not native:
        return (like.new_empty(numbers),)
    codes = like.new_empty(numbers // 2, dtype=torch.uint8)
    return codes, like.new_empty(numbers // BLOCK.value, dtype=torch.float8_e4m3fn)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    *,
    per_head: bool = False,
    by_reciprocal: bool = False,
    bf16_factor: bool = False,
    config: Config,
) -> tuple[Tensor, Tensor]:
    """As `kernelarc.ops.nvfp4_attention`, for heads of a size up to 256, and no empty axis."""
    batch, heads, queries, size = q.shape
    kv_heads, length = k.shape[1:3]
    room = _room(q.shape[3])
    block_q, block_k, stages, native, hopper = config
    mask = None if mask is None else mask.expand(batch, heads, queries, length)
    scale = size**-0.5 if scale is None else float(scale)
    if hopper and nvfp4_hopper.covers(q, k, v, mask):
        return nvfp4_hopper.attention(q, k, v, mask, scale, per_head, by_reciprocal, bf16_factor)
    inputs = tuple((tensor, tuple(tensor.shape), tensor.stride()) for tensor in (q, k, v))
    largest = q.new_zeros((batch * heads if per_head else 1, _TENSORS.value), dtype=torch.int32)
    measured = batch * max(
        count * triton.cdiv(rows, _MEASURED_ROWS.value) for count, rows in (q.shape[1:3], k.shape[1:3])
    )
    _measure[(measured, len(inputs))](inputs, largest, batch, room, per_head)
    statistics = q.new_empty((batch, heads, queries, 2), dtype=torch.float32)
    out = q.new_empty(q.shape)
    weights = q.new_empty((batch, heads, queries, length))
    tiles = batch * kv_heads * triton.cdiv(length, block_k)
    keys, values = (_buffers(k, tiles * block_k * room, native) for _ in range(2))
    _quantise_tiles[(tiles,)](
        *inputs[1:], keys, values, largest, room, block_k, per_head, by_reciprocal, native, num_warps=8
    )
    for is_second in (False, True):
        _pass[(batch * heads * triton.cdiv(queries, block_q),)](
            inputs[0],
            keys,
            values,
            mask,
            None if mask is None else mask.stride(),
            largest,
            statistics,
            out,
            weights,
            scale,
            heads // kv_heads,
            length,
            room,
            block_q,
            block_k,
            length % block_k != 0,
            per_head,
            by_reciprocal,
            bf16_factor,
            native,
            stages,
            is_second,
            num_warps=max(4, block_q // 16),
        )
    return out, weights
