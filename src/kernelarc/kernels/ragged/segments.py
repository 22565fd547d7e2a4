"""Which segment each row is in, without waiting for the offsets."""

import torch
from torch import Tensor


def _offsets_reached(offsets: Tensor, rows: int) -> Tensor:
    return torch.bucketize(torch.arange(rows, device=offsets.device), offsets.long().contiguous(), right=True)


def is_in_a_segment(offsets: Tensor, rows: int) -> Tensor:
    row = torch.arange(rows, device=offsets.device)
    return (row >= offsets[0]) & (row < offsets[-1])


def positions(offsets: Tensor, rows: int) -> Tensor:
    """Each row's place in its segment. A row in none has place 0."""
    starts = offsets[(_offsets_reached(offsets, rows) - 1).clamp(min=0)]
    return (torch.arange(rows, device=offsets.device) - starts) * is_in_a_segment(offsets, rows)


def same_segment(q_offsets: Tensor, kv_offsets: Tensor, queries: int, keys: int) -> Tensor:
    """The block-diagonal mask, as [queries, keys]."""
    own = _offsets_reached(q_offsets, queries).where(is_in_a_segment(q_offsets, queries), -1)
    return own[:, None] == _offsets_reached(kv_offsets, keys)
