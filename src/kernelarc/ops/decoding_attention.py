"""The operators that take the place of a decoding step's attention in a graph."""

import torch
from torch import Tensor

from kernelarc.kernels.attention.decoding import Scoring
from kernelarc.kernels.norms import Norm, normalised
from kernelarc.ops.operators import Operator


def _spans(mask: Tensor, fill: float, gap: float) -> Tensor:
    numbers = torch.where(mask, 0.0, fill) if mask.dtype == torch.bool else mask.float()
    top = numbers.masked_fill(numbers.isnan(), -torch.inf).amax(-1, keepdim=True)
    is_hidden = numbers.isneginf() | (numbers + numbers.abs() / 128 < top - top.abs() / 128 - gap)
    counts = ~is_hidden.all(2).all(1)
    keys = torch.arange(mask.shape[3], dtype=torch.int32, device=mask.device)
    end = torch.where(counts, keys + 1, 0).amax(1)
    return torch.stack([torch.where(counts, keys, end[:, None]).amin(1), end], 1)


def _attend(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, mask: Tensor | None, spans: Tensor | None, scoring: Scoring
) -> Tensor:
    batch, heads, _, size = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    grouped = (batch, key_cache.shape[1], heads // key_cache.shape[1], -1)
    scores = (query.to(wide).reshape(grouped) @ key_cache.to(wide).mT).reshape(batch, heads, 1, -1)
    if scoring.under_tanh is not None:
        scores = (scores * scoring.under_tanh).tanh()
    scores = scores * scoring.scale
    if mask is not None and mask.dtype == torch.bool:
        scores = torch.where(mask, scores, scores + scoring.fill if scoring.adds_fill else scoring.fill)
    elif mask is not None:
        scores = scores + mask
        if scoring.rounds:
            scores = torch.where(mask == 0, scores, scores.to(query.dtype))
    if spans is not None:
        keys = torch.arange(key_cache.shape[2], device=query.device)
        is_outside = (keys < spans[:, :1]) | (keys >= spans[:, 1:])
        scores = scores.masked_fill(is_outside[:, None, None], -torch.inf)
    is_hidden = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_hidden, 0).softmax(-1)
    attended = (weights.reshape(grouped) @ value_cache.to(wide)).reshape(batch, heads, 1, size)
    return attended.masked_fill(is_hidden, scoring.hidden_row).to(query.dtype)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turning = heads[..., : cos.shape[-1]]
    first, second = turning.chunk(2, -1)
    return torch.cat([turning * cos + torch.cat([-second, first], -1) * sin, heads[..., cos.shape[-1] :]], -1)


def _append_and_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    position: Tensor | None,
    mask: Tensor | None,
    spans: Tensor | None,
    scoring: Scoring,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    norm: Norm | None = None,
) -> Tensor:
    query = normalised(query, norm, query_weight)
    key = normalised(key, norm, key_weight)
    if cos is not None and sin is not None:
        query = _rotated(query, cos, sin)
        key = _rotated(key, cos, sin)
    for cache, new in ((key_cache, key), (value_cache, value)):
        if position is None:
            cache.copy_(torch.cat([cache[:, :, 1:], new], 2))
        else:
            cache[:, :, position.reshape(1)] = new
    return _attend(query, key_cache, value_cache, mask, spans, scoring)


MASK_SPANS = Operator("mask_spans", _spans)
DECODING_ATTENTION = Operator("decoding_attention", _attend)
APPENDING_ATTENTION = Operator("appending_attention", _append_and_attend, writes=("key_cache", "value_cache"))
