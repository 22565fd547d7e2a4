"""`latent_attention`."""

import torch
from torch import Tensor

from kernelarc.kernels.attention import paged, plain
from kernelarc.ops.arguments import FLOATS, Arguments
from kernelarc.ops.attention import empty_paged_results, require_requests
from kernelarc.ops.dispatch import HALVES, is_watched, needs_gradient, triton_shared_memory
from kernelarc.ops.operators import Operator


def latent_attention(
    q: Tensor,
    q_rotary: Tensor,
    cache: Tensor,
    rotary_cache: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float,
    *,
    last_page_len: Tensor | None = None,
    natural_log: bool = False,
) -> tuple[Tensor, Tensor]:
    """Multi-head latent attention (MLA) over a paged cache: the output, and each row's log-sum-exp.

    A score is `(q @ cache_row + q_rotary @ rotary_row) * scale`, and the rows of `cache` are also the values. The
    requests and the causal mask are those of `paged_prefill`. The logarithm is in base 2, unless `natural_log`.
    """
    check_latent(q, q_rotary, cache, rotary_cache, qo_indptr, kv_indptr, kv_indices, last_page_len)
    operands = (q, q_rotary, cache, rotary_cache, qo_indptr, kv_indptr, kv_indices, float(scale), last_page_len)
    if needs_gradient(q, q_rotary, cache, rotary_cache):
        return plain.latent_attention(*operands, natural_log=natural_log)
    result: tuple[Tensor, Tensor] = (LATENT_ATTENTION if is_watched(q) else _latent)(*operands, natural_log)
    return result


def check_latent(
    q: Tensor,
    q_rotary: Tensor,
    cache: Tensor,
    rotary_cache: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    last_page_len: Tensor | None,
) -> None:
    given = Arguments("latent_attention")
    given.require("q", q, "queries, heads, size", FLOATS)
    given.require("q_rotary", q_rotary, "queries, heads, rotary_size", [q.dtype])
    given.require("cache", cache, "pages, page_size, size", [q.dtype])
    given.require("rotary_cache", rotary_cache, "pages, page_size, rotary_size", [q.dtype])
    require_requests("latent_attention", given, qo_indptr, kv_indptr, kv_indices, last_page_len)


def _latent(
    q: Tensor,
    q_rotary: Tensor,
    cache: Tensor,
    rotary_cache: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float | None,
    last_page_len: Tensor | None,
    natural_log: bool = False,
) -> tuple[Tensor, Tensor]:
    operands = (q, q_rotary, cache, rotary_cache, qo_indptr, kv_indptr, kv_indices, scale, last_page_len)
    if triton_shared_memory(q) and q.dtype in HALVES and paged.covers_latent(q, rotary_cache, kv_indices):
        with torch.cuda.device(q.device):
            return paged.latent_attention(*operands, natural_log=natural_log)
    with torch.autocast(q.device.type, enabled=False):
        return plain.latent_attention(*operands, natural_log=natural_log)


LATENT_ATTENTION = Operator("latent_attention", plain.latent_attention, fake=empty_paged_results, usual=_latent)
