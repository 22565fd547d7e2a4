"""The state after each chunk: the one before it, decayed, plus the chunk's own product."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chunk_products import USUAL, Tiling, batch_of, described, is_better_swapped, less_product, terms_tile
from .scan_tiles import empty_in_order, load, member, own_tile, sizes_of, store, tile_height, tile_size

_ENOUGH_BLOCKS = 512  # to fill a GPU with wide tiles


@triton.jit
def _of_chunk(matrix: tl.tuple, matrices: tl.tuple, chunk: tl.tensor) -> tl.tuple:
    """From the first chunk's matrix. Chunks are the last axis of the batch."""
    return matrix[0] + tl.cast(chunk, tl.int64) * matrices[3], matrix[1], matrix[2]


@triton.jit
def _step(steps: tl.tuple, place: tl.tensor) -> tl.tensor:
    return tl.load(steps[0] + tl.cast(place, tl.int64) * steps[2]).to(tl.float32)


@triton.jit
def _chunk_states(
    all_steps: tl.tuple,
    initial: tl.tuple,
    left: tl.tuple,
    right: tl.tuple,
    scale: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    chunks: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    terms: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    index, row, column = own_tile(rows, columns, HEIGHT, WIDTH)
    steps = member(all_steps, index, sizes)
    first_left = member(left, index, sizes)
    first_right = member(right, index, sizes)
    first_scale = None if scale is None else member(scale, index, sizes)
    states = member(out, index, sizes)

    # A state that grows may overflow and come back, or vanish and come back. Then none is carried on.
    grows = False
    for start in range(1, chunks + 1, 32):
        places = start + tl.arange(0, 32)
        grows |= tl.max(tl.load(steps[0] + places.to(tl.int64) * steps[2], places <= chunks, 0)) > 0

    negated = 0 - load(member(initial, index, sizes), row, column, rows, columns, HEIGHT, WIDTH).to(tl.float32)
    store(states, row, column, rows, columns, 0 - negated)
    for chunk in range(chunks):
        negated = tl.where(grows, 0, negated * tl.exp(_step(steps, chunk + 1)))
        a = _of_chunk(first_left, left, chunk)
        b = _of_chunk(first_right, right, chunk)
        factors = None if scale is None else _of_chunk(first_scale, scale, chunk)
        negated = less_product(negated, a, b, factors, row, column, rows, columns, terms, TERMS)
        store(_of_chunk(states, out, chunk + 1), row, column, rows, columns, 0 - negated)

    if grows:  # each state adds the earlier products up by itself, from the last state down
        for back in range(chunks):
            tl.debug_barrier()
            state = tl.zeros((HEIGHT, WIDTH), tl.float32)
            exponent = 0.0
            for further in tl.range(back, chunks + 1, num_stages=1):
                gain = load(_of_chunk(states, out, chunks - further), row, column, rows, columns, HEIGHT, WIDTH)
                state += tl.exp(exponent) * gain
                exponent += _step(steps, chunks - further)
            tl.debug_barrier()
            store(_of_chunk(states, out, chunks - back), row, column, rows, columns, state)


def chunk_states(
    steps: Tensor,
    initial: Tensor,
    left: Tensor,
    right: Tensor,
    scale: Tensor | None,
    order: Sequence[int] | None = None,
    tiling: Tiling = USUAL,
) -> Tensor:
    """Returns FP32 states [..., chunks + 1, rows, columns], from `initial` on.

    State z + 1 is `exp(steps[z + 1])` times state z, plus `(left * scale) @ right` of chunk z. The last axis of the
    batch has the chunks. It has size 1 in `initial` and in `steps`, which is a row of `chunks + 1` entries.
    """
    *batch, _ = batch_of(steps, initial, left, right, scale)
    chunks = steps.shape[-1] - 1
    result = out = empty_in_order([*batch, chunks + 1, left.shape[-2], right.shape[-1]], order, torch.float32, left)
    if is_better_swapped(left, right):
        initial, left, right, out = initial.mT, right.mT, left.mT, out.mT
    rows, terms = left.shape[-2:]
    columns = right.shape[-1]
    height = tile_height(rows, tiling.rows, columns, terms)
    blocks = math.prod(batch) * triton.cdiv(rows, height)
    is_few = blocks * triton.cdiv(columns, tiling.columns) < _ENOUGH_BLOCKS
    tile = (height, tile_size(columns, tiling.rows if is_few else tiling.columns), terms_tile(left, right, tiling))
    operands = [*described([*batch, chunks], steps, initial, left, right, scale), *described(out.shape[:-2], out)]
    grid = (blocks * triton.cdiv(columns, tile[1]),)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    _chunk_states[grid](*operands, sizes_of([*batch, 1]), chunks, rows, columns, terms, *tile, **options)
    return result
