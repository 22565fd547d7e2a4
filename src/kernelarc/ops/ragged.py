"""`ragged_attention`, and the operators that a loop over segments becomes."""

from typing import Any

import torch
from torch import Tensor

from kernelarc.kernels.ragged import forward, plain, segments, tiles
from kernelarc.kernels.ragged.plain import UNLIMITED
from kernelarc.ops.arguments import FLOATS, INDICES, Arguments
from kernelarc.ops.dispatch import is_watched, needs_gradient, triton_shared_memory
from kernelarc.ops.operators import Operator


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor | None = None,
    scale: float | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention within each of several sequences that lie end to end: the output, and each row's log-sum-exp.

    Sequence s has the queries from `q_offsets[s]` to `q_offsets[s + 1]`, and likewise its keys, by default at the same
    offsets. Its last query's own key is its last key. With `causal`, a query sees no key after its own, and with a
    `window` none that is further from it than that. A query that sees none gives zeros and `-inf`.
    """
    kv_offsets = q_offsets if kv_offsets is None else kv_offsets
    _check(q, k, v, q_offsets, kv_offsets)
    if window is not None and window < 0:
        raise ValueError(f"ragged_attention takes a window of at least 0, not {window}")
    before = UNLIMITED if window is None else window
    factor = q.shape[2] ** -0.5 if scale is None else float(scale)
    operands = (q, k, v, q_offsets, kv_offsets, factor, before, 0 if causal else before)
    if needs_gradient(q, k, v):
        return plain.attention(*operands)
    result: tuple[Tensor, Tensor] = (RAGGED_ATTENTION if is_watched(q) else _attention)(*operands)
    return result


def _check(q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, kv_offsets: Tensor) -> None:
    given = Arguments("ragged_attention")
    given.require("q", q, "queries, heads, size", FLOATS)
    given.require("k", k, "keys, kv_heads, size", [q.dtype])
    given.require("v", v, "keys, kv_heads, value_size", [q.dtype])
    given.require_groups()
    given.require("q_offsets", q_offsets, "sequences + 1", INDICES)
    given.require("kv_offsets", kv_offsets, "sequences + 1", INDICES)
    if not (q_offsets.shape[0] and q.shape[2] and v.shape[2]):
        raise ValueError("ragged_attention needs at least one offset, and one number a head")


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    if triton_shared_memory(q) and all(map(tiles.covers, (q, k, v))):
        with torch.cuda.device(q.device):
            return forward.attention(q, k, v, *rest)
    with torch.autocast(q.device.type, enabled=False):
        return plain.attention(q, k, v, *rest)


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return plain.empty_results(q, v, in_fp32=rest[-1])


def _fake_sums(q: Tensor, k: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return plain.empty_sums(q, k, x, over_queries=rest[-1])


RAGGED_ATTENTION = Operator("ragged_attention", plain.attention, fake=_fake_attention, usual=_attention)
RAGGED_SUMS = Operator("ragged_sums", plain.weighted_sums, fake=_fake_sums)
SAME_SEGMENT = Operator("same_segment", segments.same_segment)
