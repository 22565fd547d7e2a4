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
    PLACES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, BINS)[None, :]
    place = tl.arange(0, PLACES)[None, :]
    exists = (token < tokens) & (expert < EXPERTS)
    score = tl.load(scores + token * EXPERTS + expert, exists).to(tl.float32)
    # Integers in the order of the scores. NaN is the largest, and the smallest stands for what is taken.
    bits = score.to(tl.int32, bitcast=True)
    keys = tl.where(score != score, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    keys = tl.where(exists, keys, -0x7FFFFFFF)
    chosen = tl.zeros((ROWS, PLACES), tl.int32)
    for choice in range(CHOICES):
        best = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], expert, BINS), 1)[:, None]
        chosen = tl.where(place == choice, best, chosen)
        keys = tl.where(expert == best, -0x7FFFFFFF, keys)
    is_wanted = (token < tokens) & (place < CHOICES)
    tl.store(indices + token * CHOICES + place, chosen, is_wanted)
    tl.store(values + token * CHOICES + place, tl.load(scores + token * EXPERTS + chosen, is_wanted), is_wanted)


def top_k(scores: Tensor, choices: int) -> tuple[Tensor, Tensor]:
    """Returns `scores.topk(choices)`. Of equal scores the first is chosen, as by PyTorch on a GPU."""
    *leading, experts = scores.shape
    values = scores.new_empty((*leading, choices))
    indices = scores.new_empty((*leading, choices), dtype=torch.int64)
    tokens = values.numel() // choices
    bins = triton.next_power_of_2(experts)
    rows = max(256 // bins, 1)  # for one warp, which needs no barrier
    sizes = (experts, choices, rows, bins, triton.next_power_of_2(choices))
    if tokens:
        _choose[(triton.cdiv(tokens, rows),)](scores.contiguous(), values, indices, tokens, *sizes, num_warps=1)
    return values, indices
