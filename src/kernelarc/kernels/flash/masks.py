"""A boolean mask as the kernels read it: a bit for each score, and for each tile whether to skip it or read its bits.

Bit i of `bits[..., word, query]` stands for the key `32 * word + i`. Dropout's bits lie in the same way.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_QUERIES = tl.constexpr(64)
TILE_KEYS = tl.constexpr(128)  # both lengths are padded to a multiple of this
WORD = tl.constexpr(32)
EMPTY = tl.constexpr(0)
PARTIAL = tl.constexpr(1)
FULL = tl.constexpr(2)  # all of its queries and keys exist, too


class Summary(NamedTuple):
    kinds: Tensor  # uint8 [1 or batch, tiles of queries, tiles of keys]
    bits: Tensor  # int32 [1 or batch, words, padded queries], and zero in the padding


def padded(length: int) -> int:
    tile: int = TILE_KEYS.value
    return (length + tile - 1) // tile * tile


def bits_shape(queries: int, keys: int) -> tuple[int, int]:
    return padded(keys) // WORD.value, padded(queries)


def empty_summary(mask: Tensor) -> Summary:
    batch, queries, keys = mask.shape
    tiles = (padded(queries) // TILE_QUERIES.value, padded(keys) // TILE_KEYS.value)
    kinds = mask.new_empty((batch, *tiles), dtype=torch.uint8)
    return Summary(kinds, mask.new_empty((batch, *bits_shape(queries, keys)), dtype=torch.int32))


@triton.jit
def _summarise(
    mask: tl.tensor, strides: tl.tuple, kinds: tl.tensor, bits: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> None:
    WORDS: tl.constexpr = TILE_KEYS // WORD
    across = tl.cdiv(keys, TILE_KEYS)
    down = tl.cdiv(queries, TILE_KEYS) * (TILE_KEYS // TILE_QUERIES)
    tile = tl.program_id(0).to(tl.int64)
    batch = tile // (down * across)
    rows = tile // across % down * TILE_QUERIES + tl.arange(0, TILE_QUERIES)[:, None]
    columns = tile % across * TILE_KEYS + tl.arange(0, TILE_KEYS)[None, :]
    places = mask + batch * strides[0] + rows * strides[1] + columns * strides[2]
    is_seen = tl.load(places, (rows < queries) & (columns < keys), 0) != 0
    words = tl.sum((is_seen.to(tl.int32) << (columns % WORD).to(tl.int32)).reshape(TILE_QUERIES, WORDS, WORD), 2)
    word = tile % across * WORDS + tl.arange(0, WORDS)[None, :]
    tl.store(bits + (batch * across * WORDS + word) * down * TILE_QUERIES + rows, words)
    kind = tl.max((words != 0).to(tl.int32)) + tl.min((words == -1).to(tl.int32))
    tl.store(kinds + tile, kind)


def summarise(mask: Tensor) -> Summary:
    """Takes [batch, queries, keys], true where a query sees a key."""
    summary = empty_summary(mask)
    _summarise[(summary.kinds.numel(),)](mask, mask.stride(), *summary, *mask.shape[1:])
    return summary
