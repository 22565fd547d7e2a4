import math

import torch

BLOCK = 1024  # queries whose scores are held at once


def run(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    output, lse = torch.zeros_like(q), torch.full(q.shape[:2], -torch.inf, device=q.device)
    group = q.shape[1] // k_cache.shape[2]
    query_offsets, page_offsets = qo_indptr.tolist(), kv_indptr.tolist()
    for request in range(len(query_offsets) - 1):
        pages, end = kv_indices[page_offsets[request] : page_offsets[request + 1]], query_offsets[request + 1]
        k = k_cache[pages].flatten(0, 1).float().repeat_interleave(group, 1)
        v = v_cache[pages].flatten(0, 1).float().repeat_interleave(group, 1)
        for start in range(max(query_offsets[request], end - len(k)), end, BLOCK):
            rows = torch.arange(start, min(start + BLOCK, end), device=q.device)
            scores = q[rows].float().transpose(0, 1) @ k.permute(1, 2, 0) * scale
            is_seen = torch.arange(len(k), device=q.device) <= rows[:, None] - end + len(k)
            scores = torch.where(is_seen, scores, -torch.inf)
            output[rows] = (scores.softmax(-1) @ v.transpose(0, 1)).transpose(0, 1).to(q.dtype)
            lse[rows] = scores.logsumexp(-1).T / math.log(2)
    return output, lse


def generate(axes: dict[str, int], device: torch.device) -> dict[str, torch.Tensor | float]:
    """Requests are alike, unless the workload has the axis `ragged`. Their pages are shuffled."""

    def offsets(total: int) -> torch.Tensor:
        cuts = torch.arange(axes["requests"] + 1) * total // axes["requests"]
        if axes.get("ragged"):
            cuts[1:-1] = torch.randint(total + 1, (axes["requests"] - 1,)).sort().values
        return cuts.to(device, torch.int32)

    cache = (axes["pages"], axes["page_size"], axes["kv_heads"], axes["size"])
    return {
        "q": torch.randn(axes["queries"], axes["heads"], axes["size"], device=device, dtype=torch.bfloat16),
        "k_cache": torch.randn(cache, device=device, dtype=torch.bfloat16),
        "v_cache": torch.randn(cache, device=device, dtype=torch.bfloat16),
        "qo_indptr": offsets(axes["queries"]),
        "kv_indptr": offsets(axes["keys"]),
        "kv_indices": torch.randperm(axes["pages"], device=device, dtype=torch.int32)[: axes["keys"]],
        "scale": axes["size"] ** -0.5,
    }
