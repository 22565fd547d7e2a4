"""Segment sums: entry [i, j] is the sum of the steps after j, up to and including i.

None is a difference of two running totals, which one large step would make cancel.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .scan_tiles import load_vector, member, product, sizes_of, store, strided, tile_size

_LEAST_STEP = tl.constexpr(-1e30)  # stands for minus infinity in a product, where zero times that would be NaN


@triton.jit
def on_the_diagonal(steps: tl.tuple, first: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The tile whose corner is [first, first], as a product of two triangles. Above its diagonal it is zero."""
    places = tl.arange(0, BLOCK)
    own = load_vector(steps, first + places, (first + places < length) & (places > 0))
    own = tl.where(own < _LEAST_STEP, _LEAST_STEP, own)
    reached = tl.where(places[None, :] <= places[:, None], own[None, :], 0)
    is_after = tl.where(places[:, None] > places[None, :], 1.0, 0.0)
    return product(reached, is_after.to(tl.bfloat16))


@triton.jit
def from_the_start(steps: tl.tuple, first: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """For each place of a block, the sum of the block's steps up to and including its own."""
    places = first + tl.arange(0, BLOCK)
    return tl.cumsum(load_vector(steps, places, places < length), 0)


@triton.jit
def to_the_end(steps: tl.tuple, first: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """For each place of a block, the sum of the block's steps after its own. And the sum of them all."""
    places = first + tl.arange(0, BLOCK)
    later = load_vector(steps, places + 1, places + 1 < tl.minimum(first + BLOCK, length))
    return tl.cumsum(later, 0, reverse=True), tl.sum(load_vector(steps, places, places < length), 0)


@triton.jit
def _store_sums(
    out: tl.tuple, row: tl.tensor, column: tl.tensor, length: tl.tensor, sums: tl.tensor, EXPONENTIAL: tl.constexpr
) -> None:
    store(out, row, column, length, length, tl.exp(sums) if EXPONENTIAL else sums)


@triton.jit
def _segment_sums(
    all_steps: tl.tuple,
    all_out: tl.tuple,
    sizes: tl.tuple,
    length: tl.constexpr,
    EXPONENTIAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(length, BLOCK)
    steps = member(all_steps, tl.program_id(0) // blocks, sizes)
    out = member(all_out, tl.program_id(0) // blocks, sizes)
    row = tl.program_id(0) % blocks * BLOCK
    places = tl.arange(0, BLOCK)
    own = load_vector(steps, row + places, row + places < length)
    # Not `on_the_diagonal`: here a sum is a result, and may be infinite.
    sums = tl.cumsum(tl.where(places[:, None] > places[None, :], own[:, None], 0), 0)
    _store_sums(out, row, row, length, tl.where(places[:, None] >= places[None, :], sums, -float("inf")), EXPONENTIAL)
    down = tl.cumsum(own, 0)
    for back in range(BLOCK, row + 1, BLOCK):
        across, total = to_the_end(steps, row - back, length, BLOCK)
        _store_sums(out, row, row - back, length, down[:, None] + across[None, :], EXPONENTIAL)
        down += total
    for column in range(row + BLOCK, length, BLOCK):
        _store_sums(out, row, column, length, tl.full((BLOCK, BLOCK), -float("inf"), tl.float32), EXPONENTIAL)


def segment_sums(steps: Tensor, exponential: bool, dtype: torch.dtype, block: int = 64) -> Tensor:
    """From [..., length] to [..., length, length], with minus infinity above the diagonal; or the `exp` of that."""
    *batch, length = steps.shape
    out = steps.new_empty((*batch, length, length), dtype=dtype)
    block = tile_size(length, block)
    operands = (strided(steps.unsqueeze(-2), batch), strided(out, batch))
    grid = (math.prod(batch) * triton.cdiv(length, block),)
    _segment_sums[grid](*operands, sizes_of(batch), length, exponential, block, num_warps=max(block // 32, 1))
    return out
