"""The method of thirds.cu as a Triton kernel, for any GPU with BF16 tensor cores."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..triton_gemm import load_tile, store_tile, tile_corner
from .epilogue import BATCH_AXES
from .tile_products import product

_LIFT = tl.constexpr(65536.0)  # BF16 ends 16 bits above the least FP32 number. Lifted by as much, all have exact thirds


class Portable(NamedTuple):
    """A tiling."""

    block_m: int = 128
    block_n: int = 64
    stages: int = 3


@triton.jit
def _member(matrix: tl.tuple, member: tl.tensor, middle: tl.tensor, inner: tl.tensor) -> tl.tuple:
    """`matrix` is a pointer, the strides of three axes of a batch, and then those of rows and columns."""
    outer = member // inner
    start = outer // middle * matrix[1] + outer % middle * matrix[2] + member % inner * matrix[3]
    return matrix[0] + start, matrix[4], matrix[5]


@triton.jit
def _lifted(tile: tl.tensor) -> tl.tensor:
    if tile.dtype == tl.float32:
        tile *= _LIFT
    return tile


@triton.jit
def _gemm(
    a: tl.tuple,
    b: tl.tuple,
    out: tl.tuple,
    bias: tl.tensor,
    factor: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TERMS: tl.constexpr,
    LIFTS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    member = (tl.program_id(0) // tiles).to(tl.int64)
    row, column = tile_corner(tl.program_id(0) % tiles, m, n, BLOCK_M, BLOCK_N, 8)
    own_a = _member(a, member, middle, inner)
    own_b = _member(b, member, middle, inner)
    negated = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, TERMS):
        left = load_tile(own_a, row, start, m, k, BLOCK_M, TERMS, True, "pointer")
        right = load_tile(own_b, start, column, k, n, TERMS, BLOCK_N, True, "pointer")
        negated -= product(_lifted(left), _lifted(right))  # Triton would fold an addition into the product
    if LIFTS > 0:
        negated *= _LIFT**-LIFTS
        # An infinity has no thirds, and neither has a number that the lift makes infinite.
        if tl.min((tl.abs(negated) < float("inf")).to(tl.int32)) == 0:
            negated = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for first in tl.range(0, k, 16, num_stages=1):
                plain_a = load_tile(own_a, row, first, m, k, BLOCK_M, 16, True, "pointer").to(tl.float32)
                plain_b = load_tile(own_b, first, column, k, n, 16, BLOCK_N, True, "pointer").to(tl.float32)
                negated -= tl.dot(plain_a, plain_b, input_precision="ieee")
    values = 0 - negated
    if bias is not None:
        across = column + tl.arange(0, BLOCK_N)
        values += tl.load(bias + across, across < n, 0)[None, :]
    if factor is not None:
        values *= factor
    values = values.to(out[0].dtype.element_ty)
    store_tile(_member(out, member, middle, inner), row, column, m, n, values, True)


def _batch_of(matrix: Tensor) -> tuple[Tensor | int, ...]:
    return (matrix, *[0] * (BATCH_AXES + 2 - matrix.ndim), *matrix.stride())


def multiply(a: Tensor, b: Tensor, bias: Tensor | None, factor: float | None, out: Tensor, tiling: Portable) -> None:
    """Writes `(a @ b.mT + bias) * factor`. The operands are as `thirds.multiply` takes them."""
    *batch, m, n = out.shape
    lifts = (a.itemsize == 4) + (b.itemsize == 4)
    tiles = math.prod(batch) * -(-m // tiling.block_m) * -(-n // tiling.block_n)
    _gemm[(tiles,)](
        *map(_batch_of, (a, b.mT, out)),
        bias,
        factor,
        m,
        n,
        a.shape[-1],
        *(1, 1, *batch)[-2:],
        tiling.block_m,
        tiling.block_n,
        32 if lifts else 64,
        lifts,
        num_stages=tiling.stages,
        num_warps=8 if tiling.block_m * tiling.block_n > 4096 else 4,
    )
