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

from .scan_tiles import empty_in_order, load, load_vector, member, product, sizes_of, store, strided, tile_size
from .segment_sums import from_the_start, on_the_diagonal, to_the_end


class Tiling(NamedTuple):
    rows: int = 64
    columns: int = 128
    terms: int = 64
    warps: int = 4
    stages: int = 2


_USUAL = Tiling()


@triton.jit
def _tile_of_product(
    left: tl.tuple,
    right: tl.tuple,
    scale: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    terms: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    negated = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, terms, TERMS):
        a = load(left, row, start, rows, terms, HEIGHT, TERMS)
        b = load(right, start, column, terms, columns, TERMS, WIDTH)
        if scale is not None:
            places = start + tl.arange(0, TERMS)
            a = a.to(tl.float32) * load_vector(scale, places, places < terms)[None, :]
        negated -= product(a, b)  # Triton would fold an addition into the product, whose sums are truncated
    return 0 - negated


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
    across = tl.cdiv(columns, WIDTH)
    down = tl.cdiv(rows, HEIGHT)
    column = tl.program_id(0) % across * WIDTH
    row = tl.program_id(0) // across % down * HEIGHT
    index = tl.program_id(0) // across // down
    a = member(left, index, sizes)
    b = member(right, index, sizes)
    factors = None if scale is None else member(scale, index, sizes)
    values = _tile_of_product(a, b, factors, row, column, rows, columns, terms, HEIGHT, WIDTH, TERMS)
    store(member(out, index, sizes), row, column, rows, columns, values)


@triton.jit
def _weights(
    exponents: tl.tensor,
    queries: tl.tuple,
    keys: tl.tuple,
    scale: tl.tuple,
    row: tl.tensor,
    first: tl.tensor,
    length: tl.constexpr,
    terms: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    """What each row from `row` on takes of each value from `first` on. `keys` are transposed."""
    BLOCK: tl.constexpr = exponents.shape[0]
    weights = tl.exp(exponents)
    if queries is not None:
        weights *= _tile_of_product(queries, keys, None, row, first, length, length, terms, BLOCK, BLOCK, TERMS)
    if scale is not None:
        places = first + tl.arange(0, BLOCK)
        weights *= load_vector(scale, places, places < length)[None, :]
    return weights


@triton.jit
def _decayed_product(
    all_decays: tl.tuple,
    all_values: tl.tuple,
    all_queries: tl.tuple,
    all_keys: tl.tuple,
    all_scales: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    length: tl.constexpr,
    columns: tl.constexpr,
    terms: tl.constexpr,
    IS_CUMULATIVE: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, WIDTH)
    down = tl.cdiv(length, BLOCK)
    column = tl.program_id(0) % across * WIDTH
    row = (down - 1 - tl.program_id(0) // across % down) * BLOCK  # the longest first
    index = tl.program_id(0) // across // down
    decays = member(all_decays, index, sizes)
    values = member(all_values, index, sizes)
    queries = None if all_queries is None else member(all_queries, index, sizes)
    keys = None if all_keys is None else member(all_keys, index, sizes)
    scale = None if all_scales is None else member(all_scales, index, sizes)

    places = tl.arange(0, BLOCK)
    if IS_CUMULATIVE:
        own = load_vector(decays, row + places, row + places < length)
        exponents = own[:, None] - own[None, :]
    else:
        own = from_the_start(decays, row, length, BLOCK)
        exponents = on_the_diagonal(decays, row, length, BLOCK)
    weights = _weights(exponents, queries, keys, scale, row, row, length, terms, TERMS)
    weights = tl.where(places[:, None] >= places[None, :], weights, 0)
    negated = 0 - product(weights, load(values, row, column, length, columns, BLOCK, WIDTH))

    if length > BLOCK:
        for back in tl.range(BLOCK, row + 1, BLOCK, num_stages=1):
            first = row - back
            if IS_CUMULATIVE:
                exponents = own[:, None] - load_vector(decays, first + places, first + places < length)[None, :]
            else:
                rest, total = to_the_end(decays, first, length, BLOCK)
                exponents = own[:, None] + rest[None, :]
                own += total
            weights = _weights(exponents, queries, keys, scale, row, first, length, terms, TERMS)
            negated -= product(weights, load(values, first, column, length, columns, BLOCK, WIDTH))
    store(member(out, index, sizes), row, column, length, columns, 0 - negated)


def batch_of(*operands: Tensor | None) -> list[int]:
    return list(torch.broadcast_shapes(*(one.shape[:-2] for one in operands if one is not None)))


def _described(batch: Sequence[int], *operands: Tensor | None) -> list[tuple[Tensor | int, ...] | None]:
    return [None if one is None else strided(one, batch) for one in operands]


def scaled_product(
    left: Tensor,
    right: Tensor,
    scale: Tensor | None,
    dtype: torch.dtype,
    order: Sequence[int] | None = None,
    tiling: Tiling = _USUAL,
) -> Tensor:
    """`(left * scale) @ right`. `order` lists the result's axes from the outermost in memory."""
    batch = batch_of(left, right, scale)
    result = out = empty_in_order([*batch, left.shape[-2], right.shape[-1]], order, dtype, left)
    # The left operand is scaled and split in registers. So it is the one that must be split anyway, or the smaller.
    if (right.itemsize, -right.shape[-1]) > (left.itemsize, -left.shape[-2]):
        left, right, out = right.mT, left.mT, out.mT
    rows, terms = left.shape[-2:]
    columns = right.shape[-1]
    tile = (tile_size(rows, tiling.rows), tile_size(columns, tiling.columns), tile_size(terms, tiling.terms))
    grid = (math.prod(batch) * triton.cdiv(rows, tile[0]) * triton.cdiv(columns, tile[1]),)
    operands = _described(batch, left, right, scale, out)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    _scaled_product[grid](*operands, sizes_of(batch), rows, columns, terms, *tile, **options)
    return result


def decayed_product(
    decays: Tensor,
    values: Tensor,
    queries: Tensor | None,
    keys: Tensor | None,
    scale: Tensor | None,
    is_cumulative: bool,
    dtype: torch.dtype,
    order: Sequence[int] | None = None,
    tiling: Tiling = _USUAL,
) -> Tensor:
    """`tril(exp(segment sums of decays) * (queries @ keys.mT) * scale) @ values`, where a factor may be left out.

    If it `is_cumulative`, `decays` holds running totals, and a segment's sum is the difference of two.
    """
    batch = batch_of(decays, values, queries, keys, scale)
    length, columns = values.shape[-2:]
    terms = 1 if keys is None else keys.shape[-1]
    out = empty_in_order([*batch, length, columns], order, dtype, values)
    block = tile_size(length, tiling.rows)
    tile = (block, tile_size(columns, tiling.columns * tiling.rows // block), tile_size(terms, tiling.terms))
    grid = (math.prod(batch) * triton.cdiv(length, block) * triton.cdiv(columns, tile[1]),)
    operands = _described(batch, decays, values, queries, None if keys is None else keys.mT, scale, out)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    _decayed_product[grid](*operands, sizes_of(batch), length, columns, terms, is_cumulative, *tile, **options)
    return out
