"""The thin products of adapters that share an input, and their gradients. Each reads its wide operand once.

All tensors are contiguous, and the rank is a power of two from 16. `downs` is [adapters, rank, width], `lows` is
[adapters, rows, rank], and an `up` is [outputs, rank]. `lows` and their gradients include dropout's 1 / (1 - rate).
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import Tiling, add_up, dropped, load_tile, parts_of, store_tile, threshold_of

MOST_ADAPTERS = 3
DOWN = Tiling(64, 128, 2048, 4, 3)
UP = Tiling(64, 128, 64, 4, 1)
UP_GRADIENTS = Tiling(64, 256, 256, 4, 3)
DOWN_GRADIENTS = Tiling(64, 64, 512, 4, 3)


@triton.jit
def _down(
    x,
    downs,
    keys,
    lows,
    height,
    factor,
    ADAPTERS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    THRESHOLD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
):
    adapter = tl.program_id(0) % ADAPTERS  # neighbours share their rows of x through L2
    rows = tl.program_id(0) // ADAPTERS * ROWS + tl.arange(0, ROWS)
    part = tl.program_id(1)
    ranks = tl.arange(0, RANK)
    low = tl.zeros((ROWS, RANK), tl.float32)
    for start in range(part * SPAN, tl.minimum((part + 1) * SPAN, WIDTH), COLUMNS):
        columns = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)
        tile = load_tile(x, rows, columns, height, WIDTH)
        tile = dropped(tile, keys, adapter, rows, columns, height, WIDTH, THRESHOLD)
        down = load_tile(downs + adapter * RANK * WIDTH, ranks, columns, RANK, WIDTH)
        low = tl.dot(tile, down.T, low)
    lows += (part * ADAPTERS + adapter).to(tl.int64) * height * RANK
    store_tile(lows, low * factor, rows, ranks, height, RANK)


def down(x: Tensor, downs: Tensor, keys: Tensor | None, rate: float, tiling: Tiling = DOWN) -> Tensor:
    """Returns `lows`."""
    adapters, rank, width = downs.shape
    height = len(x)
    lows = x.new_empty((adapters, height, rank))
    grid = (adapters * triton.cdiv(height, tiling.rows), triton.cdiv(width, tiling.span))
    parts = parts_of(lows, grid[1])
    sizes = (adapters, rank, width, threshold_of(rate), *tiling[:3])
    _down[grid](x, downs, keys, parts, height, 1 / (1 - rate), *sizes, num_warps=tiling.warps, num_stages=tiling.stages)
    add_up([(parts, lows)])
    return lows


@triton.jit
def _up(
    low,
    up,
    bias,
    out,
    height,
    scale,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    ranks = tl.arange(0, RANK)
    tile = tl.dot(load_tile(low, rows, ranks, height, RANK), load_tile(up, columns, ranks, WIDTH, RANK).T) * scale
    if bias is not None:
        tile += tl.load(bias + columns, columns < WIDTH, 0.0)[None, :]
    store_tile(out, tile, rows, columns, height, WIDTH)


def project(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    lows: Tensor,
    ups: Sequence[Tensor],
    scale: float,
    tiling: Tiling = UP,
) -> list[Tensor]:
    """Returns each `linear(x, weight, bias) + scale * linear(low, up)`. The frozen product adds itself to the thin."""
    _, height, rank = lows.shape
    outs = [x.new_empty((height, len(up))) for up in ups]
    for weight, bias, low, up, out in zip(weights, biases, lows, ups, outs, strict=True):
        grid = (triton.cdiv(height, tiling.rows), triton.cdiv(len(up), tiling.columns))
        _up[grid](low, up, bias, out, height, scale, rank, len(up), *tiling[:2], num_warps=tiling.warps)
        out.addmm_(x, weight.T)
    return outs


@triton.jit
def _up_gradients(
    d_out,
    low,
    up,
    d_low,
    d_up,
    height,
    scale,
    factor,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    part = tl.program_id(1)
    ranks = tl.arange(0, RANK)
    d_low += tl.program_id(0).to(tl.int64) * height * RANK
    up = load_tile(up, columns, ranks, WIDTH, RANK)
    total = tl.zeros((COLUMNS, RANK), tl.float32)
    for start in range(part * SPAN, tl.minimum((part + 1) * SPAN, height), ROWS):
        rows = start + tl.arange(0, ROWS)
        tile = load_tile(d_out, rows, columns, height, WIDTH)
        total = tl.dot(tile.T, load_tile(low, rows, ranks, height, RANK), total)
        store_tile(d_low, tl.dot(tile, up) * (scale * factor), rows, ranks, height, RANK)
    store_tile(d_up + part.to(tl.int64) * WIDTH * RANK, total * scale, columns, ranks, WIDTH, RANK)


def up_gradients(
    lows: Tensor,
    ups: Sequence[Tensor],
    d_outs: Sequence[Tensor],
    scale: float,
    rate: float,
    tiling: Tiling = UP_GRADIENTS,
) -> list[Tensor]:
    """Returns the gradient of `lows`, and then that of each `up` in FP32."""
    _, height, rank = lows.shape
    d_lows = torch.empty_like(lows)
    d_ups = [torch.empty_like(up, dtype=torch.float32) for up in ups]
    pairs = []
    for d_out, low, up, d_low, d_up in zip(d_outs, lows, ups, d_lows, d_ups, strict=True):
        grid = (triton.cdiv(len(up), tiling.columns), triton.cdiv(height, tiling.span))
        parts = (parts_of(d_low, grid[0]), parts_of(d_up, grid[1]))
        sizes = (height, scale, 1 / (1 - rate), rank, len(up), *tiling[:3])
        _up_gradients[grid](d_out, low, up, *parts, *sizes, num_warps=tiling.warps, num_stages=tiling.stages)
        pairs += zip(parts, (d_low, d_up), strict=True)
    add_up(pairs)
    return [d_lows, *d_ups]


@triton.jit
def _through_adapter(
    tile,
    d_tile,
    total,
    d_lows,
    downs,
    keys,
    rows,
    columns,
    height,
    ADAPTER: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    THRESHOLD: tl.constexpr,
):
    """Adds one adapter's share to the gradient of a tile of x, and the tile's share to the adapter's."""
    ranks = tl.arange(0, RANK)
    d_low = load_tile(d_lows + ADAPTER * height * RANK, rows, ranks, height, RANK)
    down = load_tile(downs + ADAPTER * RANK * WIDTH, ranks, columns, RANK, WIDTH)
    d_tile += dropped(tl.dot(d_low, down), keys, ADAPTER, rows, columns, height, WIDTH, THRESHOLD)
    tile = dropped(tile, keys, ADAPTER, rows, columns, height, WIDTH, THRESHOLD)
    return d_tile, tl.dot(tile.T, d_low, total)


