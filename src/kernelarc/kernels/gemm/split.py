"""FP32 products on tensor cores, at FP32 accuracy: by split.cu on a Hopper GPU, and by PyTorch anywhere else.

As in the QR kernels, a number is two FP16 numbers, `high + low / 2048`, and three products of those stand for one.
Each row of `a` and column of `b` is first scaled by a power of two, so that its largest entry fills FP16's range.
Entries under 2**-28 of that lose bits. Where this could show in a result, its tile is computed again in plain FP32.
"""

import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..cuda.hopper import has_hopper
from .launch import Launch, Operand, Tilings, choose
from .tilings import Form, Tiling
from .triton_gemm import load_tile, operand, store_tile

__all__ = ["Tiling", "form_of", "is_worth_splitting", "matmul", "projections"]

_SPLIT_ENTRIES = 4096  # that a program takes at once
_LONGEST_HELD = 8192  # a row that one program can hold, and so needs to read only once
_LONGEST_SIDE = 1 << 24
_TERMS = tl.constexpr(32)  # high halves, and then as many low ones, make a row of one of the kernel's stages
_PIECES = tl.constexpr(16)  # in which the extremes of other rows are found
_WARP_ROWS = tl.constexpr(16)  # of a tile, which have one note of doubt
_INFINITY = tl.constexpr(0x7F800000)


class Halves(NamedTuple):
    numbers: Tensor  # [rows, twice K], with zeros up to a whole stage
    notes: Tensor  # for each row: twice the exponent that takes it back to its true size, plus one if it lost bits


@triton.jit
def _extremes(values: tl.tensor) -> tl.tuple:
    """The bits of each magnitude, which are in the order of the numbers, with NaN last; and those with zero last."""
    bits = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return bits, tl.where(bits == 0, _INFINITY, bits)


