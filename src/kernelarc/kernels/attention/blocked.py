"""Attention a block of queries at a time, so that the scores stay in cache."""

import torch


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float,
    block: int,
) -> torch.Tensor:
    """Arguments as `scaled_dot_product_attention`'s. A causal block never touches the keys after it."""
    queries, keys = query.shape[-2], key.shape[-2]
    query, key, value = (query * scale).contiguous(), key.contiguous(), value.contiguous()
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:-1], keys)
    future = query.new_full((block, block), -torch.inf).triu(1) if is_causal else None
    blocks = []
    for first in range(0, queries, block):
        last = min(first + block, queries)
        seen = min(last, keys) if is_causal else keys
        scores = query[..., first:last, :] @ key[..., :seen, :].mT
        if future is not None and seen > first:
            scores[..., first:].add_(future[: last - first, : seen - first])
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores.masked_fill_(~attn_mask[..., first:last, :seen], -torch.inf)
        elif attn_mask is not None:
            scores.add_(attn_mask[..., first:last, :seen])
        blocks.append(scores.softmax(-1) @ value[..., :seen, :])
    return torch.cat(blocks, -2)
