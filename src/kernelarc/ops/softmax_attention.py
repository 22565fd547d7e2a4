"""The operators that take the place of attention in a graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelarc.kernels.attention.blocked import Step
from kernelarc.kernels.attention.scored import Scoring
from kernelarc.kernels.attention.scored_hopper import Form
from kernelarc.kernels.attention.scored_spans import HIDDEN, Band
from kernelarc.kernels.norms import Norm, normalised
from kernelarc.ops.operators import Operator


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _filled(scores: Tensor, hidden: Tensor, fill: float) -> Tensor:
    """A fill that the dtype cannot hold becomes an infinity."""
    return torch.where(hidden, scores.new_full((), fill, dtype=torch.float64).to(scores.dtype), scores)


def _written_out(query: Tensor, key: Tensor, value: Tensor, steps: Sequence[Step], is_causal: bool = False) -> Tensor:
    scores = query @ key.mT
    for kind, number, mask, dtype in steps:
        scores = scores.to(dtype)
        if kind == "scale":
            scores = scores * number
        elif kind == "tanh":
            scores = scores.tanh()
        elif kind == "add":
            scores = (scores + mask).to(dtype)
        else:
            scores = _filled(scores, mask if kind == "fill" else ~mask, number)
    if is_causal:
        scores = _filled(scores, scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1).to(value.dtype) @ value


def _repaired(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, steps: Sequence[Step], doubts: Sequence[Tensor]
) -> Tensor:
    sizes = out.detach().float().abs().sum(-1, keepdim=True)
    is_doubtful = functools.reduce(torch.logical_or, doubts, (sizes == 0) | ~sizes.isfinite())
    return torch.empty_like(out).copy_(torch.where(is_doubtful, _written_out(query, key, value, steps), out))


def _masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    rounds: bool,
    under_tanh: float | None = None,
    fill: float = -torch.inf,
    hidden_row: float = torch.nan,
) -> Tensor:
    key, value = (tensor.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query.float() @ key.mT
    if under_tanh is not None:
        scores = (scores * under_tanh).tanh()
    scores = _filled(scores * scale, ~mask, fill) if mask.dtype == torch.bool else scores * scale + mask
    if rounds:
        scores = scores.to(query.dtype).float()
    is_hidden = scores.isneginf().all(-1, keepdim=True)
    attended = (scores.masked_fill(is_hidden, 0).softmax(-1) @ value).masked_fill(is_hidden, hidden_row)
    return attended.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _short(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    attended = _fused(query, key, value, mask, scale=scale, enable_gqa=True)
    return attended.transpose(1, 2).contiguous().transpose(1, 2)


def _scored_and_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    dtype: torch.dtype,
    weights_dtype: torch.dtype,
    function: Any = None,
    tensors: Sequence[Tensor] = (),
    band: Band | None = None,
    spans: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`spans` only spare the kernel work."""
    key, value = (tensor.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query.float() @ key.mT * scoring.scale
    if function is not None:
        scores = function(scores, tensors)
    if band is not None and band.gap == torch.inf:
        is_inside = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(band.first).tril(band.last)
        scores = scores.masked_fill(~is_inside, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().expand(scores.shape[:3])[..., None]], -1)
    is_hidden = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_hidden, 0).softmax(-1)[..., : key.shape[2]]
    attended = (weights @ value).masked_fill(is_hidden, scoring.hidden_row)
    weights = weights.masked_fill(is_hidden, torch.nan).to(weights_dtype).contiguous()
    return attended.to(dtype).transpose(1, 2).contiguous().transpose(1, 2), weights


def _scored(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    dtype: torch.dtype,
    function: Any = None,
    tensors: Sequence[Tensor] = (),
    band: Band | None = None,
    spans: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    return _scored_and_weights(query, key, value, scoring, dtype, dtype, function, tensors, band, spans, sinks)[0]


def _in_usual_form(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    form: Form,
    band: Band | None = None,
    mask: Tensor | None = None,
    spans: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    def function(scores: Tensor, _: Sequence[Tensor]) -> Tensor:
        scores = scores if form.cap is None else scores.tanh() * form.cap
        if mask is None:
            return scores
        own = mask[..., : key.shape[2]]
        if form.fill is not None:
            return _filled(scores, own != 0, form.fill)
        return (scores.to(query.dtype) + own).float() if form.rounds else scores + own

    scoring = Scoring(form.scale, form.scale, hidden_row=form.hidden_row)
    by_head = None if sinks is None else sinks[:, None]
    return _scored(query, key, value, scoring, query.dtype, function, band=band, sinks=by_head)


def _spans(mask: Tensor, factor: float) -> Tensor:
    added = torch.where(mask, 0, factor).float() if mask.dtype == torch.bool else mask.detach().float() * factor
    is_hidden = added <= HIDDEN
    keys = torch.arange(mask.shape[3], device=mask.device)
    first = keys.masked_fill(is_hidden, len(keys)).amin(-1)
    stop = (keys + 1).masked_fill(is_hidden, 0).amax(-1)
    top = added.masked_fill(added.isnan(), -torch.inf).amax(-1)
    ceiling = added.masked_fill(~is_hidden, -torch.inf).amax(-1)
    gap = (top - top.abs() / 128 - ceiling * (127 / 128)).masked_fill(ceiling.isneginf(), torch.inf)
    return torch.stack([first, stop, (added == 0).sum(-1) == stop - first, gap], -1)


def _rotated(
    query: Tensor,
    key: Tensor,
    tables: Sequence[Tensor],
    turned: int,
    norm: Norm | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    half = turned // 2

    def rotated(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None) -> Tensor:
        first, second, rest = normalised(x, norm, weight).split([half, half, x.shape[3] - turned], 3)
        parts = [
            first * cos[..., :half] - second * sin[..., :half],
            second * cos[..., -half:] + first * sin[..., -half:],
        ]
        return torch.cat([*parts, rest], 3).to(x.dtype).contiguous()

    return rotated(query, tables[0], tables[1], query_weight), rotated(key, tables[2], tables[3], key_weight)


FUSED_ATTENTION = Operator("fused_attention", _fused)
WRITTEN_OUT_ATTENTION = Operator("written_out_attention", _written_out)
REPAIR_ATTENTION = Operator("repair_attention", _repaired)
MASKED_ATTENTION = Operator("masked_attention", _masked)
SHORT_ATTENTION = Operator("short_attention", _short)
SCORED_ATTENTION = Operator("scored_attention", _scored)
ATTENTION_AND_WEIGHTS = Operator("attention_and_weights", _scored_and_weights)
CAPPED_ATTENTION = Operator("capped_attention", _in_usual_form)
KEY_SPANS = Operator("key_spans", _spans)
ROTATED_HEADS = Operator("rotated_heads", _rotated)
