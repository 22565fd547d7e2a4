"""The operators that take the place of attention in a graph."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelarc.kernels.attention.blocked import Step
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


FUSED_ATTENTION = Operator("fused_attention", _fused)
WRITTEN_OUT_ATTENTION = Operator("written_out_attention", _written_out)
REPAIR_ATTENTION = Operator("repair_attention", _repaired)
MASKED_ATTENTION = Operator("masked_attention", _masked)
SHORT_ATTENTION = Operator("short_attention", _short)
