"""Sorts a routing by expert, on the device. A pair is a token and one of its choices; a slot is a pair's sorted place.

Pairs keep their order within an expert, so sums over them give the same bits on every call.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

RUN = tl.constexpr(32)  # for sums over slots, an expert's are padded to a multiple, so that products have no edge
MOST_EXPERTS = 2047
MOST_PAIRS = 1 << 30  # slots are counted in 32 bits
_LARGEST_BLOCK = 512  # of pairs, which one program sorts
_COUNTS_AT_ONCE = 8192
_SLOTS_AT_ONCE = tl.constexpr(256)


class Routing(NamedTuple):
    pairs: Tensor  # of each slot; -1 in the padding
    spans: Tensor  # of each expert: its first slot, and the end of its padding
    tiles: Tensor  # of each tile of slots: its expert, or -1 if it is spare, and its first slot


@triton.jit
def _keys(indices: tl.tensor, pair_count: tl.tensor, experts: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns this program's experts. A pair that names none, or lies beyond the last, gets the next number."""
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + pair, pair < pair_count, -1)
    return tl.where((index >= 0) & (index < experts), index, experts).to(tl.int32)


@triton.jit(do_not_specialize=["pair_count", "experts"])
def _count(
    indices: tl.tensor,
    counts: tl.tensor,
    pair_count: tl.tensor,
    experts: tl.tensor,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    found = tl.histogram(_keys(indices, pair_count, experts, BLOCK), BINS)
    tl.store(counts + tl.program_id(0).to(tl.int64) * BINS + tl.arange(0, BINS), found)


@triton.jit(do_not_specialize=["pair_count", "experts"])
def _place(
    indices: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    pair_count: tl.tensor,
    experts: tl.tensor,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Sorts one block of pairs, and puts each expert's behind those of the earlier blocks."""
    block = tl.program_id(0)
    bins = tl.arange(0, BINS)
    keys = _keys(indices, pair_count, experts, BLOCK)
    own = tl.histogram(keys, BINS)
    totals = own
    earlier = tl.zeros((BINS,), tl.int32)
    if counts is not None:
        totals = tl.zeros((BINS,), tl.int32)
        for start in range(0, tl.num_programs(0), ROWS):
            others = start + tl.arange(0, ROWS)[:, None]
            counted = tl.load(counts + others.to(tl.int64) * BINS + bins[None, :], others < tl.num_programs(0), 0)
            totals += tl.sum(counted, 0)
            earlier += tl.sum(tl.where(others < block, counted, 0), 0)
    ends = tl.cumsum(totals, 0)
    tl.store(offsets + bins, ends, (bins < experts) & (block == 0))
    shifts = ends - totals + earlier - (tl.cumsum(own, 0) - own)
    ranks = tl.arange(0, BLOCK)
    tagged = tl.sort(keys * BLOCK + ranks)
    pair = block * BLOCK + tagged % BLOCK
    tl.store(order + tl.gather(shifts, tagged // BLOCK, 0) + ranks, pair, pair < pair_count)


def sort(indices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns the pair in each slot, and the end of each expert's slots. Pairs that name no expert come last."""
    pair_count = indices.numel()
    indices = indices.contiguous()
    order = indices.new_empty(pair_count, dtype=torch.int32)
    offsets = indices.new_empty(experts, dtype=torch.int32)
    block = 32 if pair_count <= 32 else 128 if pair_count <= 128 else _LARGEST_BLOCK
    blocks = max(triton.cdiv(pair_count, block), 1)
    bins = max(triton.next_power_of_2(experts + 1), 32)
    counts = None
    if blocks > 1:
        counts = order.new_empty((blocks, bins))
        _count[(blocks,)](indices, counts, pair_count, experts, block, bins)
    sizes = (pair_count, experts, block, bins, _COUNTS_AT_ONCE // bins)
    _place[(blocks,)](indices, counts, order, offsets, *sizes, num_warps=8 if block == _LARGEST_BLOCK else 4)
    return order, offsets


@triton.jit
def spans_of(offsets: tl.tensor, experts: tl.tensor, slots: tl.tensor, BINS: tl.constexpr) -> tl.tuple:
    """Returns each expert's first slot and its count. The slots after the last expert's are one more group."""
    bins = tl.arange(0, BINS)
    starts = tl.load(offsets + bins - 1, (bins > 0) & (bins <= experts), 0)
    starts = tl.minimum(tl.maximum(starts, 0), slots).to(tl.int32)
    ends = tl.minimum(tl.load(offsets + bins, bins < experts, slots), slots).to(tl.int32)
    return starts, tl.where(bins <= experts, tl.maximum(ends - starts, 0), 0)


@triton.jit(do_not_specialize=["pair_count"])
def _pad(
    order: tl.tensor,
    offsets: tl.tensor,
    padded: tl.tuple,
    pair_count: tl.tensor,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    pairs, spans, tiles = padded
    expert = tl.program_id(0)
    bins = tl.arange(0, BINS)
    starts, counts = spans_of(offsets, tl.num_programs(0), pair_count, BINS)
    source = tl.sum(tl.where(bins == expert, starts, 0))
    count = tl.sum(tl.where(bins == expert, counts, 0))
    first = tl.sum(tl.where(bins < expert, tl.cdiv(counts, RUN) * RUN, 0))
    first_tile = tl.sum(tl.where(bins < expert, tl.cdiv(counts, TILE), 0))
    tl.store(spans + 2 * expert, first)
    tl.store(spans + 2 * expert + 1, first + tl.cdiv(count, RUN) * RUN)
    for tile in range(tl.cdiv(count, TILE)):
        tl.store(tiles + 2 * (first_tile + tile), expert)
        tl.store(tiles + 2 * (first_tile + tile) + 1, first + tile * TILE)
    for start in range(0, count, _SLOTS_AT_ONCE):
        place = start + tl.arange(0, _SLOTS_AT_ONCE)
        tl.store(pairs + first + place, tl.load(order + source + place, place < count), place < count)


def padded(indices: Tensor, experts: int, tile: int) -> Routing:
    """Sorts, and pads each expert's slots. `RUN` must divide `tile`. An index that names no expert gets no slot."""
    order, offsets = sort(indices, experts)
    pair_count = len(order)
    busy = min(experts, pair_count)  # at most
    slots = RUN.value * (pair_count // RUN.value + busy)
    tile_count = pair_count // tile + busy
    pairs, tiles = order.new_full((slots + 2 * tile_count,), -1).split([slots, 2 * tile_count])
    spans = order.new_empty((experts, 2))
    _pad[(experts,)](order, offsets, (pairs, spans, tiles), pair_count, tile, triton.next_power_of_2(experts + 1))
    return Routing(pairs, spans, tiles.view(-1, 2))
