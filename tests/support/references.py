"""References that spell the same few ideas in different ways, for testing moves."""

from tests.support.helpers import problem

MATRICES = {"x": ["b", "s", 48], "w_weight": [40, 48], "v_weight": [40, 48], "bias": [40], "skip": ["b", "s", 40]}
HEADS = {name: ["b", 2, "s", 16] for name in "qkv"} | {"mask": ["b", 1, "s", "s"]}
GROUPED = HEADS | {"q": ["b", 6, "s", 16]}
SHAPES = [{"b": 2, "s": 37}, {"b": 1, "s": 64}]  # a ragged last tile; and batch 1, where strides are ambiguous

# name -> (inputs, body of `run`, moves that must find something in it)
REFERENCES = {
    "residual": (MATRICES, "return x @ w_weight.T + skip", {"addmm", "cublaslt", "triton_gemm", "tma_gemm", "layout"}),
    "bias_gelu": (
        MATRICES,
        "return F.gelu(F.linear(x, w_weight, bias), approximate='tanh')",
        {"cublaslt", "triton_gemm"},
    ),
    "einsum_relu": (
        MATRICES,
        "return torch.relu(skip + torch.einsum('bsk,nk->bsn', x, w_weight) + bias)",
        {"cublaslt", "triton_gemm", "in_place"},
    ),
    "gated": (
        MATRICES,
        "return F.silu(x.matmul(w_weight.t())) * F.linear(x, v_weight)",
        {"merge_projections", "triton_gemm", "tma_gemm"},
    ),
    "loop_of_products": (
        MATRICES,
        "ys = [F.linear(F.linear(x * i, w, bias).tanh(), w.T) for i, w in enumerate([w_weight, v_weight] * 2)]; "
        "return ys[0], ys[1] * (ys[2] + ys[3] @ w_weight.T @ v_weight) / 64",
        {"batch_products"},
    ),
    "shared_product": (
        MATRICES,
        "y = x @ w_weight.T; return {'sum': (y + skip).tanh() / 2, 'parts': (y, y.mT)}",
        {"triton_gemm"},
    ),
    "in_place_chain": (MATRICES, "y = x @ w_weight.T; y += bias; y[:, 0] = 1; return y.mul_(2)", {"triton_gemm"}),
    "updates_input": (MATRICES, "y = x @ w_weight.T + skip; skip[0] += 1; return y + skip", {"cublaslt"}),
    "reads_back": (
        MATRICES,
        "return skip * bias.abs().mean().item() + torch.arange(40, device=x.device)",
        {"no_host_sync", "hoist_constants", "cuda_graph"},
    ),
    "causal": (
        HEADS,
        "n = q.shape[-2]; hidden = torch.ones(n, n, device=q.device, dtype=torch.bool).triu(1); "
        "return (q @ k.mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v",
        {"sdpa", "blocked_attention", "hoist_constants", "cuda_graph"},
    ),
    "causal_like": (
        HEADS,
        "s = q @ k.mT / 4; seen = torch.ones_like(s[0, 0], dtype=torch.bool).tril(); "
        "return s.masked_fill(~seen, -torch.inf).softmax(-1) @ v + v.new_full((16,), 0.5)",
        {"sdpa", "blocked_attention", "hoist_constants"},
    ),
    "added_mask": (
        HEADS,
        "scores = torch.einsum('bhqd,bhkd->bhqk', q, k) * 0.25 + mask; "
        "return F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype) @ v",
        {"sdpa", "blocked_attention"},
    ),
    "window": (
        HEADS,
        "i = torch.arange(q.shape[-2], device=q.device); near = (i[:, None] - i).abs() < 5; "
        "return torch.where(near, q @ k.transpose(2, 3) * 0.25, -6e4).softmax(3) @ v",
        {"sdpa", "blocked_attention"},
    ),
    "grouped": (
        GROUPED,
        "k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(q.shape) for x in (k, v)); "
        "return (q @ k.mT / 4).softmax(-1) @ v",
        {"sdpa"},
    ),
}


def reference_problem(name, dtype="float32"):
    inputs, body, _ = REFERENCES[name]
    outputs = ("sum", "parts") if "'parts'" in body else ("out",)
    return problem(f"def run({', '.join(inputs)}):\n    {body}\n", inputs, SHAPES, outputs, dtype)
