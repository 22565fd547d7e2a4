"""A ragged batch for the paged kernel, to which each key is a page."""

import math

import torch
from torch import Tensor

from ..attention import paged, paged_hopper
from ..cuda.hopper import has_hopper, is_in_units

_TO_BASE_2 = 1 / math.log(2)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    scale: float,
    lse_factor: float,
    is_causal: bool,
) -> tuple[Tensor, Tensor] | None:
    """Returns None if that kernel does not cover the call."""
    is_known_base = lse_factor == 1 or math.isclose(lse_factor, _TO_BASE_2, rel_tol=1e-7)
    fits = k.shape == v.shape and len(k) > 0 and q.shape[2] <= paged_hopper.LARGEST_SIZE
    if not (is_causal and is_known_base and fits and has_hopper(q) and all(map(is_in_units, (q, k, v)))):
        return None
    pages = torch.arange(len(k), dtype=kv_offsets.dtype, device=k.device)
    operands = (q, k[:, None], v[:, None], q_offsets, kv_offsets, pages, scale)
    return paged.attention(*operands, natural_log=lse_factor == 1, config=paged.Config(64, 64, 2, hopper=True))
