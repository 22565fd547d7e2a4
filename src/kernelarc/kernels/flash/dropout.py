"""Which weights dropout keeps, as bits that depend only on a seed and on the weight's place.

Sixteen random words give 32 weights a number of 16 bits each, and all 32 are compared with the rate at once. Going from
the rate's lowest digit up, an `or` with a random word takes a bit's chance p to (1 + p) / 2, and an `and` to p / 2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .masks import EMPTY, TILE_KEYS, TILE_QUERIES, WORD, Summary, bits_shape

DIGITS = tl.constexpr(16)
ROUNDS = tl.constexpr(7)  # the fewest with which Philox passes BigCrush


def digits_of(rate: float) -> int:
    whole: int = 1 << DIGITS.value
    return min(round(rate * whole), whole - 1)


def empty_keep(query: Tensor, key: Tensor) -> Tensor:
    return query.new_empty((*query.shape[:2], *bits_shape(query.shape[2], key.shape[2])), dtype=torch.int32)


@triton.jit(do_not_specialize=["heads", "mask_batches", "down", "across"])
def _draw(
    seed: tl.tensor,
    keep: tl.tensor,
    kinds: tl.tensor,
    heads: tl.tensor,
    mask_batches: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    RATE: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
) -> None:
    """A program has a square of `TILE_KEYS`, of which there are `down` by `across`."""
    WORDS: tl.constexpr = TILE_KEYS // WORD
    TILES: tl.constexpr = TILE_KEYS // TILE_QUERIES
    plane = tl.program_id(0) // (down * across)
    row = tl.program_id(0) // across % down
    column = tl.program_id(0) % across
    is_seen = column <= row if IS_CAUSAL else True
    if kinds is not None:
        tiles = (plane // heads % mask_batches * down + row) * TILES + tl.arange(0, TILES)
        is_seen = tl.max(tl.load(kinds + tiles * across + column)) != EMPTY
    if is_seen:
        zeros = tl.zeros((WORDS, TILE_KEYS), tl.int32)
        queries = zeros + row * TILE_KEYS + tl.arange(0, TILE_KEYS)[None, :]
        words = zeros + column * WORDS + tl.arange(0, WORDS)[:, None]
        dropped = zeros.to(tl.uint32)
        for turn in tl.static_range(DIGITS // 4):
            random = tl.philox(tl.load(seed), queries, words, zeros + plane, zeros + turn, ROUNDS)
            for at in tl.static_range(4):
                dropped = dropped | random[at] if (RATE >> (4 * turn + at)) & 1 else dropped & random[at]
        places = (plane.to(tl.int64) * across * WORDS + words) * down * TILE_KEYS + queries
        tl.store(keep + places, ~dropped.to(tl.int32, bitcast=True))


def draw_keep(seed: Tensor, rate: float, query: Tensor, key: Tensor, is_causal: bool, mask: Summary | None) -> Tensor:
    """Returns [batch, heads, words, padded queries]. Squares of `TILE_KEYS` in which nothing is seen stay unwritten."""
    keep = empty_keep(query, key)
    batch, heads, words, queries = keep.shape
    down = queries // TILE_KEYS.value
    across = words * WORD.value // TILE_KEYS.value
    kinds, mask_batches = (mask.kinds, len(mask.kinds)) if mask else (None, 1)
    _draw[(batch * heads * down * across,)](
        seed, keep, kinds, heads, mask_batches, down, across, digits_of(rate), is_causal
    )
    return keep
