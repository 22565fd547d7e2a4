"""What the Triton kernels of both passes do with a tile of scores.

An operand is its tensor and its first three strides. A `plane` is one head of one sample: its batch, its head, and the
numbers of queries and keys. A `mask` is None, or a Summary's kinds and bits with its batch size.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..ragged.tiles import load_rows, room, store_rows
from .masks import EMPTY, FULL, TILE_KEYS, TILE_QUERIES, WORD, Summary

LOG2_E = tl.constexpr(1.4426950408889634)
_TILES_AT_ONCE = tl.constexpr(32)


class Tiling(NamedTuple):
    """A program has `block` rows of its result, and takes `step` rows of the other side at a time.

    Those in use fit in 99 KB, as on any card since Ampere.
    """

    block: int
    step: int
    stages: int
    warps: int

    def options(self, size: int) -> dict[str, int]:
        sides = {"SIZE": size, "ROOM": room(size), "BLOCK": self.block, "STEP": self.step}
        return sides | {"num_stages": self.stages, "num_warps": self.warps}


def as_operands(*tensors: Tensor) -> list[tuple[Any, ...]]:
    return [(tensor, *tensor.stride()[:3]) for tensor in tensors]


def as_mask(mask: Summary | None) -> tuple[Any, ...] | None:
    return mask and (*mask, len(mask.kinds))


@triton.jit
def _starts(operand: tl.tuple, batch: tl.tensor, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    start = operand[0] + batch.to(tl.int64) * operand[1] + head.to(tl.int64) * operand[2]
    return start + rows.to(tl.int64) * operand[3]


@triton.jit
def rows_of(
    operand: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
) -> tl.tensor:
    return load_rows(_starts(operand, batch, head, rows), rows < length, SIZE, ROOM)


@triton.jit
def write_rows(
    operand: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    numbers: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    store_rows(_starts(operand, batch, head, rows), numbers, rows < length, SIZE)


@triton.jit
def _kinds_of(mask: tl.tuple, plane: tl.tuple) -> tl.tuple:
    """Returns where the sample's kinds start, and how many tiles lie across its keys."""
    batch, _, queries, keys = plane
    across = tl.cdiv(keys, TILE_KEYS)
    down = tl.cdiv(queries, TILE_KEYS) * (TILE_KEYS // TILE_QUERIES)
    return mask[0] + batch % mask[2] * down * across, across


@triton.jit
def _seen_range(
    kinds: tl.tensor, stride: tl.tensor, apart: tl.tensor, length: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """Looks along two lines of tiles that are `apart`, and returns the bounds of those that are not empty."""
    count = tl.cdiv(length, TILE)
    first = count
    stop = 0
    for start in range(0, count, _TILES_AT_ONCE):
        tiles = start + tl.arange(0, _TILES_AT_ONCE)
        places = kinds + tiles * stride
        is_seen = (tl.load(places, tiles < count, EMPTY) | tl.load(places + apart, tiles < count, EMPTY)) != EMPTY
        first = tl.minimum(first, tl.min(tl.where(is_seen, tiles, count)))
        stop = tl.maximum(stop, tl.max(tl.where(is_seen, tiles + 1, 0)))
    return first * TILE, tl.minimum(stop * TILE, length)


@triton.jit
def seen_keys(
    mask: tl.tuple, plane: tl.tuple, first: tl.tensor, BLOCK: tl.constexpr, IS_CAUSAL: tl.constexpr
) -> tl.tuple:
    """Returns the bounds of the keys that a block of queries sees."""
    if mask is None:
        bounds = (0, tl.minimum(first + BLOCK, plane[3]) if IS_CAUSAL else plane[3])
    else:
        kinds, across = _kinds_of(mask, plane)
        apart = (BLOCK - 1) // TILE_QUERIES * across
        bounds = _seen_range(kinds + first // TILE_QUERIES * across, 1, apart, plane[3], TILE_KEYS)
    return bounds


@triton.jit
def seeing_queries(mask: tl.tuple, plane: tl.tuple, first: tl.tensor, IS_CAUSAL: tl.constexpr) -> tl.tuple:
    """Returns the bounds of the queries that see a block of keys."""
    if mask is None:
        bounds = (first // TILE_QUERIES * TILE_QUERIES if IS_CAUSAL else 0, plane[2])
    else:
        kinds, across = _kinds_of(mask, plane)
        bounds = _seen_range(kinds + first // TILE_KEYS, across, 0, plane[2], TILE_QUERIES)
    return bounds


@triton.jit
def _places(corner: tl.tuple, SHAPE: tl.constexpr, KEY_AXIS: tl.constexpr) -> tl.tuple:
    """Returns a tile's queries, and its keys counted from its first."""
    queries = corner[0] + tl.arange(0, SHAPE[1 - KEY_AXIS])
    return tl.expand_dims(queries, KEY_AXIS), tl.expand_dims(tl.arange(0, SHAPE[KEY_AXIS]), 1 - KEY_AXIS)


@triton.jit
def _is_set(
    bits: tl.tensor, number: tl.tensor, plane: tl.tuple, corner: tl.tuple, SHAPE: tl.constexpr, KEY_AXIS: tl.constexpr
) -> tl.tensor:
    """Reads a tile from the matrix of bits with this `number`."""
    rows = tl.cdiv(plane[2], TILE_KEYS) * TILE_KEYS
    first_word = number.to(tl.int64) * tl.cdiv(plane[3], TILE_KEYS) * (TILE_KEYS // WORD) + corner[1] // WORD
    places = bits + first_word * rows + corner[0] + tl.arange(0, SHAPE[1 - KEY_AXIS])
    _, keys = _places(corner, SHAPE, KEY_AXIS)
    words = tl.expand_dims(tl.load(places), KEY_AXIS)
    for word in tl.static_range(1, SHAPE[KEY_AXIS] // WORD):
        words = tl.where(keys >= word * WORD, tl.expand_dims(tl.load(places + word * rows), KEY_AXIS), words)
    return words & (1 << keys % WORD) != 0


@triton.jit
def masked(
    scores: tl.tensor,
    mask: tl.tuple,
    plane: tl.tuple,
    corner: tl.tuple,
    IS_CAUSAL: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tensor:
    """`corner` has the tile's first query and its first key."""
    QUERIES: tl.constexpr = scores.shape[1 - KEY_AXIS]
    if mask is None:
        if corner[1] + scores.shape[KEY_AXIS] > (tl.minimum(corner[0] + 1, plane[3]) if IS_CAUSAL else plane[3]):
            queries, keys = _places(corner, scores.shape, KEY_AXIS)
            stop = tl.minimum(queries + 1, plane[3]) if IS_CAUSAL else plane[3]
            scores = tl.where(keys < stop - corner[1], scores, float("-inf"))
    else:
        kinds, across = _kinds_of(mask, plane)
        kinds += corner[0] // TILE_QUERIES * across + corner[1] // TILE_KEYS
        if tl.load(kinds) & tl.load(kinds + (QUERIES - 1) // TILE_QUERIES * across) != FULL:
            is_seen = _is_set(mask[1], plane[0] % mask[2], plane, corner, scores.shape, KEY_AXIS)
            scores = tl.where(is_seen, scores, float("-inf"))
    return scores


@triton.jit
def is_kept(
    keep: tl.tensor, heads: tl.tensor, plane: tl.tuple, corner: tl.tuple, SHAPE: tl.constexpr, KEY_AXIS: tl.constexpr
) -> tl.tensor:
    return _is_set(keep, plane[0] * heads + plane[1], plane, corner, SHAPE, KEY_AXIS)
