"""For each expert, the sum over its rows of the outer products of two matrices: a weight's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import plain, routing
from .expert_blocks import arithmetic_of, operand, within

_SLOTS_AT_ONCE = 32


@triton.jit
def _rows(matrix: tl.tensor, row: tl.tensor, is_own: tl.tensor, columns: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    addresses = matrix + row[:, None].to(tl.int64) * WIDTH + columns[0][None, :]
    return tl.load(addresses, is_own[:, None] & columns[1][None, :], 0.0)


@triton.jit(do_not_specialize=["slots"])
def _sum(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    slots: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_W: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    across = tl.cdiv(WIDTH, BLOCK_W)
    down = tl.cdiv(HEIGHT, BLOCK_H)
    expert = tl.program_id(0) // (down * across)
    rows = within(tl.program_id(0) // across % down * BLOCK_H, BLOCK_H, HEIGHT)
    columns = within(tl.program_id(0) % across * BLOCK_W, BLOCK_W, WIDTH)
    first = tl.maximum(tl.load(offsets + expert - 1, expert > 0, 0), 0)
    end = tl.minimum(tl.load(offsets + expert), slots)
    total = tl.zeros((BLOCK_H, BLOCK_W), tl.float32)
    for start in range(first, end, RUN):
        row = start + tl.arange(0, RUN)
        is_own = row < end
        if order is not None:
            row = tl.load(order + row, is_own, 0)
        left = operand(_rows(a, row, is_own, rows, HEIGHT), PRECISION)
        right = operand(_rows(b, row, is_own, columns, WIDTH), PRECISION)
        total = tl.dot(left.T, right, total, input_precision=PRECISION)
    addresses = out + (expert.to(tl.int64) * HEIGHT + rows[0][:, None]) * WIDTH + columns[0][None, :]
    tl.store(addresses, total, rows[1][:, None] & columns[1][None, :], eviction_policy="evict_first")


def outer(a: Tensor, b: Tensor, offsets: Tensor, order: Tensor | None = None, precision: str = "fp32") -> Tensor:
    """Returns the result of `plain.outer`. `precision="tf32"` lets FP32 operands be rounded."""
    slots, height = a.shape
    width = b.shape[1]
    if a.itemsize not in (2, 4) or not (a.numel() and b.numel() and slots < routing.MOST_PAIRS):
        return plain.outer(a, b, offsets, order)
    out = a.new_empty((len(offsets), height, width))
    blocks = (128, 128 if a.itemsize == 2 else 64)
    programs = len(offsets) * triton.cdiv(height, blocks[0]) * triton.cdiv(width, blocks[1])
    routed = (offsets.to(torch.int32).contiguous(), None if order is None else order.contiguous())
    sizes = (slots, height, width, arithmetic_of(a.dtype, precision), *blocks, _SLOTS_AT_ONCE)
    _sum[(programs,)](a.contiguous(), b.contiguous(), out, *routed, *sizes, num_warps=4, num_stages=3)
    return out
