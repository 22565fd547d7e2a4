"""Written-out attention on some of the queries at a time, with each of the reference's steps and roundings."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# What is done to the scores: "scale", "add", "fill" or "keep"; its number and its mask; and the result's dtype.
Step = tuple[str, float, Any, torch.dtype]


def _stepped(scores: Tensor, steps: Sequence[Step], rows: slice | Tensor) -> Tensor:
    """The scores of those rows, as the softmax gets them. It overwrites `scores`."""
    for kind, number, mask, dtype in steps:
        scores = scores.to(dtype)
        if kind == "scale":
            scores = scores if number == 1 else scores.mul_(number)
            continue
        mask = torch.atleast_2d(mask)
        mask = mask[..., rows, :] if mask.shape[-2] > 1 else mask
        if kind == "add":
            scores.add_(mask)
        else:
            fill = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
            scores.masked_fill_(mask if kind == "fill" else ~mask, fill)
    return scores


def _weighed(scores: Tensor, value: Tensor) -> Tensor:
    return scores.softmax(-1).to(value.dtype) @ value


def attention(
    query: Tensor, key: Tensor, value: Tensor, steps: Sequence[Step], *, is_causal: bool = False, block: int
) -> Tensor:
    """A block of queries at a time, so that the scores stay in cache.

    With `is_causal`, the steps have no mask, later keys get `-inf`, and a block never touches the keys after it.
    """
    queries = query.shape[-2]
    keys = key.shape[-2]
    query, key, value = (tensor.contiguous() for tensor in (query, key, value))
    future = query.new_ones((block, block), dtype=torch.bool).triu(1)
    blocks = []
    for first in range(0, queries, block):
        last = min(first + block, queries)
        seen = min(last, keys) if is_causal else keys
        scores = _stepped(query[..., first:last, :] @ key[..., :seen, :].mT, steps, slice(first, last))
        if is_causal and seen > first:
            scores[..., first:].masked_fill_(future[: last - first, : seen - first], -torch.inf)
        blocks.append(_weighed(scores, value[..., :seen, :]))
    return torch.cat(blocks, -2)


def repair(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, steps: Sequence[Step], doubts: Sequence[Tensor]
) -> Tensor:
    """Overwrites the rows of a fused kernel's `out` that are in doubt, are not finite, or are zero."""
    sizes = torch.linalg.vector_norm(out, dim=-1, keepdim=True)
    is_doubtful = functools.reduce(torch.logical_or, doubts, (sizes == 0) | ~sizes.isfinite())
    if is_doubtful.any():
        rows = is_doubtful.reshape(-1, out.shape[-2]).any(0).nonzero()[:, 0]
        out[..., rows, :] = _weighed(_stepped(query[..., rows, :] @ key.mT, steps, rows), value)
    return out
