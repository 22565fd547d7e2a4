"""A ragged batch for the paged kernels, to which each key is a page."""

import math

from torch import Tensor

from ..attention import paged_hopper
from ..attention.paged_inputs import Call

_TO_BASE_2 = 1 / math.log(2)
_MOST_ROWS = 1 << 30  # those kernels count rows and keys in 32 bits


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
    """Returns None if those kernels do not cover the call."""
    is_known_base = lse_factor == 1 or math.isclose(lse_factor, _TO_BASE_2, rel_tol=1e-7)
    fits = k.shape == v.shape and len(k) > 0 and max(q.shape[0] * q.shape[1], len(k)) < _MOST_ROWS
    call = Call(q, k[:, None], v[:, None], None, q_offsets, kv_offsets, None, None, scale, lse_factor == 1, is_causal)
    return paged_hopper.attend(call) if is_known_base and fits and paged_hopper.covers(call) else None
