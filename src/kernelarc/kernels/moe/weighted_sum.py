"""Adds up each token's rows, in FP32 and in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .expert_blocks import within

_BLOCK = 1024


@triton.jit(do_not_specialize=["limit"])
def _add(
    by_row: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    limit: tl.tensor,
    HIDDEN: tl.constexpr,
    CHOICES: tl.constexpr,
    GATHERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    hidden = within(tl.program_id(1) * BLOCK, BLOCK, HIDDEN)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.range(CHOICES, loop_unroll_factor=8):
        pair = token * CHOICES + choice
        index = tl.load(indices + pair).to(tl.int64)
        counts = (index >= 0) & (index < limit)
        row = index if GATHERS else pair
        term = tl.load(by_row + row * HIDDEN + hidden[0], hidden[1] & counts, 0.0).to(tl.float32)
        if weights is not None:
            term *= tl.load(weights + pair, counts, 0.0).to(tl.float32)
        total += term
    tl.store(result + token * HIDDEN + hidden[0], total, hidden[1])


def _launch(by_row: Tensor, indices: Tensor, weights: Tensor | None, result: Tensor, limit: int, gathers: bool) -> None:
    tokens, hidden = result.shape
    if result.numel():
        operands = (by_row.contiguous(), indices.contiguous(), None if weights is None else weights.contiguous())
        _add[(tokens, triton.cdiv(hidden, _BLOCK))](*operands, result, limit, hidden, indices.shape[1], gathers, _BLOCK)


def of_pairs(by_pair: Tensor, expert_indices: Tensor, weights: Tensor | None, experts: int, result: Tensor) -> None:
    """`by_pair` has a row for each token and choice. One that names no expert is not read."""
    _launch(by_pair, expert_indices, weights, result, experts, gathers=False)


def of_rows(by_row: Tensor, rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns the result of `plain.weighted_sum`."""
    result = by_row.new_empty((rows.shape[0], by_row.shape[1]), dtype=dtype)
    _launch(by_row, rows, weights, result, len(by_row), gathers=True)
    return result