@triton.jit
def _down_gradients(
    x,
    d_lows,
    downs,
    keys,
    d_x,
    d_downs,
    height,
    ADAPTERS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    THRESHOLD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    part = tl.program_id(1)
    first = tl.zeros((COLUMNS, RANK), tl.float32)
    second = tl.zeros((COLUMNS, RANK), tl.float32)
    third = tl.zeros((COLUMNS, RANK), tl.float32)
    for start in range(part * SPAN, tl.minimum((part + 1) * SPAN, height), ROWS):
        rows = tl.multiple_of(start, ROWS) + tl.arange(0, ROWS)
        tile = load_tile(x, rows, columns, height, WIDTH)
        d_tile = tl.zeros((ROWS, COLUMNS), tl.float32)
        d_tile, first = _through_adapter(
            tile, d_tile, first, d_lows, downs, keys, rows, columns, height, 0, RANK, WIDTH, THRESHOLD
        )
        if ADAPTERS > 1:
            d_tile, second = _through_adapter(
                tile, d_tile, second, d_lows, downs, keys, rows, columns, height, 1, RANK, WIDTH, THRESHOLD
            )
        if ADAPTERS > 2:
            d_tile, third = _through_adapter(
                tile, d_tile, third, d_lows, downs, keys, rows, columns, height, 2, RANK, WIDTH, THRESHOLD
            )
        if d_x is not None:
            store_tile(d_x, d_tile, rows, columns, height, WIDTH)
    ranks = tl.arange(0, RANK)
    totals = (first, second, third)
    for adapter in tl.static_range(ADAPTERS):
        place = d_downs + (part * ADAPTERS + adapter).to(tl.int64) * RANK * WIDTH
        store_tile(place, totals[adapter].T, ranks, columns, RANK, WIDTH)


def down_gradients(
    x: Tensor,
    downs: Tensor,
    keys: Tensor | None,
    d_lows: Tensor,
    weights: Sequence[Tensor],
    d_outs: Sequence[Tensor],
    rate: float,
    tiling: Tiling = DOWN_GRADIENTS,
) -> list[Tensor]:
    """Returns the gradient of `downs` in FP32. Given the frozen `weights`, it then returns the whole gradient of x."""
    adapters, rank, width = downs.shape
    height = len(x)
    d_downs = torch.empty_like(downs, dtype=torch.float32)
    d_x = torch.empty_like(x) if weights else None
    grid = (triton.cdiv(width, tiling.columns), triton.cdiv(height, tiling.span))
    parts = parts_of(d_downs, grid[1])
    sizes = (height, adapters, rank, width, threshold_of(rate), *tiling[:3])
    _down_gradients[grid](x, d_lows, downs, keys, d_x, parts, *sizes, num_warps=tiling.warps, num_stages=tiling.stages)
    add_up([(parts, d_downs)])
    if d_x is None:
        return [d_downs]
    for d_out, weight in zip(d_outs, weights, strict=True):
        d_x.addmm_(d_out, weight)
    return [d_downs, d_x]
