"""A product of FP8 operands with scales as a Triton kernel: for any block of scales, any batch and any result type."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gemm.triton_gemm import tile_corner

LEAST_TERMS = 32  # of a block, which is what one FP8 instruction adds up
_MOST_TERMS = 128  # that tensor cores add up by themselves
_GROUP_M = 8
_FILLS_THE_DEVICE = 128  # tiles


@triton.jit
def _rows_of(matrix: tl.tuple, member: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Returns the addresses at which these rows begin. `matrix` is a pointer and its three strides."""
    return matrix[0] + member.to(tl.int64) * matrix[1] + rows.to(tl.int64) * matrix[2]


@triton.jit
def _multiply(
    a: tl.tuple,
    b: tl.tuple,
    a_scales: tl.tuple,
    b_scales: tl.tuple,
    bias: tl.tensor | None,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    STEPS_A_BLOCK: tl.constexpr,
    WIDENED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    member = tl.program_id(0) // tiles
    top, left = tile_corner(tl.program_id(0) % tiles, m, n, BLOCK_M, BLOCK_N, GROUP_M)
    rows = top + tl.arange(0, BLOCK_M)
    columns = left + tl.arange(0, BLOCK_N)
    terms = tl.arange(0, BLOCK_K)
    a_places = _rows_of(a, member, rows % m)[:, None] + terms[None, :]
    b_places = _rows_of(b, member, columns % n)[:, None] + terms[None, :]
    a_scale_places = _rows_of(a_scales, member, rows % m)
    # Where a tile lies within one block, its scale is one number, and costs no multiplication for each sum.
    IS_ONE_BLOCK: tl.constexpr = ROWS % BLOCK_N == 0
    b_scale_places = _rows_of(b_scales, member, (left if IS_ONE_BLOCK else columns % n) // ROWS)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(k, BLOCK_K)):
        inside = terms[None, :] < k - step * BLOCK_K
        a_tile = tl.load(a_places + step * BLOCK_K, inside, other=0.0)
        b_tile = tl.load(b_places + step * BLOCK_K, inside, other=0.0)
        if WIDENED is not None:
            a_tile = a_tile.to(WIDENED)
            b_tile = b_tile.to(WIDENED)
        a_scale = tl.load(a_scale_places + step // STEPS_A_BLOCK * a_scales[3])
        b_scale = tl.load(b_scale_places + step // STEPS_A_BLOCK * b_scales[3])
        if IS_ONE_BLOCK:
            sums += tl.dot(a_tile, b_tile.T) * (a_scale * b_scale)[:, None]
        else:
            sums += tl.dot(a_tile, b_tile.T) * (a_scale[:, None] * b_scale[None, :])
    if bias is not None:
        sums += tl.load(bias + columns % n).to(tl.float32)[None, :]
    places = out + (member.to(tl.int64) * m + rows[:, None]) * n + columns[None, :]
    tl.store(places, sums.to(out.dtype.element_ty), (rows[:, None] < m) & (columns[None, :] < n))


def _with_strides(tensor: Tensor) -> tuple[Tensor | int, ...]:
    """An axis of one entry is broadcast."""
    tensor = tensor if tensor.ndim == 3 else tensor[None]
    return tensor, *(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def multiply(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    block: tuple[int, int],
    bias: Tensor | None,
    dtype: torch.dtype,
    precise: bool,
) -> Tensor:
    """Takes the operands of `scaled_gemm.matmul`, with at most one batch axis, and `a` and `b` with dense rows."""
    m, k = a.shape[-2:]
    n = b.shape[-2]
    rows, terms = block
    out = a.new_empty((*a.shape[:-1], n), dtype=dtype)
    members = math.prod(a.shape[:-2])
    block_k = _MOST_TERMS if terms >= k else math.gcd(terms, _MOST_TERMS)
    is_large = members * triton.cdiv(m, 128) * triton.cdiv(n, 128) >= _FILLS_THE_DEVICE and m > 64
    side = 128 if is_large else 64
    widened = tl.float16 if a.itemsize == b.itemsize == 1 else tl.bfloat16  # one instruction makes FP16 of FP8
    _multiply[(members * triton.cdiv(m, side) * triton.cdiv(n, side),)](
        *map(_with_strides, (a, b, a_scales, b_scales)),
        bias if bias is None else bias.contiguous(),
        out,
        m,
        n,
        k,
        ROWS=rows if rows < n else n + -n % side,
        STEPS_A_BLOCK=triton.cdiv(terms, block_k),
        WIDENED=widened if precise else None,
        BLOCK_M=side,
        BLOCK_N=side,
        BLOCK_K=block_k,
        GROUP_M=_GROUP_M,
        num_warps=side // 16,
        num_stages=3,
    )
    return out
