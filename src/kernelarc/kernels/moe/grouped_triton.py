"""The grouped product of the forward pass in Triton, for any card, type and layout.

As in the backward pass, the weights are the left operand. They pass through registers, where FP8 is widened and FP32 is
split, and a tile may have as few as 16 rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .expert_blocks import arithmetic_of, block_of, operand, strided, within
from .routing import spans_of

_FLAT_BLOCK = 1024


class Blocks(NamedTuple):
    features: int = 64  # of each matrix
    tile: int = 64  # slots
    block_bytes: int = 128  # of each row of `x`, in one stage
    stages: int = 3

    def shared_bytes(self, matrices: int, pieces: int) -> int:
        return self.stages * self.block_bytes * (matrices * self.features + pieces * self.tile)


@triton.jit
def _split(source: tl.tensor, target: tl.tensor, count: tl.tensor, PIECES: tl.constexpr, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rest = tl.load(source + place, place < count)
    for piece in tl.static_range(PIECES):
        # The leading pieces are cut and not rounded, so that the largest numbers stay finite.
        bits = (rest.to(tl.int32, bitcast=True) & -(1 << 16)).to(tl.float32, bitcast=True)
        part = rest if piece == PIECES - 1 else bits
        tl.store(target + piece * count.to(tl.int64) + place, part.to(tl.bfloat16), place < count)
        rest = tl.where(rest == bits, 0.0, rest - bits)


def in_pieces(x: Tensor, pieces: int) -> Tensor:
    """Returns BF16 matrices whose sum is the FP32 `x`. Three hold all of its bits."""
    result = x.new_empty((pieces, *x.shape), dtype=torch.bfloat16)
    _split[(triton.cdiv(x.numel(), _FLAT_BLOCK),)](x.contiguous(), result, x.numel(), pieces, _FLAT_BLOCK)
    return result


@triton.jit
def _activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # unlike a maximum, this passes NaN on
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "quick_gelu":
        x = x * tl.sigmoid(1.702 * x)
    return x


@triton.jit
def _own_tile(
    offsets: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
) -> tl.tuple:
    """Returns this program's expert, block of features, first slot and end. A block's tiles run together, for L2."""
    bins = tl.arange(0, BINS)
    starts, counts = spans_of(offsets, experts, slots, BINS)
    tiles = tl.cdiv(counts, TILE)
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(0) // BLOCKS
    expert = tl.sum(is_before.to(tl.int32))
    place = tl.program_id(0) - BLOCKS * tl.sum(tl.where(is_before, tiles, 0))
    start = tl.sum(tl.where(bins == expert, starts, 0))
    count = tl.sum(tl.where(bins == expert, counts, 0))
    own_tiles = tl.maximum(tl.cdiv(count, TILE), 1)
    return expert, place // own_tiles, start + place % own_tiles * TILE, start + count


@triton.jit
def _add_product(
    total: tl.tensor,
    weights: tl.tuple,
    scales: tl.tuple,
    expert: tl.tensor,
    features: tl.tuple,
    terms: tl.tuple,
    start: tl.tensor,
    pieces: tl.tuple,
    SCALED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`SCALED` is how many features and how many terms share a scale."""
    addresses, exists = block_of(weights, expert, features, terms)
    left = operand(tl.load(addresses, exists, 0.0).to(pieces[0].dtype), PRECISION)
    # The tensor cores truncate as they add, so FP32's accuracy needs short sums.
    is_short: tl.constexpr = scales is not None or len(pieces) > 1
    part = tl.zeros_like(total) if is_short else total
    for piece in tl.static_range(len(pieces)):
        part = tl.dot(left, pieces[len(pieces) - 1 - piece].T, part, input_precision=PRECISION)
    if scales is not None:
        first, strides = scales
        place = expert.to(tl.int64) * strides[0] + features[0] // SCALED[0] * strides[1]
        scale = tl.load(first + place + start // SCALED[1] * strides[2], features[1], 0.0)
        part *= scale.to(tl.float32)[:, None]
    return total + part if is_short else part


@triton.jit(do_not_specialize=["slots", "tokens"])
def _multiply(
    x: tl.tuple,
    weights: tl.tuple,
    up: tl.tuple,
    scales: tl.tuple,
    up_scales: tl.tuple,
    out: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    FEATURES: tl.constexpr,
    TERMS: tl.constexpr,
    SCALED_FEATURES: tl.constexpr,
    SCALED_TERMS: tl.constexpr,
    PIECES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_F: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    expert, block, first, end = _own_tile(offsets, EXPERTS, slots, (FEATURES + BLOCK_F - 1) // BLOCK_F, TILE, BINS)
    if expert > EXPERTS:
        return
    row = first + tl.arange(0, TILE)
    is_own = row < end
    if order is not None:
        row = tl.load(order + row, is_own, 0)
    token = row
    if sources is not None:
        token = tl.load(sources + row, is_own, 0)
        token = tl.minimum(tl.maximum(tl.where(token < 0, token + tokens, token), 0), tokens - 1)
    features = within(block * BLOCK_F, BLOCK_F, FEATURES)
    rows = x[0] + token[:, None].to(tl.int64) * x[1][1]
    scaled: tl.constexpr = (SCALED_FEATURES, SCALED_TERMS)
    total = tl.zeros((BLOCK_F, TILE), tl.float32)
    second = tl.zeros((BLOCK_F, TILE), tl.float32)
    for start in range(0, tl.where(expert < EXPERTS, TERMS, 0), BLOCK_K):
        terms = within(tl.multiple_of(start, BLOCK_K), BLOCK_K, TERMS)
        exists = is_own[:, None] & terms[1][None, :]
        pieces: tl.tuple = ()
        for piece in tl.static_range(PIECES):
            loaded = tl.load(rows + tl.cast(piece, tl.int64) * x[1][0] + terms[0][None, :], exists, 0.0)
            pieces += (operand(loaded, PRECISION),)
        total = _add_product(total, weights, scales, expert, features, terms, start, pieces, scaled, PRECISION)
        if up is not None:
            second = _add_product(second, up, up_scales, expert, features, terms, start, pieces, scaled, PRECISION)
    # Each step is rounded to the result's type, as PyTorch's operators round.
    dtype: tl.constexpr = out.dtype.element_ty
    result = _activated(total.to(dtype).to(tl.float32), ACTIVATION).to(dtype)
    if up is not None:
        result = (result.to(tl.float32) * second.to(dtype).to(tl.float32)).to(dtype)
    addresses = out + row[None, :].to(tl.int64) * FEATURES + features[0][:, None]
    tl.store(addresses, result, features[1][:, None] & is_own[None, :])


def usual_blocks(rows_each: float, x: Tensor, matrices: int, is_scaled: bool) -> Blocks:
    """Returns blocks that fit every card's shared memory, for experts that get about that many rows."""
    is_plain = x.itemsize == 2 and len(x) == 1 and not is_scaled
    if rows_each <= 12:
        return Blocks(64, 16, 256 if is_plain else 128, 3 if is_plain and matrices == 2 else 4)
    if rows_each <= 48 or not is_plain:
        return Blocks(64, 32 if rows_each <= 24 else 64, 128, 3 if len(x) == 1 else 2)
    return Blocks(128 // matrices, 128, 128, 3)


def terms_in_a_step(x: Tensor, terms: int, scales: Tensor | None, block_bytes: int) -> int:
    """Each step lies within one block of the scales."""
    step = block_bytes // x.itemsize
    while scales is not None and scales.shape[2] > 1 and terms // scales.shape[2] % step:
        step //= 2
    return step


def multiply(
    x: Tensor,
    matrices: list[Tensor],
    scales: list[Tensor],
    out: Tensor,
    routing: tuple[Tensor, Tensor | None, Tensor | None],
    activation: str | None,
    precision: str,
    blocks: Blocks,
) -> None:
    """`x` is [pieces, tokens, terms] with dense rows, and `routing` holds the offsets, the order and the sources."""
    experts, features, terms = matrices[0].shape
    slots = len(out)
    tiles = slots // blocks.tile + min(experts + 1, slots)
    scaled = (features // scales[0].shape[1], terms // scales[0].shape[2]) if scales else (1, 1)
    weights, up = [*map(strided, matrices), None][:2]
    first_scales, up_scales = [*map(strided, scales), None, None][:2]
    _multiply[(tiles * triton.cdiv(features, blocks.features),)](
        strided(x),
        weights,
        up,
        first_scales,
        up_scales,
        out,
        *routing,
        slots,
        x.shape[1],
        experts,
        features,
        terms,
        *scaled,
        len(x),
        activation,
        arithmetic_of(x.dtype, precision),
        blocks.features,
        blocks.tile,
        terms_in_a_step(x, terms, scales[0] if scales else None, blocks.block_bytes),
        triton.next_power_of_2(experts + 1),
        num_stages=blocks.stages,
        num_warps=8 if blocks.features >= 128 and len(matrices) * blocks.features * blocks.tile > 8192 else 4,
    )
