"""Products of FP8 numbers that have FP32 scales: by scaled.cu on Hopper, by the library, or by Triton."""

import functools

import torch
from torch import Tensor

from ...runtime.torch_compat.core import scaled_mm
from ..cuda.hopper import has_hopper
from ..gemm.hopper import ACTIVATIONS
from ..gemm.launch import TYPES
from ..gemm.tilings import Tiling
from . import scaled_hopper, scaled_triton
from .scaled_hopper import SCALED_ROWS

__all__ = ["Block", "Tiling", "dense", "fits_hopper", "fits_the_library", "in_blocks", "matmul", "unfused"]

Block = tuple[int, int]  # rows, and terms


def in_blocks(scales: Tensor, block: Block, shape: tuple[int, int], wanted: Block) -> Tensor:
    """Returns the scales of a matrix of that shape for smaller blocks."""
    for axis in (-2, -1):
        count = -(-shape[axis] // wanted[axis])
        if 1 < scales.shape[axis] < count:
            scales = scales.repeat_interleave(block[axis] // wanted[axis], axis).narrow(axis, 0, count)
    return scales.expand(*scales.shape[:-2], *(-(-size // side) for size, side in zip(shape, wanted, strict=True)))


def _dequantised(numbers: Tensor, scales: Tensor, block: Block) -> Tensor:
    return numbers.float() * in_blocks(scales, block, (numbers.shape[-2], numbers.shape[-1]), (1, 1))


def _plain(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, block: Block, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    with torch.autocast(a.device.type if a.is_cuda else "cpu", enabled=False):
        sums = _dequantised(a, a_scales, (1, block[1])) @ _dequantised(b, b_scales, block).mT
    return (sums if bias is None else sums + bias).to(dtype)


def _finished(first: Tensor, activation: str | None, second: Tensor | None, residual: Tensor | None) -> Tensor:
    result = ACTIVATIONS[activation](first)
    if second is not None:
        result = result * second
    if residual is not None:
        result = result + residual
    return result.contiguous()


def unfused(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    block: Block,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    activation: str | None = None,
    up: Tensor | None = None,
    up_scales: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """The definition of `matmul`: it dequantises, and multiplies in FP32."""
    first = _plain(a, b, a_scales, b_scales, block, bias, dtype)
    second = None if up is None or up_scales is None else _plain(a, up, a_scales, up_scales, block, up_bias, dtype)
    return _finished(first, activation, second, residual)


def fits_hopper(b: Tensor, block: Block, dtype: torch.dtype, bias: Tensor | None) -> bool:
    """Whether scaled.cu takes such a product."""
    has_whole_blocks = all(
        side >= size or side % SCALED_ROWS == 0 for side, size in zip(block, b.shape[-2:], strict=True)
    )
    return b.ndim == 2 and has_whole_blocks and dtype in TYPES and (bias is None or bias.dtype == dtype)


def fits_the_library(a: Tensor, b: Tensor, block: Block, dtype: torch.dtype, bias: Tensor | None) -> bool:
    """Whether `torch._scaled_mm` takes such a product on Hopper, with scales for each row or for blocks of 128."""
    if b.ndim != 2 or not a.dtype == b.dtype == torch.float8_e4m3fn or dtype != torch.bfloat16:
        return False
    n, k = b.shape
    if block[1] >= k:
        return n % 16 == k % 16 == 0 and (bias is None or bias.dtype == dtype)
    return block == (128, 128) and bias is None and a.numel() // k % 4 == n % 128 == k % 512 == 0


def dense(numbers: Tensor) -> Tensor:
    """Returns it in rows without gaps, from a multiple of 16 bytes."""
    return numbers if numbers.is_contiguous() and numbers.data_ptr() % 16 == 0 else numbers.contiguous().clone()


def _by_the_library(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, block: Block, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    n, k = b.shape
    if block[1] < k:
        a_scales = dense(a_scales.expand(len(a), k // 128).T).T
        b_scales = dense(b_scales.expand(n // 128, k // 128))
    elif a_scales.numel() > 1 or b_scales.numel() > 1:
        a_scales = dense(a_scales.expand(len(a), 1))
        b_scales = dense(in_blocks(b_scales, block, (n, k), (1, k)))
    bias = bias if bias is None else dense(bias)
    return scaled_mm(dense(a), dense(b).T, a_scales, b_scales.T, bias, out_dtype=dtype)


def _by_triton(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    block: Block,
    bias: Tensor | None,
    dtype: torch.dtype,
    precise: bool,
) -> Tensor:
    a, b = (matrix if matrix.stride(-1) == 1 else matrix.contiguous() for matrix in (a, b))
    return scaled_triton.multiply(a, b, a_scales, b_scales, block, bias, dtype, precise)


def matmul(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    block: Block,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    activation: str | None = None,
    up: Tensor | None = None,
    up_scales: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    precise: bool = False,
    kernel: str = "hopper",
    tiling: Tiling | None = None,
) -> Tensor:
    """Returns `activation(a @ b.mT + bias) * (a @ up.mT + up_bias) + residual`, of the operands times their scales.

    `a` is [M, K], and `b` and `up` are [N, K]. All may have a batch axis. They hold FP8 numbers, perhaps as BF16.
    A scale of `b` serves a `block` of rows by terms, and one of `a` as many terms of one row. Scales broadcast.

    FP8 tensor cores keep 14 bits of a sum. A `precise` product runs on the 16-bit ones, at half the rate.
    `kernel` is "hopper", "library" or "triton". One that does not take the product gives way to the next.
    """
    halves = [(b, b_scales, bias)]
    if up is not None and up_scales is not None:
        halves.append((up, up_scales, up_bias))
    precise = precise or any(matrix.itemsize > 1 for matrix in (a, *(half[0] for half in halves)))
    is_hopper = has_hopper(a)
    with torch.cuda.device(a.get_device()):
        if kernel == "hopper" and is_hopper and all(fits_hopper(b, block, dtype, half[2]) for half in halves):
            return _by_hopper(a, a_scales, halves, block, dtype, activation, residual, precise, tiling)
        product = functools.partial(_by_triton, precise=precise)
        is_offered = all(fits_the_library(a, half[0], block, dtype, half[2]) for half in halves)
        if kernel != "triton" and is_hopper and is_offered and not precise:
            product = functools.partial(_by_the_library)
        first, *second = (product(a, right, a_scales, scales, block, added, dtype) for right, scales, added in halves)
    return _finished(first, activation, second[0] if second else None, residual)


def _by_hopper(
    a: Tensor,
    a_scales: Tensor,
    halves: list[tuple[Tensor, Tensor, Tensor | None]],
    block: Block,
    dtype: torch.dtype,
    activation: str | None,
    residual: Tensor | None,
    precise: bool,
    tiling: Tiling | None,
) -> Tensor:
    m, k = a.shape
    matrices = [a, *(half[0] for half in halves)]
    if precise or any(matrix.dtype != torch.float8_e4m3fn for matrix in matrices):
        matrices = [matrix.to(torch.bfloat16) for matrix in matrices]
    terms = k if block[1] >= k and matrices[0].itemsize == 2 else SCALED_ROWS
    scales = [in_blocks(a_scales, (1, block[1]), (m, k), (1, terms)).contiguous()]
    for b, b_scales, _ in halves:
        scales.append(in_blocks(b_scales, block, (len(b), k), (SCALED_ROWS, terms)).contiguous())
    return scaled_hopper.multiply(matrices, scales, [half[2] for half in halves], activation, residual, dtype, tiling)
