"""FP32 products on tensor cores, at FP32 accuracy.

As in the QR kernels, a number is two FP16 numbers, `high + low / 2048`, and three products of those stand for one.
Each row of `a` and column of `b` is first scaled by a power of two, so that its largest entry fills FP16's range.
Entries under 2**-28 of that lose bits. Where this could show in a result, its tile is computed again in plain FP32.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .triton_gemm import load_tile, operand, store_tile, tile_corner

_SPLIT_ENTRIES = 4096  # that a program takes at once
_REDONE = 64  # rows and columns of a tile that is computed again
_GROUP_M = tl.constexpr(8)


class Config(NamedTuple):
    block_m: int = 128
    block_n: int = 128
    block_k: int = 64
    stages: int = 3
    warps: int = 8


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _shift(peak: tl.tensor) -> tl.tensor:
    """The exponent that takes a row's peak from between 2**14 and 2**15 back to its true size."""
    return tl.maximum(((peak.to(tl.int32, bitcast=True) >> 23) & 255) - 141, -126)


@triton.jit
def _split(
    matrix: tl.tuple,
    high: tl.tuple,
    low: tl.tuple,
    notes: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Notes each row's shift, and whether it loses bits. The second sweep finds its rows in the cache."""
    row = tl.program_id(0) * HEIGHT
    peaks = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for column in range(0, k, WIDTH):
        peaks = tl.maximum(peaks, tl.abs(load_tile(matrix, row, column, rows, k, HEIGHT, WIDTH, True, "pointer")))
    shift = _shift(tl.max(peaks, 1))
    is_whole = tl.full((HEIGHT, WIDTH), True, tl.int1)
    for column in range(0, k, WIDTH):
        values = load_tile(matrix, row, column, rows, k, HEIGHT, WIDTH, True, "pointer")
        scaled = values * _power_of_two(-shift)[:, None]
        leading = scaled.to(tl.float16)
        store_tile(high, row, column, rows, k, leading, True)
        store_tile(low, row, column, rows, k, (scaled - leading.to(tl.float32)) * 2048, True)
        is_whole &= (values == 0) | ((tl.abs(scaled) >= 2.0**-14) & (tl.abs(scaled) < 2.0**15))  # not infinity or NaN
    down = row + tl.arange(0, HEIGHT)
    tl.store(notes + down, 2 * shift + 1 - tl.min(is_whole.to(tl.int32), 1), mask=down < rows)


@triton.jit
def _multiply(
    a_high: tl.tensor_descriptor,
    a_low: tl.tensor_descriptor,
    b_high: tl.tensor_descriptor,
    b_low: tl.tensor_descriptor,
    a_notes: tl.tensor,
    b_notes: tl.tensor,
    out: tl.tuple,
    doubts: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row, column = tile_corner(tl.program_id(0), m, n, BLOCK_M, BLOCK_N, _GROUP_M)
    negated = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    crossed = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        left = a_high.load([row, start])
        right = b_high.load([column, start]).T
        left_low = a_low.load([row, start])
        right_low = b_low.load([column, start]).T
        # Tensor cores truncate their sums, so they get short ones. Triton would fold an addition into the product.
        negated -= tl.dot(left, right)
        crossed = tl.dot(left, right_low, tl.dot(left_low, right, crossed))
    down = row + tl.arange(0, BLOCK_M)
    across = column + tl.arange(0, BLOCK_N)
    of_rows = tl.load(a_notes + down, down < m, 0)[:, None]
    of_columns = tl.load(b_notes + across, across < n, 0)
    is_lossy = (of_rows | of_columns) & 1
    shift = (of_rows >> 1) + (of_columns >> 1)
    # Lost bits move a sum by at most k * 2**-21, and its terms add up to a third of this witness or more.
    is_sure = (tl.abs(negated) + tl.abs(crossed) >= 16.0 * k) | (down >= m)[:, None] | (across >= n)[None, :]
    tl.store(doubts + row // BLOCK_M * tl.cdiv(n, BLOCK_N) + column // BLOCK_N, tl.max(tl.where(is_sure, 0, is_lossy)))
    values = (crossed / 2048 - negated) * _power_of_two(shift >> 1) * _power_of_two(shift - (shift >> 1))
    store_tile(out, row, column, m, n, values, True)


@triton.jit
def _redo(
    a: tl.tuple,
    b: tl.tuple,
    out: tl.tuple,
    doubts: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    row, column = tile_corner(tl.program_id(0), m, n, SIDE, SIDE, _GROUP_M)
    if tl.load(doubts + row // BLOCK_M * tl.cdiv(n, BLOCK_N) + column // BLOCK_N) != 0:
        negated = tl.zeros((SIDE, SIDE), tl.float32)
        for start in range(0, k, 32):
            left = load_tile(a, row, start, m, k, SIDE, 32, True, "pointer")
            right = load_tile(b, start, column, k, n, 32, SIDE, True, "pointer")
            negated -= tl.dot(left, right, input_precision="ieee")
        store_tile(out, row, column, m, n, 0 - negated, True)


def _halves(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """High and low, with K contiguous and rows that TMA can address; and the notes on each row."""
    rows, k = matrix.shape
    high, low = (matrix.new_empty_strided((rows, k), (k + -k % 16, 1), dtype=torch.float16) for _ in range(2))
    notes = matrix.new_empty(rows, dtype=torch.int32)
    width = min(_SPLIT_ENTRIES // (1 if matrix.stride(1) == 1 else 16), max(16, 1 << (k - 1).bit_length()))
    height = _SPLIT_ENTRIES // width
    _split[(-(-rows // height),)](*map(operand, (matrix, high, low)), notes, rows, k, height, width, num_warps=8)
    return high, low, notes


def matmul(a: Tensor, b: Tensor, config: Config = Config()) -> Tensor:  # noqa: B008
    """`a` is [..., K] and `b` is [K, N], with any strides; neither is empty."""
    k, n = b.shape
    result = a.new_empty((*a.shape[:-1], n))
    a = a.reshape(-1, k)
    out = result.view(-1, n)
    m, block_m, block_n, block_k = a.shape[0], *config[:3]
    # Truncation costs a sum of like signs as much as FP32's rounding does over 16 times as many terms.
    block_k = min(block_k, max(16, 1 << k.bit_length() >> 5))
    *lefts, a_notes = _halves(a)
    *rights, b_notes = _halves(b.T)
    doubts = a.new_empty(-(-m // block_m) * -(-n // block_n), dtype=torch.int32)
    _multiply[(len(doubts),)](
        *(operand(half, "tma", block_m, block_k) for half in lefts),
        *(operand(half, "tma", block_n, block_k) for half in rights),
        a_notes,
        b_notes,
        operand(out),
        doubts,
        m,
        n,
        k,
        block_m,
        block_n,
        block_k,
        num_stages=config.stages,
        num_warps=config.warps,
    )
    tiles = triton.cdiv(m, _REDONE) * triton.cdiv(n, _REDONE)
    _redo[(tiles,)](*map(operand, (a, b, out)), doubts, m, n, k, block_m, block_n, _REDONE, num_stages=2)
    return result
