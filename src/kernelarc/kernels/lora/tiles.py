"""What the LoRA kernels share: tiles of contiguous matrices, dropout's masks, and sums over programs.

A mask is never stored. Each row and each column has a random odd 32-bit key, and an element is kept unless the product
of its two keys wraps to one of the lowest values. Odd numbers are a group, so the products along a row or a column are
independent and uniform. That costs one multiplication, whichever thread holds the element.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOTAL_BLOCK = 512
_TOTAL_PARTS = 8  # that a program reads at once


class Tiling(NamedTuple):
    rows: int
    columns: int
    span: int  # the rows or the columns that a program walks along
    warps: int
    stages: int


def threshold_of(rate: float) -> int:
    """Returns the least product of keys that is kept."""
    return min(round(rate * 2**32), 2**32 - 1) - 2**31


@triton.jit
def load_tile(matrix, rows, columns, height, WIDTH: tl.constexpr):
    is_inside = (rows[:, None] < height) & (columns[None, :] < WIDTH)
    return tl.load(matrix + rows[:, None].to(tl.int64) * WIDTH + columns[None, :], is_inside, 0.0)


@triton.jit
def store_tile(matrix, tile, rows, columns, height, WIDTH: tl.constexpr):
    is_inside = (rows[:, None] < height) & (columns[None, :] < WIDTH)
    tl.store(matrix + rows[:, None].to(tl.int64) * WIDTH + columns[None, :], tile, is_inside)


@triton.jit
def dropped(tile, keys, adapter, rows, columns, height, WIDTH: tl.constexpr, THRESHOLD: tl.constexpr):
    """`keys` are [adapters, WIDTH + height], or None for no dropout. What is kept is not scaled."""
    if keys is not None:
        keys += adapter * (WIDTH + height)
        column_keys = tl.load(keys + columns, columns < WIDTH, 0) | 1
        row_keys = tl.load(keys + WIDTH + rows, rows < height, 0) | 1
        products = tl.mul(row_keys[:, None], column_keys[None, :], sanitize_overflow=False)
        tile = tl.where(products >= THRESHOLD, tile, tl.zeros_like(tile))
    return tile


def parts_of(total: Tensor, count: int) -> Tensor:
    """Returns room for the shares of `count` programs. One alone writes the total itself."""
    return total if count == 1 else total.new_empty((count, *total.shape), dtype=torch.float32)


@triton.jit
def _add_up(parts, totals, counts, sizes, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for index in tl.static_range(len(parts)):
        if (tl.program_id(1) == index) & (tl.program_id(0) * BLOCK < sizes[index]):
            sums = tl.zeros((PARTS, BLOCK), tl.float32)
            for first in range(0, counts[index], PARTS):
                which = first + tl.arange(0, PARTS)[:, None]
                is_inside = (which < counts[index]) & (places[None, :] < sizes[index])
                sums += tl.load(parts[index] + which.to(tl.int64) * sizes[index] + places[None, :], is_inside, 0.0)
            tl.store(totals[index] + places, tl.sum(sums, 0), places < sizes[index])


def add_up(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Takes each total after its parts. One launch sums them all, in a fixed order."""
    pairs = [(parts, total) for parts, total in pairs if parts is not total]
    if pairs:
        parts, totals = zip(*pairs, strict=True)
        counts = tuple(len(one) for one in parts)
        sizes = tuple(one.numel() for one in totals)
        _add_up[(triton.cdiv(max(sizes), _TOTAL_BLOCK), len(pairs))](
            parts, totals, counts, sizes, _TOTAL_PARTS, _TOTAL_BLOCK
        )
