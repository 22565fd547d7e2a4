"""The few largest of a router's scores, in one launch. PyTorch selects by radix, and then sorts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_SCORES = 1024
MOST_CHOICES = 32


@triton.jit(do_not_specialize=["tokens"])
def _choose(
    scores: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    BINS: tl.constexpr,
    IS_SORTED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, BINS)[None, :]
    exists = (token < tokens) & (expert < EXPERTS)
    score = tl.load(scores + token * EXPERTS + expert, exists)
    # Integers in the order of the scores. NaN is the largest, and the smallest stands for what is taken.
    wide = score.to(tl.float32)
    bits = wide.to(tl.int32, bitcast=True)
    keys = tl.where(wide != wide, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    left = tl.where(exists, keys, -0x7FFFFFFF)
    place = tl.full((ROWS, BINS), -1, tl.int32)
    least = tl.zeros((ROWS, 1), tl.int32)
    for choice in range(CHOICES):
        least = tl.max(left, 1)[:, None]
        is_best = expert == tl.min(tl.where(left == least, expert, BINS), 1)[:, None]
        place = tl.where(is_best, choice, place)
        left = tl.where(is_best, -0x7FFFFFFF, left)
    is_chosen = exists & (place >= 0)
    if not IS_SORTED:
        is_larger = is_chosen & (keys > least)
        place = tl.where(is_larger, tl.cumsum(is_larger.to(tl.int32), 1) - 1, place)
    tl.store(indices + token * CHOICES + place, expert, is_chosen)
    tl.store(values + token * CHOICES + place, score, is_chosen)


def top_k(scores: Tensor, choices: int, is_sorted: bool = True) -> tuple[Tensor, Tensor]:
    """Returns `scores.topk(choices, sorted=is_sorted)`. It chooses among equal scores as PyTorch does on a GPU."""
    *leading, experts = scores.shape
    values = scores.new_empty((*leading, choices))
    indices = scores.new_empty((*leading, choices), dtype=torch.int64)
    tokens = values.numel() // choices
    bins = triton.next_power_of_2(experts)
    rows = max(256 // bins, 1)  # for one warp, which needs no barrier
    sizes = (experts, choices, rows, bins, is_sorted)
    if tokens:
        _choose[(triton.cdiv(tokens, rows),)](scores.contiguous(), values, indices, tokens, *sizes, num_warps=1)
    return values, indices
