"""A causal product whose weights decay with distance. Its operands are as chunk_products.py has them."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chunk_products import USUAL, Tiling, batch_of, described, less_product, scaled_product
from .scan_tiles import (
    SMALLEST_TILE,
    empty_in_order,
    load,
    load_vector,
    member,
    product,
    sizes_of,
    store,
    tile_height,
    tile_size,
)
from .segment_sums import from_the_start, on_the_diagonal, to_the_end

_FEWEST_SHARING = 8  # heads with the same queries and keys, whose scores are then worth a launch of their own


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
    if keys is not None:
        zeros = tl.zeros((BLOCK, BLOCK), tl.float32)
        weights *= 0 - less_product(zeros, queries, keys, None, row, first, length, length, terms, TERMS)
    elif queries is not None:
        weights *= load(queries, row, first, length, length, BLOCK, BLOCK).to(tl.float32)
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


def decayed_product(
    decays: Tensor,
    values: Tensor,
    queries: Tensor | None,
    keys: Tensor | None,
    scale: Tensor | None,
    is_cumulative: bool,
    dtype: torch.dtype,
    order: Sequence[int] | None = None,
    tiling: Tiling = USUAL,
) -> Tensor:
    """`tril(exp(segment sums of decays) * (queries @ keys.mT) * scale) @ values`, where a factor may be left out.

    Without `keys`, the queries are the scores.
    If it `is_cumulative`, `decays` holds running totals, and a segment's sum is the difference of two.
    """
    batch = batch_of(decays, values, queries, keys, scale)
    length, columns = values.shape[-2:]
    if (
        queries is not None
        and keys is not None
        and math.prod(batch) >= _FEWEST_SHARING * math.prod(batch_of(queries, keys))
    ):
        queries = scaled_product(queries, keys.mT, None, torch.float32, tiling=tiling._replace(columns=tiling.rows))
        keys = None
    terms = 1 if keys is None else keys.shape[-1]
    out = empty_in_order([*batch, length, columns], order, dtype, values)
    sides = [columns] if keys is None else [columns, terms]
    block = tile_height(length, tiling.rows, *sides)
    tile = (
        block,
        tile_size(columns, tiling.columns * (2 if block == SMALLEST_TILE else 1)),
        tile_size(terms, tiling.terms),
    )
    grid = (math.prod(batch) * triton.cdiv(length, block) * triton.cdiv(columns, tile[1]),)
    operands = described(batch, decays, values, queries, None if keys is None else keys.mT, scale, out)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    _decayed_product[grid](*operands, sizes_of(batch), length, columns, terms, is_cumulative, *tile, **options)
    return out
