"""Sorts a routing by expert, on the device. A pair is a token and one of its choices; a slot is a pair's sorted place.

Pairs keep their order within an expert, so sums over them give the same bits on every call.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

RUN = tl.constexpr(32)  # an expert's slots are padded to a multiple, so that products over them have no edge
_AT_ONCE = tl.constexpr(2048)


class Routing(NamedTuple):
    pairs: Tensor  # of each slot; -1 in the padding
    spans: Tensor  # of each expert: its first slot, and the end of its padding
    tiles: Tensor  # of each tile of slots: its expert, or -1 if it is spare, and its first slot


@triton.jit
def _count(indices: tl.tensor, counts: tl.tensor, pair_count: tl.tensor) -> None:
    found = tl.zeros((_AT_ONCE,), tl.int32)
    for start in range(0, pair_count, _AT_ONCE):
        pair = start + tl.arange(0, _AT_ONCE)
        found += ((pair < pair_count) & (tl.load(indices + pair, pair < pair_count) == tl.program_id(0))).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found))


@triton.jit
def _place(
    indices: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    spans: tl.tensor,
    tiles: tl.tensor,
    pair_count: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    lanes = tl.arange(0, _AT_ONCE)
    first = 0
    first_tile = 0
    for start in range(0, expert, _AT_ONCE):
        earlier = tl.load(counts + start + lanes, start + lanes < expert, 0)
        first += tl.sum(tl.cdiv(earlier, RUN) * RUN)
        first_tile += tl.sum(tl.cdiv(earlier, TILE))
    count = tl.load(counts + expert)
    filled = first
    tl.store(spans + 2 * expert, first)
    tl.store(spans + 2 * expert + 1, first + tl.cdiv(count, RUN) * RUN)
    for tile in range(tl.cdiv(count, TILE)):
        tl.store(tiles + 2 * (first_tile + tile), expert)
        tl.store(tiles + 2 * (first_tile + tile) + 1, first + tile * TILE)
    for start in range(0, pair_count, _AT_ONCE):
        pair = start + lanes
        is_own = (pair < pair_count) & (tl.load(indices + pair, pair < pair_count) == expert)
        tl.store(pairs + filled - 1 + tl.cumsum(is_own.to(tl.int32)), pair, is_own)
        filled += tl.sum(is_own.to(tl.int32))


def sort(indices: Tensor, experts: int, tile: int) -> Routing:
    """Sorts contiguous `indices` by expert. `RUN` must divide `tile`. An index that names no expert gets no slot."""
    pair_count = indices.numel()
    busy = min(experts, pair_count)  # at most
    slots = RUN.value * (pair_count // RUN.value + busy)
    tile_count = pair_count // tile + busy
    pairs, tiles = indices.new_full((slots + 2 * tile_count,), -1, dtype=torch.int32).split([slots, 2 * tile_count])
    counts = pairs.new_empty(experts)
    spans = pairs.new_empty((experts, 2))
    _count[(experts,)](indices, counts, pair_count)
    _place[(experts,)](indices, counts, pairs, spans, tiles, pair_count, tile)
    return Routing(pairs, spans, tiles.view(-1, 2))
