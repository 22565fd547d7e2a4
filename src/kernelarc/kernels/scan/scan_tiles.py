"""What the scan kernels share: batches of strided matrices, and products of FP32 accuracy on tensor cores."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gemm.fp32.tile_products import product as product_by_thirds
from ..gemm.triton_gemm import load_tile, store_tile

SMALLEST_TILE = 16  # of a product
_WIDE = 64


def strided(matrices: Tensor, batch: Sequence[int]) -> tuple[Tensor | int, ...]:
    """Returns them as `member` takes them: with the strides of rows, columns, and the batch from its last axis."""
    whole = matrices.expand(*batch, *matrices.shape[-2:])
    *outer, down, across = (stride * (size > 1) for size, stride in zip(whole.shape, whole.stride(), strict=True))
    return (matrices, down, across, *outer[::-1])


def sizes_of(batch: Sequence[int]) -> tuple[int, ...]:
    """Returns them as `member` takes them."""
    return tuple(batch[::-1])


def tile_size(size: int, most: int) -> int:
    return min(max(int(triton.next_power_of_2(size)), SMALLEST_TILE), most)


def tile_height(rows: int, most: int, *sides: int) -> int:
    """Below 64 rows, Triton does without Hopper's `wgmma`. That is a must if any of the other `sides` is narrow.

    On such tiles, ptxas 12.8 makes descriptors of registers that it has never set, and the results are wrong.
    """
    return tile_size(rows, most if min(sides) >= _WIDE else min(most, _WIDE // 2))


def empty_in_order(shape: Sequence[int], order: Sequence[int] | None, dtype: torch.dtype, like: Tensor) -> Tensor:
    """`order` lists its axes from the outermost in memory."""
    return torch.empty_permuted(shape, list(order or range(len(shape))), dtype=dtype, device=like.device)


@triton.jit
def member(matrices: tl.tuple, index: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """One matrix of a batch, as a pointer and two strides."""
    start = matrices[0]
    for axis in tl.static_range(len(sizes)):
        start += (index % sizes[axis]).to(tl.int64) * matrices[3 + axis]
        index //= sizes[axis]
    return start, matrices[1], matrices[2]


@triton.jit
def own_tile(rows: tl.constexpr, columns: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Returns this program's member of the batch, and its first row and column."""
    across = tl.cdiv(columns, WIDTH)
    down = tl.cdiv(rows, HEIGHT)
    column = tl.program_id(0) % across * WIDTH
    row = tl.program_id(0) // across % down * HEIGHT
    index = tl.program_id(0) // across // down
    return index, row, column


@triton.jit
def load(
    matrix: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    return load_tile(matrix, row, column, rows, columns, HEIGHT, WIDTH, True, "pointer")


@triton.jit
def load_vector(vector: tl.tuple, places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """In FP32, from a matrix of one row."""
    return tl.load(vector[0] + places.to(tl.int64) * vector[2], inside, 0).to(tl.float32)


@triton.jit
def store(
    matrix: tl.tuple, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor, values: tl.tensor
) -> None:
    store_tile(matrix, row, column, rows, columns, values.to(matrix[0].dtype.element_ty), True)


@triton.jit
def product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """A state may be so large that its thirds would overflow if they were rounded."""
    return product_by_thirds(left, right, True)
