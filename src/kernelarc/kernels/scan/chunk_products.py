"""The products of a chunked scan. Operands are batches of matrices with any strides, which broadcast as in `matmul`.

A vector is a matrix of one row. The arithmetic has FP32 accuracy, whatever the operands' types.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .scan_tiles import (
    SMALLEST_TILE,
    empty_in_order,
    load,
    load_vector,
    member,
    own_tile,
    product,
    sizes_of,
    store,
    strided,
    tile_height,
    tile_size,
)


class Tiling(NamedTuple):
    rows: int = 64
    columns: int = 128
    terms: int = 64
    warps: int = 4
    stages: int = 3


USUAL = Tiling()


@triton.jit
def less_product(
    negated: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    scale: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    terms: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    """Subtracts one tile of a product. Triton would fold an addition into the product, whose sums are truncated."""
    HEIGHT: tl.constexpr = negated.shape[0]
    WIDTH: tl.constexpr = negated.shape[1]
    for start in range(0, terms, TERMS):
        a = load(left, row, start, rows, terms, HEIGHT, TERMS)
        b = load(right, start, column, terms, columns, TERMS, WIDTH)
        if scale is not None:
            places = start + tl.arange(0, TERMS)
            a = a.to(tl.float32) * load_vector(scale, places, places < terms)[None, :]
        negated -= product(a, b)
    return negated


@triton.jit
def _scaled_product(
    left: tl.tuple,
    right: tl.tuple,
    scale: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    rows: tl.constexpr,
    columns: tl.constexpr,
    terms: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    index, row, column = own_tile(rows, columns, HEIGHT, WIDTH)
    a = member(left, index, sizes)
    b = member(right, index, sizes)
    factors = None if scale is None else member(scale, index, sizes)
    zeros = tl.zeros((HEIGHT, WIDTH), tl.float32)
    values = 0 - less_product(zeros, a, b, factors, row, column, rows, columns, terms, TERMS)
    store(member(out, index, sizes), row, column, rows, columns, values)


def batch_of(*operands: Tensor | None) -> list[int]:
    return list(torch.broadcast_shapes(*(one.shape[:-2] for one in operands if one is not None)))


def described(batch: Sequence[int], *operands: Tensor | None) -> list[tuple[Tensor | int, ...] | None]:
    return [None if one is None else strided(one, batch) for one in operands]


def terms_tile(left: Tensor, right: Tensor, tiling: Tiling) -> int:
    """A right operand that is split takes far more shared memory."""
    is_split = right.dtype != torch.bfloat16 and not (left.dtype == right.dtype and right.itemsize == 2)
    return tile_size(left.shape[-1], max(tiling.terms // 2, SMALLEST_TILE) if is_split else tiling.terms)


def is_better_swapped(left: Tensor, right: Tensor) -> bool:
    """The left operand is scaled and split in registers. So it is the one that must be split anyway, or the smaller."""
    return (right.itemsize, -right.shape[-1]) > (left.itemsize, -left.shape[-2])


def scaled_product(
    left: Tensor,
    right: Tensor,
    scale: Tensor | None,
    dtype: torch.dtype,
    order: Sequence[int] | None = None,
    tiling: Tiling = USUAL,
) -> Tensor:
    """`(left * scale) @ right`. `order` lists the result's axes from the outermost in memory."""
    batch = batch_of(left, right, scale)
    result = out = empty_in_order([*batch, left.shape[-2], right.shape[-1]], order, dtype, left)
    if is_better_swapped(left, right):
        left, right = right.mT, left.mT
        out = out.mT
    rows, terms = left.shape[-2:]
    columns = right.shape[-1]
    width = tile_size(columns, tiling.columns)
    tile = (tile_height(rows, tiling.rows, width, terms), width, terms_tile(left, right, tiling))
    grid = (math.prod(batch) * triton.cdiv(rows, tile[0]) * triton.cdiv(columns, tile[1]),)
    operands = described(batch, left, right, scale, out)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    _scaled_product[grid](*operands, sizes_of(batch), rows, columns, terms, *tile, **options)
    return result
