"""Paged, latent and NVFP4 attention in plain PyTorch, for the devices, types and sizes that the kernels leave."""

import itertools
import math

import torch
from torch import Tensor

_LARGEST_FP32 = torch.finfo(torch.float32).max


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float | Tensor | None = None,
    last_page_len: Tensor | None = None,
    *,
    natural_log: bool = False,
) -> tuple[Tensor, Tensor]:
    return _paged([q], [k_cache], v_cache, qo_indptr, kv_indptr, kv_indices, scale, last_page_len, natural_log)


def latent_attention(
    q: Tensor,
    q_rotary: Tensor,
    cache: Tensor,
    rotary_cache: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float | Tensor | None = None,
    last_page_len: Tensor | None = None,
    *,
    natural_log: bool = False,
) -> tuple[Tensor, Tensor]:
    caches = [cache.unsqueeze(2), rotary_cache.unsqueeze(2)]
    return _paged([q, q_rotary], caches, caches[0], qo_indptr, kv_indptr, kv_indices, scale, last_page_len, natural_log)


def _paged(
    query_parts: list[Tensor],
    key_parts: list[Tensor],
    v_cache: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float | Tensor | None,
    last_page_len: Tensor | None,
    natural_log: bool,
) -> tuple[Tensor, Tensor]:
    """The parts of a query, or of a key, stand side by side. They are joined only once they are gathered."""
    q = torch.cat(query_parts, 2)
    wide = torch.promote_types(q.dtype, torch.float32)
    size = q.shape[2]
    page, kv_heads, value_size = v_cache.shape[1:]
    out = q.new_zeros(*q.shape[:2], value_size)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    query_spans = itertools.pairwise(range(len(q) + 1) if qo_indptr is None else qo_indptr.tolist())
    last_lengths = [page] * (len(kv_indptr) - 1) if last_page_len is None else last_page_len.tolist()
    page_spans = itertools.pairwise(kv_indptr.tolist())
    for (start, end), (first_page, end_page), last in zip(query_spans, page_spans, last_lengths, strict=True):
        pages = kv_indices[first_page:end_page]
        keys = max(0, (len(pages) - 1) * page + last)
        if (start := max(start, end - keys)) >= end:
            continue
        v, *parts = (cache[pages].flatten(0, 1)[:keys].to(wide) for cache in (v_cache, *key_parts))
        k = torch.cat(parts, 2)
        scores = torch.einsum("qhgd,khd->hgqk", q[start:end].unflatten(1, (kv_heads, -1)).to(wide), k)
        is_later = torch.ones(end - start, keys, dtype=torch.bool, device=q.device).triu(keys - (end - start) + 1)
        scores = (scores * (size**-0.5 if scale is None else scale)).masked_fill(is_later, -torch.inf)
        # A weight of zero would not hide a later key's NaN.
        is_finite = v.isfinite()
        attended = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v.where(is_finite, 0))
        not_finite = v.detach().where(~is_finite, 0).cumsum(0)[start - end :, :, None]
        out[start:end] = (attended + not_finite).flatten(1, 2)
        lse[start:end] = scores.logsumexp(-1).flatten(0, 1).T / (1 if natural_log else math.log(2))
    return out, lse


def nvfp4_quantised(x: Tensor, per_head: bool, by_reciprocal: bool = False) -> tuple[Tensor, Tensor]:
    """Along the last axis of [batch, heads, rows, terms]: each number times its block's scale, and the last factor."""
    largest = x.abs().amax((2, 3) if per_head else (0, 1, 2, 3), keepdim=True).float()
    encode = largest.reciprocal() * (448 * 6) if by_reciprocal else torch.full_like(largest, 448 * 6) / largest
    encode = torch.where(encode == 0, 1, encode).clamp(max=_LARGEST_FP32)[..., None]  # an infinite entry saturates
    blocks = x.unflatten(-1, (-1, 16))
    decode = encode.reciprocal()
    scale = (encode * (blocks.abs().amax(-1, keepdim=True) / 6)).clamp(max=448).to(torch.float8_e4m3fn).float()
    numbers = (blocks * (scale * decode).reciprocal().clamp(max=_LARGEST_FP32)).clamp(-6, 6)
    step = torch.where(numbers.abs() < 2, 0.5, torch.where(numbers.abs() < 4, 1.0, 2.0))
    return ((numbers / step).round() * step * scale).flatten(-2), decode[..., 0]


def _nvfp4_product(a: Tensor, b: Tensor, per_head: bool, by_reciprocal: bool, bf16_factor: bool) -> Tensor:
    """`a @ b.mT`, where a head of `b` serves a group of `a`'s."""
    (left, left_decode), (right, right_decode) = (nvfp4_quantised(x, per_head, by_reciprocal) for x in (a, b))
    sums = (left.view(*b.shape[:2], -1, a.shape[3]) @ right.mT).view(*a.shape[:3], -1).bfloat16()
    right_decode = right_decode.repeat_interleave(a.shape[1] // b.shape[1], 1) if per_head else right_decode
    factor = left_decode * right_decode
    return (sums * (factor.bfloat16() if bf16_factor else factor)).bfloat16()


def nvfp4_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    *,
    per_head: bool = False,
    by_reciprocal: bool = False,
    bf16_factor: bool = False,
) -> tuple[Tensor, Tensor]:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    scores = _nvfp4_product(q.contiguous(), k, per_head, by_reciprocal, bf16_factor) * scale
    weights = (scores if mask is None else (scores + mask).bfloat16()).float().softmax(-1).bfloat16()
    return _nvfp4_product(weights, v.mT, per_head, by_reciprocal, bf16_factor), weights