@triton.jit
def _measure(
    matrix: tl.tuple, found: tl.tensor, rows: tl.tensor, k: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Finds the largest and the least entry in one piece of each row."""
    row = tl.program_id(0) * HEIGHT
    piece = tl.program_id(1)
    largest = tl.zeros((HEIGHT, WIDTH), tl.int32)
    least = tl.full((HEIGHT, WIDTH), _INFINITY, tl.int32)
    for column in range(piece * WIDTH, k, _PIECES * WIDTH):
        bits, nonzero = _extremes(load_tile(matrix, row, column, rows, k, HEIGHT, WIDTH, True, "pointer"))
        largest = tl.maximum(largest, bits)
        least = tl.minimum(least, nonzero)
    down = row + tl.arange(0, HEIGHT)
    tl.store(found + piece * rows + down, tl.max(largest, 1), mask=down < rows)
    tl.store(found + (_PIECES + piece) * rows + down, tl.min(least, 1), mask=down < rows)


@triton.jit
def _split(
    matrix: tl.tuple,
    found: tl.tensor,
    numbers: tl.tensor,
    notes: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`found` is what `_measure` found, or None if a tile has whole rows."""
    tiles_across = tl.cdiv(k, WIDTH)
    row = tl.program_id(0) // tiles_across * HEIGHT
    column = tl.program_id(0) % tiles_across * WIDTH
    down = row + tl.arange(0, HEIGHT)
    values = load_tile(matrix, row, column, rows, k, HEIGHT, WIDTH, True, "pointer")
    if found is None:
        largest, least = _extremes(values)
    else:
        places = found + down[:, None] + tl.arange(0, _PIECES)[None, :] * rows
        largest = tl.load(places, (down < rows)[:, None], 0)
        least = tl.load(places + _PIECES * rows, (down < rows)[:, None], 0)
    peak = tl.max(largest, 1)
    exponent = tl.maximum((peak >> 23) - 141, -126)  # the scaled peak lies between 2**14 and 2**15
    scale = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
    is_lossy = (peak >= _INFINITY) | (tl.min(least, 1).to(tl.float32, bitcast=True) * scale < 2.0**-14)
    tl.store(notes + down, 2 * exponent + is_lossy.to(tl.int32), mask=(down < rows) & (column == 0))
    scaled = values * scale[:, None]
    high = scaled.to(tl.float16)
    padded = tl.cdiv(k, _TERMS) * _TERMS
    across = column + tl.arange(0, WIDTH)
    highs = numbers + down.to(tl.int64)[:, None] * (2 * padded) + (across // _TERMS * (2 * _TERMS) + across % _TERMS)
    inside = (down < rows)[:, None] & (across < padded)[None, :]
    tl.store(highs, high, mask=inside)
    tl.store(highs + _TERMS, ((scaled - high.to(tl.float32)) * 2048).to(tl.float16), mask=inside)


@triton.jit
def _redo(
    a: tl.tuple,
    b: tl.tuple,
    bias: tl.tensor,
    out: tl.tuple,
    doubts: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    block_n: tl.tensor,
) -> None:
    """A program has 64 rows of one of the kernel's tiles, which are at most 128 wide."""
    tiles_across = tl.cdiv(n, block_n)
    row = tl.program_id(0) // tiles_across * 64
    tile = tl.program_id(0) % tiles_across
    warps = (row // _WARP_ROWS + tl.arange(0, 64 // _WARP_ROWS)).to(tl.int64)
    if tl.max(tl.load(doubts + warps * tiles_across + tile, warps * _WARP_ROWS < m, 0)) != 0:
        column = tile * block_n
        end = tl.minimum(n, column + block_n)
        negated = tl.zeros((64, 128), tl.float32)
        for start in range(0, k, 16):
            left = load_tile(a, row, start, m, k, 64, 16, True, "pointer")
            right = load_tile(b, start, column, k, end, 16, 128, True, "pointer")
            negated -= tl.dot(left, right, input_precision="ieee")  # Triton would fold an addition into the product
        values = 0 - negated
        if bias is not None:
            across = column + tl.arange(0, 128)
            values += tl.load(bias + across, across < end, 0)[None, :]
        store_tile(out, row, column, m, end, values, True)


def _halves(matrix: Tensor) -> Halves:
    rows, k = matrix.shape
    padded = k + -k % _TERMS.value
    halves = Halves(
        matrix.new_empty((rows, 2 * padded), dtype=torch.float16), matrix.new_empty(rows, dtype=torch.int32)
    )
    is_along_k = matrix.stride(1) == 1
    found = None
    if is_along_k and k <= _LONGEST_HELD:
        width = triton.next_power_of_2(padded)
        height = max(1, _SPLIT_ENTRIES // width)
        warps = 8
    else:
        # With more warps, a tile that is transposed takes twice as long.
        height, width = (2, 1024) if is_along_k else (32, 64)
        warps = 2
        found = matrix.new_empty((2 * _PIECES.value, rows), dtype=torch.int32)
        grid = (-(-rows // height), _PIECES.value)
        _measure[grid](operand(matrix), found, rows, k, height, width // 2, num_warps=warps)
    tiles = -(-rows // height) * -(-k // width)
    _split[(tiles,)](operand(matrix), found, *halves, rows, k, height, width, num_warps=warps)
    return halves


def is_worth_splitting(m: int, n: int, k: int) -> bool:
    """Compares microseconds on an H200. Splitting reads and writes both operands, and takes launches of its own."""
    flop = 2 * m * n * k
    return 10 + flop / 200e6 + (m + n) * k * 4e-6 < flop / 25e6


def form_of(n: int, k: int) -> Form:
    # Truncation costs a sum of like signs as much as FP32's rounding does over 16 times as many terms.
    return Form(torch.float32, aligned=n % 4 == 0, short_sums=k < 16 * _TERMS.value)


@functools.lru_cache(1024)
def _launch(m: int, n: int, k: int, tiling: Tilings, device: int, thread: int) -> tuple[Launch, int]:
    """Returns it with the width of its tiles."""
    form = form_of(n, k)
    chosen = choose(tiling, form, m, (n,), k, device)
    length = 2 * (k + -k % _TERMS.value)
    a, b = (Operand(rows, length, length, False) for rows in (m, n))
    return Launch(form, chosen, a, [b], [1.0]), chosen.block_n


def _multiply(a: Halves, b: Halves, k: int, bias: Tensor | None, out: Tensor, tiling: Tilings) -> tuple[Tensor, int]:
    """Returns where the results are in doubt, and the width of a tile."""
    m, n = out.shape
    launch, block_n = _launch(m, n, k, tiling, out.get_device(), threading.get_ident())
    doubts = out.new_empty((-(-m // _WARP_ROWS.value), -(-n // block_n)), dtype=torch.int32)
    others = [0 if one is None else one.data_ptr() for one in (out, bias, a.notes, b.notes, doubts, None, None)]
    launch([a.numbers.data_ptr(), b.numbers.data_ptr()], others)
    return doubts, block_n


def _may_run(a: Tensor, bs: Sequence[Tensor]) -> bool:
    sides = [a.shape[:-1].numel(), *(side for b in bs for side in b.shape)]
    return has_hopper(a) and min(sides) > 0 and max(sides) < _LONGEST_SIDE


def projections(
    a: Tensor, bs: Sequence[Tensor], biases: Sequence[Tensor | None], tilings: Sequence[Tilings]
) -> list[Tensor]:
    """Returns `a @ b + bias` for each `b`, and splits `a` only once. `a` is [..., K], and all have any strides."""
    if not _may_run(a, bs):
        return [a @ b if bias is None else a @ b + bias for b, bias in zip(bs, biases, strict=True)]
    results = [a.new_empty((*a.shape[:-1], b.shape[1])) for b in bs]
    a = a.reshape(-1, a.shape[-1])
    m, k = a.shape
    with torch.cuda.device_of(a):
        left = _halves(a)
        for b, bias, tiling, result in zip(bs, biases, tilings, results, strict=True):
            n = b.shape[1]
            out = result.view(m, n)
            dense_bias = None if bias is None else bias.contiguous()
            doubts, block_n = _multiply(left, _halves(b.T), k, dense_bias, out, tiling)
            tiles = -(-m // 64) * doubts.shape[1]
            _redo[(tiles,)](operand(a), operand(b), dense_bias, operand(out), doubts, m, n, k, block_n, num_stages=2)
    return results


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, tiling: Tilings = None) -> Tensor:
    return projections(a, [b], [bias], [tiling])[0]
