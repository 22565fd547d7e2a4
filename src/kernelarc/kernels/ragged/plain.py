"""Ragged attention in plain PyTorch, a segment at a time. It waits for the offsets."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

UNLIMITED = -1


def _spans(offsets: Tensor, rows: int) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise(offsets.clamp(0, rows).tolist())]


def _segments(q: Tensor, k: Tensor, q_offsets: Tensor, kv_offsets: Tensor) -> Iterator[tuple[slice, slice]]:
    for queries, keys in zip(_spans(q_offsets, len(q)), _spans(kv_offsets, len(k)), strict=True):
        if queries.start < queries.stop and keys.start < keys.stop:
            yield queries, keys


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _by_head(rows: Tensor, heads: int) -> Tensor:
    """As [heads, rows, size], in at least FP32."""
    return rows.to(_wide(rows)).repeat_interleave(heads // rows.shape[1], 1).transpose(0, 1)


def visible(queries: int, keys: int, before: int, after: int, from_start: bool, device: torch.device) -> Tensor:
    """Which keys each query of a segment sees."""
    own = torch.arange(queries, device=device)[:, None] + (0 if from_start else keys - queries)
    ahead = torch.arange(keys, device=device) - own
    return ((ahead >= -before) | (before == UNLIMITED)) & ((ahead <= after) | (after == UNLIMITED))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    scale: float,
    before: int = UNLIMITED,
    after: int = UNLIMITED,
    from_start: bool = False,
    lse_factor: float = 1.0,
    in_fp32: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and `lse_factor` times each row's log-sum-exp.

    A query sees `before` keys before its own, and `after` keys after it. The last query's own key is the last one, or
    with `from_start` the first's is the first. With `in_fp32`, neither the weights nor the output are rounded.
    """
    out, lse = empty_results(q, v, in_fp32)
    out.zero_()
    lse.fill_(-torch.inf)
    heads = q.shape[1]
    for queries, keys in _segments(q, k, q_offsets, kv_offsets):
        scores = _by_head(q[queries], heads) @ _by_head(k[keys], heads).mT * scale
        is_seen = visible(scores.shape[1], scores.shape[2], before, after, from_start, q.device)
        is_blind = ~is_seen.any(1, keepdim=True)
        scores = scores.masked_fill(~is_seen, -torch.inf).masked_fill(is_blind, 0)  # which keeps NaN from gradients
        attended = scores.softmax(-1) @ _by_head(v[keys], heads)
        out[queries] = attended.masked_fill(is_blind, 0).transpose(0, 1)
        lse[queries] = (scores.logsumexp(-1).T * lse_factor).masked_fill(is_blind, -torch.inf)
    return out, lse


def empty_results(q: Tensor, v: Tensor, in_fp32: bool) -> tuple[Tensor, Tensor]:
    out = q.new_empty((*q.shape[:2], v.shape[2]), dtype=_wide(q) if in_fp32 else q.dtype)
    return out, q.new_empty(q.shape[:2], dtype=_wide(q))


def weighted_sums(
    q: Tensor,
    k: Tensor,
    x: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    lse: Tensor,
    grad: Tensor | None,
    v: Tensor | None,
    delta: Tensor | None,
    scale: float,
    before: int = UNLIMITED,
    after: int = UNLIMITED,
    from_start: bool = False,
    factor: float = 1.0,
    over_queries: bool = False,
) -> Tensor:
    """Each of the three products that end attention's backward pass, in FP32.

    The weights are `factor * exp(scores - lse)`, times `grad @ v' - delta` if those are given. They weigh the rows of
    `x`, which has one for each key, or with `over_queries` for each query.
    """
    sums = empty_sums(q, k, x, over_queries).zero_()
    heads = q.shape[1]
    for queries, keys in _segments(q, k, q_offsets, kv_offsets):
        scores = _by_head(q[queries], heads) @ _by_head(k[keys], heads).mT * scale
        weights = (scores - lse[queries].T[..., None]).exp() * factor
        if grad is not None and v is not None and delta is not None:
            products = _by_head(grad[queries], heads) @ _by_head(v[keys], heads).mT
            weights = weights * (products - delta[queries].T[..., None])
        weights = weights.where(visible(scores.shape[1], scores.shape[2], before, after, from_start, q.device), 0)
        if over_queries:
            sums[keys] = (weights.mT @ _by_head(x[queries], heads)).transpose(0, 1)
        else:
            sums[queries] = (weights @ _by_head(x[keys], heads)).transpose(0, 1)
    return sums


def empty_sums(q: Tensor, k: Tensor, x: Tensor, over_queries: bool) -> Tensor:
    return q.new_empty((len(k if over_queries else q), q.shape[1], x.shape[2]), dtype=_wide(q))
