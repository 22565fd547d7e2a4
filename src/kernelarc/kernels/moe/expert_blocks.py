"""How the Triton kernels of both passes address a block of an expert's weights, and round it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PRECISIONS = ("fp32", "tf32")


def strided(weights: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    return weights, weights.stride()


def arithmetic_of(dtype: torch.dtype, precision: str) -> str:
    """Returns the `input_precision` of `tl.dot`."""
    if dtype.itemsize == 2:
        return "ieee"
    return "tf32" if precision == "tf32" else "tf32x3"


@triton.jit
def operand(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Rounds to TF32 if that is the precision, because tensor cores would truncate, which shrinks every sum."""
    if PRECISION == "tf32":
        binade = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
        x = ((x + binade * 2.0**-11).to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)
    return x


@triton.jit
def within(start: tl.tensor, BLOCK: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """Returns a block of indices, and the mask of those under `SIZE`."""
    indices = start + tl.arange(0, BLOCK)
    return indices, tl.full((BLOCK,), True, tl.int1) if SIZE % BLOCK == 0 else indices < SIZE


@triton.jit
def block_of(weights: tl.tuple, expert: tl.tensor, rows: tl.tuple, columns: tl.tuple) -> tl.tuple:
    """Returns the addresses of a block of an expert's matrix, and their mask."""
    start, strides = weights
    offsets = rows[0][:, None].to(tl.int64) * strides[1] + columns[0][None, :].to(tl.int64) * strides[2]
    return start + expert.to(tl.int64) * strides[0] + offsets, rows[1][:, None] & columns[1][None, :]
