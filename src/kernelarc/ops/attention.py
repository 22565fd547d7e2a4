"""`paged_prefill` and `nvfp4_attention`."""

from typing import Any

import torch
from torch import Tensor

from kernelarc.kernels.attention import nvfp4, paged, plain
from kernelarc.ops.arguments import FLOATS, INDICES, Arguments
from kernelarc.ops.dispatch import HALVES, is_watched, needs_gradient, triton_shared_memory
from kernelarc.ops.operators import Operator


def paged_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float | None = None,
    *,
    last_page_len: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Causal attention of a ragged batch over a paged cache: the output, and each row's log-sum-exp in base 2.

    Request r has the queries from `qo_indptr[r]` to `qo_indptr[r + 1]`, or query r alone if that is None. Its pages are
    `kv_indices[kv_indptr[r] : kv_indptr[r + 1]]`, and are full unless `last_page_len` is given. Its last query sees all
    its keys. A query that sees none gives zeros and `-inf`.
    """
    check_paged(q, k_cache, v_cache, qo_indptr, kv_indptr, kv_indices, last_page_len)
    operands = (q, k_cache, v_cache, qo_indptr, kv_indptr, kv_indices, _number(scale), last_page_len)
    if needs_gradient(q, k_cache, v_cache):
        return plain.paged_attention(*operands)
    result: tuple[Tensor, Tensor] = (PAGED_PREFILL if is_watched(q) else _paged)(*operands)
    return result


def check_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    last_page_len: Tensor | None,
) -> None:
    given = Arguments("paged_prefill")
    given.require("q", q, "queries, heads, size", FLOATS)
    given.require("k_cache", k_cache, "pages, page_size, kv_heads, size", [q.dtype])
    given.require("v_cache", v_cache, "pages, page_size, kv_heads, size", [q.dtype])
    given.require_groups()
    require_requests("paged_prefill", given, qo_indptr, kv_indptr, kv_indices, last_page_len)


def require_requests(
    function: str,
    given: Arguments,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    last_page_len: Tensor | None,
) -> None:
    """`given` has seen the queries and the caches."""
    if qo_indptr is None:
        given.sizes["requests + 1"] = given.sizes["queries"] + 1
    else:
        given.require("qo_indptr", qo_indptr, "requests + 1", INDICES)
    given.require("kv_indptr", kv_indptr, "requests + 1", INDICES)
    given.require("kv_indices", kv_indices, "listed", INDICES)
    given.sizes["requests"] = kv_indptr.shape[0] - 1
    if not kv_indptr.shape[0] or not given.sizes["page_size"] or not given.sizes["size"]:
        raise ValueError(f"{function} needs at least one offset, one key a page, and one number a head")
    if last_page_len is not None:
        given.require("last_page_len", last_page_len, "requests", INDICES)


def _number(scale: float | None) -> float | None:
    return None if scale is None else float(scale)


def _paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float | None,
    last_page_len: Tensor | None,
    natural_log: bool = False,
) -> tuple[Tensor, Tensor]:
    operands = (q, k_cache, v_cache, qo_indptr, kv_indptr, kv_indices, scale, last_page_len)
    if triton_shared_memory(q) and q.dtype in HALVES and paged.covers(q, k_cache, kv_indices):
        with torch.cuda.device(q.device):
            return paged.attention(*operands, natural_log=natural_log)
    with torch.autocast(q.device.type, enabled=False):
        return plain.paged_attention(*operands, natural_log=natural_log)


def empty_paged_results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


PAGED_PREFILL = Operator("paged_prefill", plain.paged_attention, fake=empty_paged_results, usual=_paged)


def nvfp4_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, scale: float | None = None, *, per_head: bool = False
) -> tuple[Tensor, Tensor]:
    """Grouped-query attention in BF16 whose two products take NVFP4 operands: the output, and the weights.

    `mask` is added to the scores. Each operand has one tensor scale, or with `per_head` one for each of its matrices.
    """
    check_nvfp4(q, k, v, mask)
    function = NVFP4_ATTENTION if is_watched(q) or needs_gradient(k, v, mask) else _nvfp4
    result: tuple[Tensor, Tensor] = function(q, k, v, mask, _number(scale), per_head)
    return result


def check_nvfp4(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    given = Arguments("nvfp4_attention")
    given.require("q", q, "batch, heads, queries, size", [torch.bfloat16])
    given.require("k", k, "batch, kv_heads, keys, size", [torch.bfloat16])
    given.require("v", v, "batch, kv_heads, keys, size", [torch.bfloat16])
    given.require_groups()
    if any(not size or size % 16 for size in k.shape[2:]):
        raise ValueError(
            f"nvfp4_attention quantises blocks of 16, and cannot on {k.shape[2]} keys of size {k.shape[3]}"
        )
    if mask is not None:
        given.require("mask", mask, None, [torch.bfloat16, torch.float32])
        scores = (*q.shape[:3], k.shape[2])
        if mask.ndim > 4 or any(
            own not in (1, size) for own, size in zip(mask.shape[::-1], scores[::-1], strict=False)
        ):
            raise ValueError(f"nvfp4_attention cannot add a mask of {list(mask.shape)} to scores of {list(scores)}")


def _nvfp4(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    per_head: bool,
    by_reciprocal: bool = False,
    bf16_factor: bool = False,
) -> tuple[Tensor, Tensor]:
    conventions = {"per_head": per_head, "by_reciprocal": by_reciprocal, "bf16_factor": bf16_factor}
    if not q.numel():
        return empty_nvfp4_results(q, k)
    if triton_shared_memory(q) and q.shape[3] <= nvfp4.LARGEST_SIZE:
        with torch.cuda.device(q.device):
            return nvfp4.attention(q, k, v, mask, scale, config=nvfp4.usual_config(q.shape[3]), **conventions)
    with torch.autocast(q.device.type, enabled=False):
        return plain.nvfp4_attention(q, k, v, mask, scale, **conventions)


def empty_nvfp4_results(q: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((*q.shape[:3], k.shape[2]))


class _Quantising(Operator):
    def backward(self, ctx: Any, *cotangents: Any) -> Any:
        raise RuntimeError("nvfp4_attention has no gradient, since it rounds its operands to four bits")


NVFP4_ATTENTION = _Quantising("nvfp4_attention", plain.nvfp4_attention, fake=empty_nvfp4_results, usual=_nvfp4)
