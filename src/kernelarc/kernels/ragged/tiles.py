"""How a ragged batch falls into tiles, and what the Triton kernels do with one.

The rows before the first offset and after the last count as two more segments, which see nothing. So the programs that
write their zeros are like any others. Offsets are clamped to their tensors, so no offset leads outside one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gemm.fp32.tile_products import product as product_by_thirds
from .plain import UNLIMITED

_LARGEST_SIZE = 256  # of a head
_MOST_ROWS = 1 << 29  # rows are counted in 32 bits
FAR = tl.constexpr(1 << 30)
_SEGMENTS_AT_ONCE = tl.constexpr(128)


def covers(rows: Tensor) -> bool:
    """Whether the kernels take such an operand of [tokens, heads, size]."""
    tokens, heads, size = rows.shape
    return (
        rows.dtype in (torch.bfloat16, torch.float16, torch.float32)
        and 0 < size <= _LARGEST_SIZE
        and tokens * heads < _MOST_ROWS
    )


def room(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def tile_count(rows: int, segments: int, block: int) -> int:
    """Enough for any offsets."""
    return rows // block + segments + 2


def reach(keys: int) -> int:
    return FAR.value if keys == UNLIMITED else min(keys, FAR.value)


def with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@triton.jit
def _offset(offsets: tl.tensor, place: tl.tensor, exists: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(offsets + place, exists, 0), 0), rows).to(tl.int32)


@triton.jit
def find_tile(
    own: tl.tuple, other: tl.tuple, segments: tl.tensor, tile: tl.tensor, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Returns a tile's first row in its segment, and that segment's start and length on both sides.

    Each side is its offsets and its count of tokens. On the tile's own side, a token has `GROUP` rows. A segment's
    tiles are numbered from `start * GROUP // BLOCK` plus its own number. That needs no running sum, and leaves spares.
    """
    begun = 0
    start = 0
    other_start = 0
    end = own[1] + begun
    other_end = other[1] + begun
    for base in range(0, segments + 1, _SEGMENTS_AT_ONCE):
        place = base + tl.arange(0, _SEGMENTS_AT_ONCE)
        exists = place <= segments
        # Both sides are read together, so that a short launch waits for memory only twice.
        offset = _offset(own[0], place, exists, own[1])
        other_offset = _offset(other[0], place, exists, other[1])
        has_begun = exists & (offset * GROUP // BLOCK + place < tile)
        is_ahead = exists & ~has_begun
        begun += tl.sum(has_begun.to(tl.int32))
        start = tl.maximum(start, tl.max(tl.where(has_begun, offset, 0)))
        other_start = tl.maximum(other_start, tl.max(tl.where(has_begun, other_offset, 0)))
        end = tl.minimum(end, tl.min(tl.where(is_ahead, offset, FAR)))
        other_end = tl.minimum(other_end, tl.min(tl.where(is_ahead, other_offset, FAR)))
    first_row = tl.maximum(tile - start * GROUP // BLOCK - begun, 0) * BLOCK
    is_inside = (begun > 0) & (begun <= segments)
    return first_row, start, end - start, other_start, tl.where(is_inside, other_end - other_start, 0)


@triton.jit
def load_rows(starts: tl.tensor, exists: tl.tensor, SIZE: tl.constexpr, ROOM: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, ROOM)[None, :]
    return tl.load(starts[:, None] + columns, exists[:, None] & (columns < SIZE), 0.0)


@triton.jit
def store_rows(starts: tl.tensor, rows: tl.tensor, exists: tl.tensor, SIZE: tl.constexpr) -> None:
    columns = tl.arange(0, rows.shape[1])[None, :]
    tl.store(starts[:, None] + columns, rows, exists[:, None] & (columns < SIZE))


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`, at the accuracy of FP32 whatever their types."""
    if left.dtype == right.dtype and left.dtype != tl.float32:
        total = tl.dot(left, right, total)
    elif left.dtype == tl.bfloat16 or right.dtype == tl.bfloat16:
        total += product_by_thirds(left, right)
    else:
        total += tl.dot(left.to(tl.float32), right.to(tl.float32), input_precision="tf32x3")
    return total
